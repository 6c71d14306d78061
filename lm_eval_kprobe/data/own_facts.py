"""Reads a user's facts, and divides them into those to test and those to fit on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unicodedata import normalize

from pydantic import BaseModel, model_validator

from lm_eval_kprobe.common import KprobeError, digest, log
from lm_eval_kprobe.data.facts import Fact
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import grouped, hash_order
from lm_eval_kprobe.data.parsing import OptionalText, Text
from lm_eval_kprobe.data.splits import SplitField, SplitName, split_named, uses_splits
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
_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".txt"}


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


def read_facts(path: Path, inputs: Inputs, seed: int | None) -> dict[str, DividedFacts]:
    """Read a file or a folder, by relation.

    A `split` field decides what is tested. Without one, `seed` halves each relation's subjects,
    and None tests them all.
    """
    rows = _folder_rows(path, inputs) if path.is_dir() else _file_rows(path, inputs, ONLY_RELATION)
    _require_one_spelling(rows)
    facts = [fact for _, fact, _ in rows]
    if uses_splits([(place, split) for place, _, split in rows]):
        splits = [split for *_, split in rows]
        pools = grouped((f for f, s in zip(facts, splits, strict=True) if s == "test"), _relation)
        rule = "the field split decides which are tested"
    else:
        pools = grouped(facts, _relation)
        training = set() if seed is None else _half_of_the_subjects(pools, seed)
        splits = ["train" if (f.relation, f.subject) in training else "test" for f in facts]
        rule = "all are tested" if seed is None else f"seed {seed} divides the subjects in half"

    parts = grouped(zip(facts, splits, strict=True), lambda pair: (pair[0].relation, pair[1]))
    tested_facts = {fact for fact, split in zip(facts, splits, strict=True) if split == "test"}
    divided = {
        name: DividedFacts(
            test=tuple(fact for fact, _ in parts[name, "test"]),
            train=tuple(f for f, _ in parts.get((name, "train"), ()) if f not in tested_facts),
            answers=tuple(sorted({fact.object for fact in pool})),
        )
        for name, pool in pools.items()
    }
    tested, fitted = (
        sum(len(getattr(d, part)) for d in divided.values()) for part in ("test", "train")
    )
    log.info(
        "%s has %d facts in %d relations: %s (%d test, %d training, %d unused).",
        *(path.name, len(facts), len(divided), rule, tested, fitted, len(facts) - tested - fitted),
    )
    return divided


def _relation(fact: Fact) -> str:
    return fact.relation


def _half_of_the_subjects(by_relation: dict[str, list[Fact]], seed: int) -> set[tuple[str, str]]:
    # By subject, so that no subject is both fitted on and tested.
    training = set()
    for name, facts in by_relation.items():
        subjects = hash_order({fact.subject for fact in facts}, lambda subject: f"{seed}/{subject}")
        training |= {(name, subject) for subject in subjects[: len(subjects) // 2]}
    return training


_Row = tuple[str, Fact, SplitName | None]


def _require_one_spelling(rows: list[_Row]) -> None:
    """A relation that is typed in two ways would silently become two relations."""
    spellings: dict[str, str] = {}
    for name, place in {fact.relation: place for place, fact, _ in reversed(rows)}.items():
        other = spellings.setdefault(
            " ".join(normalize("NFKC", name).casefold().rstrip(".").split()), name
        )
        if other != name:
            raise KprobeError(
                f"{place}: field 'relation' is {name!r}, but elsewhere {other!r}. Use one."
            )


def _file_rows(
    path: Path, inputs: Inputs, relation: str, split: SplitName | None = None
) -> list[_Row]:
    file = inputs.open("facts", path)
    records = read_table(file, FactRow)
    if any(row.relation for _, row in records):
        for place, row in records:
            if not row.relation:
                raise file.error(place, "field 'relation' is empty, though other facts have one.")
    return [
        (
            f"{file.name}, {place}",
            Fact(row.relation or relation, row.subject, row.object),
            row.split or split,
        )
        for place, row in records
    ]


def _folder_rows(folder: Path, inputs: Inputs) -> list[_Row]:
    """Read RELATION.jsonl files, RELATION/SPLIT.jsonl or SPLIT/RELATION.jsonl."""
    rows = []
    for relation, split, path in files_by_relation(folder):
        rows += _file_rows(path, inputs, relation, split)
    # The files' names carry meaning too, which their hashes do not cover.
    inputs.record("facts", digest([(fact.relation, split) for _, fact, split in rows]))
    return rows


def files_by_relation(folder: Path) -> list[tuple[str, SplitName | None, Path]]:
    """List a folder's tables, each with the relation and the split that its path names."""
    found = []
    for path in sorted(folder.rglob("*")):
        plain = Path(path.name.removesuffix(".gz"))
        if (
            path.is_file()
            and plain.suffix.lower() in _SUFFIXES
            and not path.name.startswith((".", "~"))
        ):
            names = (plain.stem, path.resolve().parent.name)
            if split := split_named(names[0]):
                found.append((names[1], split, path))
            else:
                found.append(
                    (names[0], split_named(names[1]) if path.parent != folder else None, path)
                )
    if not found:
        raise KprobeError(
            f"{folder} holds no tables ({', '.join(sorted(_SUFFIXES))}). Name a file."
        )
    return found
