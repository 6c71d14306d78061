"""Loads edit records, and divides them into tested cases and the pool of demonstrations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from operator import not_
from pathlib import Path
from typing import Annotated, TypeVar

from more_itertools import map_reduce
from pydantic import StrictBool

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.edits import EditFile, EditRecord, fill, read_edits
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import hash_order
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.text import space_after
from lm_eval_kprobe.options import FileOptions, Options, Positive, unset_if

COUNTERFACT = "counterfact/counterfact.json"
_PUBLISHED_TEST_CASES = 2000

T = TypeVar("T")
Ratio = tuple[int, int, int]
"""The shares of copy, update and retain demonstrations."""


class CaseOptions(FileOptions):
    """The options that choose the edits, and how many of them are tested."""

    edits: Path | None = None
    test_cases: Positive | None = None
    clean_paraphrases: bool = True


class BatchOptions(Options):
    """The options that let several edits hold at once."""

    edits_at_once: Annotated[Positive | None, unset_if(1)] = None
    sequential: Annotated[StrictBool | None, unset_if(False)] = None


@dataclass(frozen=True)
class Cases:
    """Edit records, divided into those to test and the pool that editors may learn from."""

    records: list[EditRecord]
    tested: list[EditRecord]
    pool: list[EditRecord]
    counts: dict[str, int] = field(default_factory=dict)
    without_subject: Sequence[str] = ()
    """The ids of the tested cases whose prompt does not spell their subject."""
    are_combined: bool = False
    """Whether the edits of several cases will hold together."""

    def demonstrable(self, ratio: Ratio) -> tuple[list[EditRecord], Ratio]:
        """Return the records usable as in-context examples, and the feasible mix of example kinds.

        A record needs paraphrases and neighbours, except for a kind that the whole pool lacks.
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
    options: CaseOptions,
    inputs: Inputs,
    *,
    mini: bool = False,
    published: str = COUNTERFACT,
    published_split: bool = True,
    portability: bool = False,
) -> Cases:
    """Load an edits file, and split it into cases to test and records for editors to learn from.

    `published_split` divides a file in CounterFact's schema as CounterFact is divided.
    """
    if mini:
        file = inputs.mini("edits.jsonl")
    elif options.edits:
        file = inputs.open("edits", options.edits)
    else:
        file = inputs.published(published)
    read = read_edits(file, options.layout(), portability=portability)
    return _divided(file, read, options, inputs, published_split)


def training_records(cases: Cases, own: Path | None, inputs: Inputs) -> list[EditRecord]:
    """Return edit records to train an editor on, without any that are being tested.

    They come from the file `own`, or else from the task's untested records, or else CounterFact.
    """
    pool = cases.pool
    if own or pool is cases.tested or not pool:
        if not own:
            log.info("All records are tested, so the editor is trained on CounterFact's instead.")
        file = inputs.open("training_edits", own) if own else inputs.published(COUNTERFACT)
        pool = _divided(file, read_edits(file), CaseOptions(), inputs, published_split=True).pool
    tested = {key for r in cases.tested for key in (r.prompt, (r.subject, r.relation))}
    kept = [r for r in pool if tested.isdisjoint([r.prompt, (r.subject, r.relation)])]
    cases.counts["training_records_tested"] = len(pool) - len(kept)
    if not kept:
        raise KprobeError(
            "No record is left to train on, since all are tested. Name others with the option "
            "training_edits."
        )
    if not (any(r.paraphrases for r in kept) and any(r.neighbours for r in kept)):
        log.warning("The training records lack paraphrases or neighbours, so expect a poor editor.")
    return kept


def _divided(
    file: InputFile, read: EditFile, options: CaseOptions, inputs: Inputs, published_split: bool
) -> Cases:
    """Split edit records into tested and untested: by `test_cases`, a split column, or case id."""
    records, counts = read.records, inputs.counts()
    if options.edits and not all(space_after(text) for r in records for text in r.prompts()):
        file.log.features.add("unspaced_text")
    if options.clean_paraphrases and read.is_counterfact:
        records, counts["paraphrases_not_cleaned"] = without_lead_ins(records)

    line = options.test_cases or _PUBLISHED_TEST_CASES
    is_tested = [case_id < line for case_id in read.case_ids]
    if read.splits and not options.test_cases:
        is_tested = [split == "test" for split in read.splits]
        rule = "the column 'split' says which are tested"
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
    sizes = f"{len(tested)} tested, {len(others)} in the pool"
    say = log.info if file.origin == "own" else log.debug
    say("%s has %d records: %s (%s).", Path(file.name).name, len(records), rule, sizes)
    return Cases(records, tested, others, counts, [r.id for r in tested if not r.subject_span])


def shuffled(items: Iterable[T], salt: str) -> list[T]:
    """Return the items in a pseudo-random order, seeded by `salt` and the same in every Python."""
    return [item for _, item in hash_order(enumerate(items), lambda pair: f"{salt}/{pair[0]}")]


def without_lead_ins(records: Sequence[EditRecord]) -> tuple[list[EditRecord], int]:
    """Remove the unrelated text that CounterFact puts before a paraphrase.

    What stays is the longest ending that is one of the relation's prompts, filled with the
    subject. Also returns the number of paraphrases that have no such ending and stay whole.
    """
    by_relation = map_reduce(records, lambda record: record.relation)
    patterns = {name: {record.pattern for record in group} for name, group in by_relation.items()}
    cleaned, unmatched = [], 0
    for record in records:
        prompts = [fill(pattern, record.subject) for pattern in patterns[record.relation]]
        endings = [
            max(filter(paraphrase.endswith, prompts), key=len, default=None)
            for paraphrase in record.paraphrases
        ]
        unmatched += endings.count(None)
        paraphrases = (end or whole for end, whole in zip(endings, record.paraphrases, strict=True))
        cleaned.append(replace(record, paraphrases=tuple(paraphrases)))
    return cleaned, unmatched
