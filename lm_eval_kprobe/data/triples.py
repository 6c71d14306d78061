"""Record type and readers for commonsense triples."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator

from lm_eval_kprobe.common import suggestion
from lm_eval_kprobe.data.columns import SplitField, SplitName, column, uses_splits
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.tables import Layout, RecordReader
from lm_eval_kprobe.data.text import Text

PublishedSplit = Literal["test", "dev1"]


@dataclass(frozen=True)
class Triple:
    """A commonsense statement such as (cat, IsA, pet), with its label and split if it has any."""

    relation: str
    head: str
    tail: str
    is_true: bool | None = None
    split: SplitName | None = None


def _truth(value: object) -> object:
    """Read a label, or one of ConceptNet's confidence scores: those are 1 or more, and true."""
    if value is None or not (text := str(value).strip()):
        return None
    try:
        number = float(text)
    except ValueError:
        return text
    return number > 0 if number == 0 or 1 <= number < math.inf else text


class _TripleRow(BaseModel):
    relation: Text = column("relation", "rel", "predicate")
    head: Text = column("head", "subject", "start")
    tail: Text = column("tail", "object", "end")
    label: Annotated[bool | None, BeforeValidator(_truth)] = column(
        "label", "is_true", "truth", "true", default=None
    )
    split: SplitField = None


def read_labelled_triples(inputs: Inputs, split: PublishedSplit, *, mini: bool) -> list[Triple]:
    """Read a split of the published true and false triples, or of the mini ones."""
    if mini:
        file = inputs.mini(f"triples_{split}.tsv")
    else:
        file = inputs.published(f"ckbc/new_omcs_{split}.txt")
    return read_own_triples(file, relations=None, labelled=True)


def read_training_triples(inputs: Inputs) -> list[Triple]:
    """Read the 100,000 true triples of ConceptNet's training set."""
    training = _cells(inputs.published("ckbc/train100k.txt.gz"))
    return [Triple(relation, head, tail) for relation, head, tail, _ in training]


def read_known_triples(inputs: Inputs) -> list[Triple]:
    """Read the training set, and the list of synonyms and antonyms."""
    word_pairs = _cells(inputs.published("conceptnet/synonym-antonym-single-word.txt"))
    return [
        *read_training_triples(inputs),
        *(Triple(relation, head, tail) for head, relation, tail in word_pairs),
    ]


def read_own_triples(
    file: InputFile,
    relations: Collection[str] | None,
    *,
    labelled: bool = False,
    layout: Layout | None = None,
) -> list[Triple]:
    """Read a table of triples. If `relations` is given, no others are allowed."""
    table = RecordReader(
        file, _TripleRow, layout=layout, positional=("relation", "head", "tail", "label")
    )
    triples = []
    splits: dict[SplitName | None, str] = {}
    for place, row in table:
        if relations is not None and row.relation not in relations:
            problem = (
                f"field 'relation' is {row.relation[:60]!r}, which has no sentence templates. "
                f"{suggestion(row.relation, relations)} If `sentences` is concat, any relation "
                "goes. Without a header, the columns are relation, head, tail and label; the "
                "option `columns` maps a header with other names."
            )
        elif labelled and row.label is None:
            problem = "field 'label' is missing; expected 1 or 0, true or false."
        else:
            splits.setdefault(row.split, f"{file.name}, {place}")
            triples.append(Triple(row.relation, row.head, row.tail, row.label, row.split))
            continue
        table.reject(file.error(place, problem))
    uses_splits(splits)
    return triples


def _cells(file: InputFile) -> list[list[str]]:
    return [line.split("\t") for _, line in file.lines()]
