"""Commonsense triples: the record type, its readers, and an index to find them in a text."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from more_itertools import map_reduce
from pydantic import BaseModel, BeforeValidator

from lm_eval_kprobe.common import log, suggestion
from lm_eval_kprobe.data.columns import SplitField, SplitName, column, uses_splits
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.tables import Layout, RecordReader
from lm_eval_kprobe.data.text import Text

PublishedSplit = Literal["test", "dev1"]
_WORD = re.compile(r"\w+")
_LONGEST_PHRASE = 4


@dataclass(frozen=True)
class Triple:
    """A commonsense statement such as (cat, IsA, pet), with its label and split if it has any."""

    relation: str
    head: str
    tail: str
    is_true: bool | None = None
    split: SplitName | None = None


def _truth(value: object) -> object:
    """Convert a label or score: 0 to False, 1 or more to True, blank to None, the rest to text."""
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
    rows = (line.split("\t") for _, line in inputs.published("ckbc/train100k.txt.gz").lines())
    return [Triple(relation, head, tail) for relation, head, tail, _ in rows]


def read_known_triples(inputs: Inputs) -> list[Triple]:
    """Read ConceptNet's true triples: the training set, plus Synonym and Antonym triples."""
    word_pairs = inputs.published("conceptnet/synonym-antonym-single-word.txt")
    rows = (line.split("\t") for _, line in word_pairs.lines())
    related = [Triple(relation, head, tail) for head, relation, tail in rows]
    return read_training_triples(inputs) + related


def read_own_triples(
    file: InputFile,
    relations: Collection[str] | None,
    *,
    labelled: bool = False,
    layout: Layout | None = None,
) -> list[Triple]:
    """Read a table of triples. `relations` lists the allowed ones, and `labelled` needs labels."""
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


def read_knowledge(own: Path | None, layout: Layout, inputs: Inputs) -> list[Triple]:
    """Return the triples of the file `own` that are not marked false, or ConceptNet's if None."""
    if own is None:
        return read_known_triples(inputs)
    triples = read_own_triples(inputs.open("triples", own), relations=None, layout=layout)
    true = [triple for triple in triples if triple.is_true is not False]
    if len(true) < len(triples):
        log.info("%s: %d false triples are left out.", own, len(triples) - len(true))
    return true


@cache
def stop_words() -> Collection[str]:
    """Return the English words that carry no content, such as "the"."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return frozenset(ENGLISH_STOP_WORDS)


class TripleIndex:
    """Finds the triples whose head and tail occur in a text, ignoring case."""

    def __init__(self, triples: Iterable[Triple]) -> None:
        plain = (Triple(t.relation, _lower_words(t.head), _lower_words(t.tail)) for t in triples)
        self.triples = [
            triple
            for triple in dict.fromkeys(plain)
            if triple.head != triple.tail and _can_match(triple.head) and _can_match(triple.tail)
        ]
        self._by_head = map_reduce(self.triples, lambda triple: triple.head)

    def within(self, question: str, passage: str) -> list[Triple]:
        """Return the triples whose head and tail both occur in the texts, most relevant first."""
        asked, told = _phrases(question), _phrases(passage)
        both = asked | told
        found = [t for head in both for t in self._by_head.get(head, ()) if t.tail in both]

        def relevance_sort_key(triple: Triple) -> tuple[int, str, str, str]:
            ends = {triple.head, triple.tail}
            distance = 2 if not ends & asked else 0 if ends - told and ends - asked else 1
            return distance, triple.head, triple.tail, triple.relation

        return sorted(found, key=relevance_sort_key)


def _lower_words(text: str) -> str:
    """Return a text in lower case, with single spaces and no punctuation."""
    return " ".join(_WORD.findall(text.lower()))


def _can_match(phrase: str) -> bool:
    """Tell whether a phrase has at most four words, of which at least one is no stop word."""
    words = phrase.split()
    return len(words) <= _LONGEST_PHRASE and not all(word in stop_words() for word in words)


def _phrases(text: str) -> set[str]:
    """Return every run of up to four words in a text, in lower case."""
    words = _WORD.findall(text.lower())
    sizes = range(1, _LONGEST_PHRASE + 1)
    return {" ".join(words[i : i + n]) for n in sizes for i in range(len(words) - n + 1)}
