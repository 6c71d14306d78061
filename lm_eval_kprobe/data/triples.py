"""Record type and readers for commonsense triples."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from lm_eval_kprobe.common import KprobeError, suggestion
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import InputFile, Text
from lm_eval_kprobe.data.tables import read_table

Split = Literal["test", "dev1"]

_COLUMNS = {
    "relation": ("relation", "rel", "predicate"),
    "head": ("head", "subject", "start"),
    "tail": ("tail", "object", "end"),
}


@dataclass(frozen=True)
class Triple:
    relation: str
    head: str
    tail: str
    is_true: bool | None = None


class _TripleRow(BaseModel):
    relation: Text
    head: Text
    tail: Text


def read_labelled_triples(inputs: Inputs, split: Split, *, mini: bool) -> list[Triple]:
    if mini:
        file = inputs.mini(f"triples_{split}.tsv")
    else:
        file = inputs.published(f"ckbc/new_omcs_{split}.txt")
    return [
        Triple(relation, head, tail, label == "1") for relation, head, tail, label in _cells(file)
    ]


def read_known_triples(inputs: Inputs) -> list[Triple]:
    """Read the training set, and the list of synonyms and antonyms."""
    training = _cells(inputs.published("ckbc/train100k.txt.gz"))
    word_pairs = _cells(inputs.published("conceptnet/synonym-antonym-single-word.txt"))
    return [
        *(Triple(relation, head, tail) for relation, head, tail, _ in training),
        *(Triple(relation, head, tail) for head, relation, tail in word_pairs),
    ]


def read_own_triples(file: InputFile, relations: Collection[str] | None) -> list[Triple]:
    """Read a user's unlabelled triples. If `relations` is given, no others are allowed."""
    triples = []
    for place, fields in read_table(file, _COLUMNS):
        row = file.validate(_TripleRow, fields, place)
        if relations is not None and row.relation not in relations:
            raise file.error(
                place,
                f"field 'relation' is {row.relation!r}, which has no sentence templates. "
                f"{suggestion(row.relation, relations)} Without a header, the columns are "
                "relation, head and tail. --sentences concat takes any relation.",
            )
        triples.append(Triple(row.relation, row.head, row.tail))
    if not triples:
        raise KprobeError(
            f"{file.name} holds no triples. Expected rows of relation, head and tail."
        )
    return triples


def _cells(file: InputFile) -> list[list[str]]:
    return [line.split("\t") for _, line in file.lines()]
