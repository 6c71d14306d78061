"""Edits: their record types, and readers for users' files and published sets."""

import json
import re
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, model_validator

from lm_eval_kprobe.data.columns import SplitField, SplitName, column, uses_splits
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import unique_ids
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.tables import Layout, RecordReader
from lm_eval_kprobe.data.text import OptionalText, Text, VerbatimText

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
        """Return the question with "In YEAR, " in front."""
        return f"In {year}, {self.question}"

    def subject_span(self, year: str) -> tuple[int, int]:
        """Return the start and end of the subject in the prompt for a year."""
        end = len(self.prompt(year))
        return end - len(self.question), end - len(_CHAIN_WORDING[self.relation])

    def as_record(self) -> EditRecord:
        """Turn a time-varying fact's last change into an edit, from the old answer to the new."""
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


def read_wrong_relations(file: InputFile) -> dict[str, list[str]]:
    """Read decoy prompts by relation: they resemble its prompt, but ask something else."""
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


@dataclass(frozen=True)
class EditFile:
    """A file's edits, each with its case id and, if the file names splits, its split."""

    records: list[EditRecord]
    case_ids: list[int]
    is_counterfact: bool
    splits: list[SplitName | None] | None


def _require_subject_placeholder(pattern: str) -> str:
    if SUBJECT_SLOT not in pattern:
        raise ValueError("should hold {} where the subject goes")
    return pattern


def _first_answer(value: object) -> object:
    """Return the first entry of nested answer lists, and of a dict its "str" value if any."""
    while isinstance(value, list) and value:
        value = value[0]
    return value.get("str", value) if isinstance(value, dict) else value


_OptionalAnswer = Annotated[OptionalText, BeforeValidator(_first_answer)]


# CounterFact is published data even where `edits` names it, so its text stays as it is.
class _CounterFactRow(BaseModel):
    prompt: Annotated[VerbatimText, AfterValidator(_require_subject_placeholder)] = column(
        "requested_rewrite.prompt"
    )
    subject: VerbatimText = column("requested_rewrite.subject")
    new: VerbatimText = column("requested_rewrite.target_new.str")
    old: Annotated[str, BeforeValidator(lambda text: text or ""), AfterValidator(str.strip)] = (
        column("requested_rewrite.target_true.str", default="")
    )
    relation: VerbatimText = column("requested_rewrite.relation_id", default="")
    case_id: int | None = None
    paraphrases: tuple[VerbatimText, ...] = column("paraphrase_prompts", default=())
    neighbours: tuple[VerbatimText, ...] = column("neighborhood_prompts", default=())
    split: SplitField = None

    def as_edit(self, edit_id: str) -> EditRecord:
        prompt, paraphrases = fill(self.prompt, self.subject), self.paraphrases
        neighbours = tuple(Neighbour(text, self.old) for text in self.neighbours)
        record = EditRecord(edit_id, self.relation, self.subject, prompt, self.old, self.new)
        return replace(record, paraphrases=paraphrases, neighbours=neighbours, pattern=self.prompt)


class _Locality(BaseModel):
    prompt: Text = column("prompt", "loc")
    answer: _OptionalAnswer = column("ground_truth", "loc_ans")


def _first_text(value: object) -> object:
    """Return the first text that is not blank in a value, which may be a nested list."""
    if isinstance(value, list):
        return next(filter(None, map(_first_text, value)), "")
    return value.strip() if isinstance(value, str) else value


class _Portability(BaseModel):
    prompt: Annotated[OptionalText, BeforeValidator(_first_text)] = ""
    ground_truth: Annotated[OptionalText, BeforeValidator(_first_text)] = ""


def _as_dict_by_kind(value: object) -> object:
    """Wrap a list of questions as {"all": list}, KnowEdit's form. Return other values as is."""
    return {"all": value} if isinstance(value, list) else value


class _FlatRow(BaseModel):
    """An edit with one column for each field, as in KnowEdit, zsRE or a user's table."""

    prompt: Text = column("prompt", "src", "question")
    new: Annotated[Text, BeforeValidator(_first_answer)] = column(
        "target_new", "new", "alt", "target"
    )
    old: _OptionalAnswer = column("ground_truth", "target_true", "old", "answers", default="")
    subject: OptionalText = ""
    relation: OptionalText = column("relation_id", "relation", default="")
    case_id: int | None = None
    paraphrases: tuple[Text, ...] = column(
        *("paraphrase_prompts", "paraphrases", "paraphrase", "rephrase_prompt", "rephrase"),
        "queries",
        default=(),
    )
    neighbours: tuple[Text, ...] = column(
        *("neighborhood_prompts", "neighbours", "neighbour", "neighbors", "neighbor"),
        *("locality_prompt", "loc"),
        default=(),
    )
    neighbour_answers: tuple[_OptionalAnswer, ...] = column(
        "locality_ground_truth", "loc_ans", "neighbour_answer", "neighbor_answer", default=()
    )
    locality: Annotated[
        dict[str, list[_Locality] | None] | None, BeforeValidator(_as_dict_by_kind)
    ] = None
    split: SplitField = None

    @model_validator(mode="after")
    def _require_consistent_fields(self) -> Self:
        """Raise if a {} in the prompt has no subject, or neighbours and answers don't pair up."""
        if SUBJECT_SLOT in self.prompt and not self.subject:
            raise ValueError("'subject' is missing, and the prompt has a {} for it")
        if self.neighbours and len(self.neighbour_answers) not in (0, 1, len(self.neighbours)):
            raise ValueError("'locality_ground_truth' should give one answer per neighbour")
        return self

    def as_edit(self, edit_id: str) -> EditRecord:
        """Convert this row of a file to an `EditRecord`, with the subject put into its prompts."""
        prompt, *paraphrases = (
            fill(text, self.subject) if self.subject else text
            for text in (self.prompt, *self.paraphrases)
        )
        answers = cycle(self.neighbour_answers or [self.old])
        neighbours = list(map(Neighbour, self.neighbours, answers))
        for entries in (self.locality or {}).values():
            neighbours += [Neighbour(entry.prompt, entry.answer) for entry in entries or ()]
        subject = self.subject or prompt
        record = EditRecord(edit_id, self.relation, subject, prompt, self.old, self.new)
        return replace(record, paraphrases=tuple(paraphrases), neighbours=tuple(neighbours))


class _RowWithPortability(_FlatRow):
    portability: Annotated[
        dict[str, list[_Portability] | None] | None, BeforeValidator(_as_dict_by_kind)
    ] = None

    def as_edit(self, edit_id: str) -> EditRecord:
        consequences = tuple(
            Consequence(kind, entry.prompt, entry.ground_truth)
            for kind, entries in (self.portability or {}).items()
            for entry in entries or ()
        )
        return replace(super().as_edit(edit_id), consequences=consequences)


def read_edits(
    file: InputFile, layout: Layout | None = None, *, portability: bool = False
) -> EditFile:
    """Read a file of edits. Their ids are their `case_id`, or else their place from 0.

    Where a record lists several edits, as MQuAKE's do, each is a case: "7", "7#2" and so on.
    Questions of `portability` are read only if they are wanted, since sets differ in their form.
    """
    flat = _RowWithPortability if portability else _FlatRow
    models: tuple[type[_CounterFactRow | _FlatRow], ...] = (flat, _CounterFactRow)
    records: list[EditRecord] = []
    case_ids, splits, is_counterfact = [], [], True
    places: dict[int, str] = {}
    first_of_split: dict[SplitName | None, str] = {}
    for place, row in RecordReader(file, *models, layout=layout, each="requested_rewrite"):
        case_id = len(records) if row.case_id is None else row.case_id
        if (other := places.setdefault(case_id, place)) != place:
            raise file.error(place, f"{other} has the case_id {case_id} too. Give each its own id.")
        edit = row.as_edit(str(case_id))
        answered = tuple(neighbour for neighbour in edit.neighbours if neighbour.answer)
        file.tally["neighbours_without_answer"] += len(edit.neighbours) - len(answered)
        records.append(replace(edit, neighbours=answered))
        case_ids.append(case_id)
        splits.append(row.split)
        first_of_split.setdefault(row.split, f"{file.name}, {place}")
        is_counterfact &= isinstance(row, _CounterFactRow) and "paraphrases" in row.model_fields_set
    ids = unique_ids(record.id for record in records)
    records = [r if r.id == i else replace(r, id=i) for r, i in zip(records, ids, strict=True)]
    return EditFile(
        records, case_ids, is_counterfact, splits if uses_splits(first_of_split) else None
    )
