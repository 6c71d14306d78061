"""Reads passages and questions in SQuAD's format."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ValidationError

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import InputFile, explain

_FORMAT = (
    '{"data": [{"paragraphs": [{"context": ..., "qas": [{"id": ..., "question": ..., '
    '"answers": [{"text": ...}]}]}]}]}'
)


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("should hold some text")
    return text


# Texts stay as they are, since answers are found in them by their place.
_Text = Annotated[str, AfterValidator(_not_blank)]


class Answer(BaseModel):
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
    """Read all questions of a file in SQuAD's format. Their ids must differ."""
    questions = []
    for paragraph in (p for article in _parsed(file).data for p in article.paragraphs):
        for entry in paragraph.qas:
            if entry.is_impossible is not None and entry.is_impossible == bool(entry.answers):
                problem = "'is_impossible' and 'answers' contradict each other. Correct one."
                raise file.error(f"question {entry.id!r}", problem)
            text = entry.question.strip()
            questions.append(Question(entry.id, text, paragraph.context, entry.answers))
    if not questions:
        raise KprobeError(f"{file.name} holds no questions. Add some, as in {_FORMAT}.")
    ((commonest, count),) = Counter(question.id for question in questions).most_common(1)
    if count > 1:
        raise KprobeError(
            f"{file.name} has the id {commonest!r} twice. Give each question its own."
        )
    return questions


def _parsed(file: InputFile) -> _File:
    expected = f"SQuAD's format is one JSON object: {_FORMAT}"
    try:
        content = file.json()
        if not (isinstance(content, dict) and "data" in content):
            raise KprobeError(f"{file.name} has no field 'data'.")
        return _File.model_validate(content)
    except KprobeError as error:
        raise KprobeError(f"{error} {expected}") from error
    except ValidationError as error:
        raise KprobeError(f"{file.name}: field {explain(error)} {expected}") from error
