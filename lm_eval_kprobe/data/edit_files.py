"""Reads edits in CounterFact's schema, and in the flat forms of EasyEdit, KnowEdit and ZsRE."""

from collections import Counter
from dataclasses import dataclass
from itertools import cycle
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from lm_eval_kprobe.data.edits import SUBJECT_SLOT, EditRecord, Neighbour, fill
from lm_eval_kprobe.data.parsing import InputFile, OptionalText, Text, VerbatimText
from lm_eval_kprobe.data.splits import SplitField, SplitName, uses_splits
from lm_eval_kprobe.data.tables import column, read_table


@dataclass(frozen=True)
class EditFile:
    records: list[EditRecord]
    case_ids: list[int]
    is_counterfact: bool
    splits: list[SplitName | None] | None


def _with_subject_slot(pattern: str) -> str:
    if SUBJECT_SLOT not in pattern:
        raise ValueError("should hold {} where the subject goes")
    return pattern


def _first_answer(value: object) -> object:
    """KnowEdit lists answers, and each answer's aliases. The first is the usual name."""
    while isinstance(value, list) and value:
        value = value[0]
    return value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) and value.strip() else value or []


_Answer = Annotated[Text, BeforeValidator(_first_answer)]
_Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]


# CounterFact is published data even where `edits` names it, so its text stays as it is.
class _Target(BaseModel):
    text: VerbatimText = Field(alias="str")


class _Rewrite(BaseModel):
    prompt: Annotated[VerbatimText, AfterValidator(_with_subject_slot)]
    relation_id: VerbatimText
    subject: VerbatimText
    target_true: _Target
    target_new: _Target


class _CounterFactRow(BaseModel):
    case_id: int
    requested_rewrite: _Rewrite
    paraphrase_prompts: tuple[VerbatimText, ...]
    neighborhood_prompts: tuple[VerbatimText, ...]
    split: SplitField = None

    def record(self, case_id: int) -> EditRecord:
        edit = self.requested_rewrite
        return EditRecord(
            str(case_id),
            edit.relation_id,
            edit.subject,
            fill(edit.prompt, edit.subject),
            edit.target_true.text,
            edit.target_new.text,
            self.paraphrase_prompts,
            tuple(Neighbour(prompt, edit.target_true.text) for prompt in self.neighborhood_prompts),
            pattern=edit.prompt,
        )


class _Locality(BaseModel):
    prompt: Text
    ground_truth: _Answer


class _FlatRow(BaseModel):
    prompt: Text = column("prompt", "src", "question")
    old: _Answer = column("ground_truth", "target_true", "old", "answers")
    new: _Answer = column("target_new", "new", "alt")
    case_id: int | None = None
    subject: OptionalText = ""
    relation: OptionalText = column("relation_id", "relation", default="")
    paraphrases: _Texts = column(
        "paraphrase_prompts", "paraphrases", "paraphrase", "rephrase_prompt", "rephrase", default=()
    )
    neighbours: _Texts = column(
        *("neighborhood_prompts", "neighbours", "neighbour", "neighbors", "neighbor"),
        *("locality_prompt", "loc"),
        default=(),
    )
    neighbour_answers: Annotated[tuple[_Answer, ...], BeforeValidator(_as_list)] = column(
        "locality_ground_truth", "loc_ans", "neighbour_answer", "neighbor_answer", default=()
    )
    locality: dict[str, list[_Locality] | None] | None = None
    split: SplitField = None

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if SUBJECT_SLOT in self.prompt and not self.subject:
            raise ValueError("'subject' is missing, and the prompt has a {} for it")
        if self.neighbours and len(self.neighbour_answers) not in (0, 1, len(self.neighbours)):
            raise ValueError("'locality_ground_truth' should give one answer per neighbour")
        return self

    def record(self, case_id: int) -> EditRecord:
        answers = cycle(self.neighbour_answers or [self.old])
        neighbours = list(map(Neighbour, self.neighbours, answers))
        for entries in (self.locality or {}).values():
            neighbours += [Neighbour(entry.prompt, entry.ground_truth) for entry in entries or ()]
        prompt, *paraphrases = (
            fill(text, self.subject) if self.subject else text
            for text in (self.prompt, *self.paraphrases)
        )
        return EditRecord(
            str(case_id),
            self.relation,
            self.subject or prompt,
            prompt,
            self.old,
            self.new,
            tuple(paraphrases),
            tuple(neighbours),
        )


def read_edits(file: InputFile) -> EditFile:
    """Read records whose ids are their `case_id`, or else their place from 0."""
    models: tuple[type[_CounterFactRow | _FlatRow], ...] = (_FlatRow, _CounterFactRow)
    table = read_table(file, *models)
    rows = [row for _, row in table]
    case_ids = [place if row.case_id is None else row.case_id for place, row in enumerate(rows)]
    commonest, uses = Counter(case_ids).most_common(1)[0]
    if uses > 1:
        raise file.error(f"case_id {commonest}", f"used {uses} times. Give each record its own.")
    has_splits = uses_splits([(f"{file.name}, {place}", row.split) for place, row in table])
    return EditFile(
        records=[row.record(case_id) for row, case_id in zip(rows, case_ids, strict=True)],
        case_ids=case_ids,
        is_counterfact=all(isinstance(row, _CounterFactRow) for row in rows),
        splits=[row.split for row in rows] if has_splits else None,
    )
