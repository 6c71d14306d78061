"""Record types for edits, and readers for the files of IKE's authors."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from more_itertools import map_reduce

from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import InputFile

SUBJECT_SLOT = "{}"
# What follows the subject in a chain's question.
_CHAIN_WORDING = {"P39": " holds the position of", "P54": " plays for", "P108": " works for"}


@dataclass(frozen=True, slots=True)
class Neighbour:
    """A question whose true answer an edit must not change."""

    prompt: str
    answer: str


@dataclass(frozen=True, slots=True)
class Consequence:
    """A question whose answer follows from an edit."""

    kind: str
    prompt: str
    answer: str


@dataclass(frozen=True)
class EditRecord:
    """A fact's change from `old` to `new`."""

    id: str
    relation: str
    subject: str
    prompt: str
    old: str
    """Empty if the file gives none."""
    new: str
    paraphrases: tuple[str, ...] = ()
    neighbours: tuple[Neighbour, ...] = ()
    pattern: str = ""
    """In CounterFact's schema, the prompt with {} for the subject."""
    consequences: tuple[Consequence, ...] = ()

    def prompts(self) -> list[str]:
        """Return the edit's own prompt, its paraphrases and its neighbours' prompts."""
        return [self.prompt, *self.paraphrases, *(other.prompt for other in self.neighbours)]

    @property
    def subject_span(self) -> tuple[int, int] | None:
        """The start and end of the subject in the prompt, or None if it cannot be found."""
        if self.pattern:
            start = self.pattern.index(SUBJECT_SLOT)
            return start, start + len(self.subject)
        name = re.escape(self.subject)
        found = re.search(rf"(?<!\w){name}(?!\w)", self.prompt) or re.search(name, self.prompt)
        return found.span() if found and self.subject != self.prompt else None


@dataclass(frozen=True)
class Chain:
    """One subject's answers to one question, over the years, oldest first."""

    id: str
    relation: str
    subject_id: str
    question: str
    answers: tuple[tuple[str, str], ...]
    """(year, answer) pairs."""

    def prompt(self, year: str) -> str:
        return f"In {year}, {self.question}"

    def subject_span(self, year: str) -> tuple[int, int]:
        """Return the start and end of the subject in the prompt for a year."""
        end = len(self.prompt(year))
        return end - len(self.question), end - len(_CHAIN_WORDING[self.relation])

    def as_record(self) -> EditRecord:
        """Return the last change of answer as an edit, with the earlier year as its neighbour."""
        (earlier_year, old), (year, new) = self.answers[-2:]
        return EditRecord(
            self.id,
            self.relation,
            self.subject_id,
            self.prompt(year),
            old,
            new,
            paraphrases=(f"As of {year}, {self.question}",),
            neighbours=(Neighbour(self.prompt(earlier_year), old),),
        )


def fill(pattern: str, subject: str) -> str:
    """Put a subject into the {} of a prompt's pattern."""
    return pattern.replace(SUBJECT_SLOT, subject)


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


def read_wrong_relations(file: InputFile) -> dict[str, list[str]]:
    """Read, for each relation, prompts that resemble its own but ask something else."""
    return {
        row["relation"]: [text.removesuffix(".") for text in row["wrong"] if "[Y]" not in text]
        for row in (json.loads(line) for _, line in file.lines())
    }


def read_authors_neighbours(inputs: Inputs) -> dict[str, list[str]]:
    """Return, by case id, the ids of the demonstrations that IKE's authors used, nearest first."""
    lines = inputs.published("ike/corpus_idx.txt").lines()
    return {str(number - 1): line.split() for number, line in lines}


def read_chains(inputs: Inputs) -> list[Chain]:
    """Read TempLAMA's questions, whose answers change over the years."""
    return [
        Chain(
            years[0]["id"],
            years[0]["relation"],
            subject_id=years[0]["id"].partition("_")[0],
            question=years[0]["query"].removesuffix(" _X_."),
            answers=tuple((year["date"], year["answer"][0]["name"]) for year in years),
        )
        for years in inputs.published("ike/time_editing.json").json()
    ]
