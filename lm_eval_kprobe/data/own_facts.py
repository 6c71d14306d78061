"""Reads a user's facts, and divides them into those to test and those to fit on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unicodedata import normalize

from pydantic import BaseModel, model_validator

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.facts import Fact
from lm_eval_kprobe.data.folders import Member, open_members
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import grouped, hash_order
from lm_eval_kprobe.data.parsing import OptionalText, Text
from lm_eval_kprobe.data.splits import SplitField, SplitName, uses_splits
from lm_eval_kprobe.data.tables import column, read_table

ONLY_RELATION = "facts"
RELATION_COLUMNS = (
    "relation",
    "predicate_id",
    "relation_id",
    "predicate",
    "pred",
    "rel",
    "property",
)


class FactRow(BaseModel):
    subject: Text = column("subject", "subject_label", "sub_label", "sub", "head", "entity")
    object: Text = column("object", "object_label", "obj_label", "obj", "tail", "answer")
    relation: OptionalText = column(*RELATION_COLUMNS, default="")
    split: SplitField = None

    @model_validator(mode="before")
    @classmethod
    def _prefer_labels(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Beside `subject_label`, the column `subject` holds ids."""
        ids = {name for name in ("subject", "object") if f"{name}_label" in fields}
        return {name: value for name, value in fields.items() if name not in ids}


@dataclass(frozen=True)
class DividedFacts:
    test: tuple[Fact, ...]
    train: tuple[Fact, ...]
    answers: tuple[str, ...]


@dataclass(frozen=True)
class _Entry:
    place: str
    fact: Fact
    split: SplitName | None


def read_facts(path: Path, inputs: Inputs, seed: int | None) -> dict[str, DividedFacts]:
    """Read a file or a folder, by relation.

    A `split` field decides what is tested. Without one, `seed` halves each relation's subjects,
    and None tests them all.
    """
    entries = [entry for member in open_members(path, "facts", inputs) for entry in _read(member)]
    _require_one_spelling(entries)
    has_splits = uses_splits([(entry.place, entry.split) for entry in entries])
    divided = {
        name: _by_split(own) if has_splits else _by_seed([entry.fact for entry in own], seed)
        for name, own in grouped(entries, lambda entry: entry.fact.relation).items()
    }
    divided = {name: facts for name, facts in divided.items() if facts.test}

    rule = "all are tested" if seed is None else f"seed {seed} divides the subjects in half"
    tested = sum(len(facts.test) for facts in divided.values())
    training = sum(len(facts.train) for facts in divided.values())
    log.info(
        "%s has %d facts in %d relations: %s (%d test, %d training, %d unused).",
        *(path.name, len(entries), len(divided), "the field split decides" if has_splits else rule),
        *(tested, training, len(entries) - tested - training),
    )
    return divided


def _by_split(entries: list[_Entry]) -> DividedFacts:
    test = tuple(entry.fact for entry in entries if entry.split == "test")
    tested = set(test)
    train = tuple(e.fact for e in entries if e.split == "train" and e.fact not in tested)
    return DividedFacts(test, train, _objects(test))


def _by_seed(facts: list[Fact], seed: int | None) -> DividedFacts:
    # By subject, so that no subject is both fitted on and tested.
    subjects = hash_order({fact.subject for fact in facts}, lambda subject: f"{seed}/{subject}")
    training = set() if seed is None else set(subjects[: len(subjects) // 2])
    return DividedFacts(
        test=tuple(fact for fact in facts if fact.subject not in training),
        train=tuple(fact for fact in facts if fact.subject in training),
        answers=_objects(facts),
    )


def _objects(facts: Iterable[Fact]) -> tuple[str, ...]:
    return tuple(sorted({fact.object for fact in facts}))


def _read(member: Member) -> Iterator[_Entry]:
    table = read_table(member.file, FactRow)
    names_relations = any(row.relation for _, row in table)
    for place, row in table:
        if names_relations and not row.relation:
            raise member.file.error(place, "field 'relation' is empty, but other facts have one.")
        fact = Fact(row.relation or member.relation or ONLY_RELATION, row.subject, row.object)
        yield _Entry(f"{member.file.name}, {place}", fact, row.split or member.split)


def _require_one_spelling(entries: list[_Entry]) -> None:
    """A relation that is typed in two ways would silently become two relations."""
    spellings: dict[str, str] = {}
    for name, (first, *_) in grouped(entries, lambda entry: entry.fact.relation).items():
        plain = " ".join(normalize("NFKC", name).casefold().rstrip(".").split())
        if (other := spellings.setdefault(plain, name)) != name:
            raise KprobeError(
                f"{first.place}: field 'relation' is {name!r}, but elsewhere {other!r}. Use one."
            )
