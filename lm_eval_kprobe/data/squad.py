"""Reads passages and questions: in SQuAD's nested format, or one question to a record."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ValidationError

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.columns import column
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import InputFile, explain
from lm_eval_kprobe.data.rows import format_of
from lm_eval_kprobe.data.tables import RecordReader

_FORMAT = (
    '{"data": [{"paragraphs": [{"context": ..., "qas": [{"id": ..., "question": ..., '
    '"answers": [{"text": ...}]}]}]}]}'
)


_NESTED = re.compile(r'"paragraphs"\s*:|"data"\s*:\s*\[\s*\]')
_PRINTED = re.compile(r"""\s*(\{\s*["'](text|answer_start)["']|\[\s*["'].*["']\s*\]\s*$)""")


def _refuse_python_repr(text: str) -> str:
    """Return an answer unchanged, or raise if it is a printed Python dict or list."""
    if _PRINTED.match(text):
        raise ValueError("should be text or a JSON list (JSON Lines and Parquet keep lists whole)")
    return text


def _refuse_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("should hold some text")
    return text


# Texts stay as they are, since answers are found in them by their place.
_Text = Annotated[str, AfterValidator(_refuse_blank)]


class Answer(BaseModel):
    """A right answer, and the character at which it starts in the passage, if that is known."""

    text: _Text
    answer_start: int | None = None


class _QuestionEntry(BaseModel):
    id: _Text
    question: _Text
    answers: tuple[Answer, ...]
    is_impossible: bool | None = None


class _Paragraph(BaseModel):
    context: _Text
    qas: list[_QuestionEntry]


class _Article(BaseModel):
    paragraphs: list[_Paragraph]


class _File(BaseModel):
    data: list[_Article]


class _FlatRow(BaseModel):
    """One question with its passage, as the `datasets` library saves SQuAD."""

    id: _Text
    context: _Text
    question: _Text
    answers: tuple[Annotated[_Text, AfterValidator(_refuse_python_repr)], ...] = column(
        "answers.text", "answers", "answer"
    )
    starts: tuple[int | None, ...] = column("answers.answer_start", "answer_start", default=())
    is_impossible: bool | None = None

    def as_entry(self) -> _QuestionEntry:
        """Convert the row to SQuAD's nested form of a question, pairing answers with starts."""
        placed = zip_longest(self.answers, self.starts[: len(self.answers)])
        answers = tuple(Answer(text=text, answer_start=start) for text, start in placed)
        return _QuestionEntry(
            id=self.id, question=self.question, answers=answers, is_impossible=self.is_impossible
        )


@dataclass(frozen=True)
class Question:
    """A question on a passage, with the answers that count as right."""

    id: str
    text: str
    passage: str
    answers: tuple[Answer, ...]
    """Empty if the passage holds no answer."""


def open_questions(own: Path | None, published: str, inputs: Inputs) -> InputFile:
    """Open the user's file of questions, or else the named part of SQuAD."""
    return inputs.open("questions", own) if own else inputs.published(f"squad/{published}.json")


def read_questions(file: InputFile) -> list[Question]:
    """Read all questions of a file. Their ids must differ."""
    questions = []
    for passage, entry in _entries(file):
        if entry.is_impossible is not None and entry.is_impossible == bool(entry.answers):
            problem = "'is_impossible' and 'answers' contradict each other. Correct one."
            raise file.error(f"question {entry.id!r}", problem)
        questions.append(Question(entry.id, entry.question.strip(), passage, entry.answers))
    if not questions:
        raise KprobeError(f"{file.name} holds no questions. Add some, as in {_FORMAT}.")
    ((commonest, count),) = Counter(question.id for question in questions).most_common(1)
    if count > 1:
        raise KprobeError(
            f"{file.name} has the id {commonest!r} twice. Give each question its own."
        )
    return questions


def _entries(file: InputFile) -> Iterator[tuple[str, _QuestionEntry]]:
    """Yield (passage, question) pairs from SQuAD's nested JSON or from a flat table."""
    expected = (
        f"SQuAD's format is one JSON object, {_FORMAT}, or else a table or records with the "
        "columns id, context, question and answers."
    )
    try:
        if not (format_of(file) == "json" and _NESTED.search(file.text)):
            yield from ((row.context, row.as_entry()) for _, row in RecordReader(file, _FlatRow))
        elif isinstance(content := file.json(), dict) and "data" in content:
            articles = _File.model_validate(content).data
            yield from ((p.context, q) for a in articles for p in a.paragraphs for q in p.qas)
        else:
            raise KprobeError(f"{file.name} has no field 'data'.")
    except KprobeError as error:
        raise KprobeError(f"{error} {expected}") from error
    except ValidationError as error:
        raise KprobeError(f"{file.name}: field {explain(error)} {expected}") from error
