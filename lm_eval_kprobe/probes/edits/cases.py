"""Loads edit records, and divides them into tested cases and the pool of demonstrations."""

from dataclasses import dataclass
from pathlib import Path

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.edits import EditRecord, read_counterfact, without_lead_ins
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.probes.base import Options, Positive, Setup

_PUBLISHED_TEST_CASES = 2000


class CaseOptions(Options):
    edits: Path | None = None
    test_cases: Positive | None = None
    clean_paraphrases: bool = True


@dataclass(frozen=True)
class Cases:
    records: list[EditRecord]
    tested: list[EditRecord]
    pool: list[EditRecord]
    counts: dict[str, int]


def load_cases(setup: Setup, options: CaseOptions, inputs: Inputs) -> Cases:
    if setup.data == "mini":
        file = inputs.mini("edits.jsonl")
    elif options.edits:
        file = inputs.open("edits", options.edits)
    else:
        file = inputs.published("counterfact/counterfact.json")
    records, counts = read_counterfact(file), {}
    if options.clean_paraphrases:
        records, counts["paraphrases_not_cleaned"] = without_lead_ins(records)

    line = options.test_cases or _PUBLISHED_TEST_CASES
    tested = [record for record in records if int(record.id) < line]
    others = [record for record in records if int(record.id) >= line]
    if options.test_cases or (tested and others):
        rule = (
            f"the {len(tested):,} with a case_id under {line:,} are tested, the rest are the pool"
        )
    else:
        tested = others = records
        rule = "each is tested, with the others as its pool"
    if not tested:
        raise KprobeError(f"{file.name} has no case_id under {line}. Raise or remove test_cases.")
    log.info("%s has %s records: %s.", Path(file.name).name, f"{len(records):,}", rule)

    pool = [record for record in others if record.paraphrases and record.neighbours]
    counts["pool_records_incomplete"] = len(others) - len(pool)
    return Cases(records, tested, pool, counts)
