"""Loads edit records, and divides them into tested cases and the pool of demonstrations."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from operator import not_
from pathlib import Path

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.edit_files import read_edits
from lm_eval_kprobe.data.edits import EditRecord, without_lead_ins
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.scripts import space_after
from lm_eval_kprobe.editors.demonstrations import Ratio
from lm_eval_kprobe.options import FileOptions, Positive

_PUBLISHED_TEST_CASES = 2000


class CaseOptions(FileOptions):
    edits: Path | None = None
    test_cases: Positive | None = None
    clean_paraphrases: bool = True


@dataclass(frozen=True)
class Cases:
    records: list[EditRecord]
    tested: list[EditRecord]
    pool: list[EditRecord]
    counts: dict[str, int] = field(default_factory=dict)
    without_subject: Sequence[str] = ()
    """The ids of the tested cases whose prompt does not spell their subject."""

    def demonstrable(self, ratio: Ratio) -> tuple[list[EditRecord], Ratio]:
        """Return the pool records that can show every kind of demonstration that the file has.

        Also return the ratio, without the kinds for which the file has no prompts at all.
        """
        copy, update, retain = ratio
        has_paraphrases = any(record.paraphrases for record in self.pool)
        has_neighbours = any(record.neighbours for record in self.pool)
        pool = [
            record
            for record in self.pool
            if (record.paraphrases or not has_paraphrases)
            and (record.neighbours or not has_neighbours)
        ]
        self.counts["pool_records_incomplete"] = len(self.pool) - len(pool)
        possible = (copy, update * has_paraphrases, retain * has_neighbours)
        if not pool or not any(possible):
            raise KprobeError(
                "No record is left to demonstrate with. Lower test_cases, add records with "
                "paraphrases and neighbours, or change the ratio."
            )
        if possible != ratio:
            log.warning(
                "The pool lacks paraphrases or neighbours, so the ratio is %s.", list(possible)
            )
        return pool, possible


def load_cases(
    options: CaseOptions, inputs: Inputs, *, mini: bool = False, published_split: bool = True
) -> Cases:
    """`published_split` divides a file in CounterFact's schema as CounterFact is divided."""
    if mini:
        file = inputs.mini("edits.jsonl")
    elif options.edits:
        file = inputs.open("edits", options.edits)
    else:
        file = inputs.published("counterfact/counterfact.json")
    read = read_edits(file, options.layout())
    records, counts = read.records, inputs.counts()
    if options.edits and not all(space_after(text) for r in records for text in r.prompts()):
        file.sign_as_reread()  # it put a space before every answer
    if options.clean_paraphrases and read.is_counterfact:
        records, counts["paraphrases_not_cleaned"] = without_lead_ins(records)

    line = options.test_cases or _PUBLISHED_TEST_CASES
    is_tested = [case_id < line for case_id in read.case_ids]
    if read.splits and not options.test_cases:
        is_tested, rule = [split == "test" for split in read.splits], "the field split decides"
    elif options.test_cases or (
        published_split and read.is_counterfact and len(set(is_tested)) > 1
    ):
        rule = f"those with a case_id under {line} are tested, and the rest are the pool"
    else:
        is_tested, rule = [], "each is tested, with the others as its pool"
    tested = list(compress(records, is_tested)) if is_tested else records
    others = list(compress(records, map(not_, is_tested))) if is_tested else records
    if not tested:
        raise KprobeError(f"{file.name} has no case_id under {line}. Raise or remove test_cases.")
    log.info(
        "%s has %d records: %s (%d tested, %d in the pool).",
        *(Path(file.name).name, len(records), rule, len(tested), len(others)),
    )
    return Cases(records, tested, others, counts, [r.id for r in tested if not r.subject_span])
