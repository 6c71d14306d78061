"""Reads plain questions with their answers: a user's file, or SimpleQA."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field

from lm_eval_kprobe.data.columns import column
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.tables import Layout, RecordReader
from lm_eval_kprobe.data.text import OptionalText, Text

# SimpleQA's column "metadata" is a printed Python dict.
_TOPIC = re.compile(r"'topic': '([^']*)'")


class QuestionRecord(BaseModel):
    """One row of a file of questions. Any of its answers is right."""

    question: Text = column("question", "problem", "query", "prompt")
    answer: Annotated[tuple[Text, ...], Field(min_length=1)] = column(
        "answer", "answers", "answer#", "possible_answers"
    )
    aliases: tuple[Text, ...] = ()
    topic: OptionalText = column("topic", "category", default="")
    metadata: Any = None


@dataclass(frozen=True)
class PlainQuestion:
    """A question, its true answers, and its topic or the empty string."""

    text: str
    answers: tuple[str, ...]
    topic: str


def read_plain_questions(file: InputFile, layout: Layout | None = None) -> Iterator[PlainQuestion]:
    """Yield a file's questions. Rows with the same question become one, with all their answers."""
    answers: dict[str, dict[str, None]] = {}
    topics: dict[str, str] = {}
    for _, row in RecordReader(file, QuestionRecord, layout=layout):
        answers.setdefault(row.question, {}).update(dict.fromkeys(row.answer + row.aliases))
        in_metadata = _TOPIC.search(str(row.metadata))
        topics.setdefault(row.question, row.topic or (in_metadata[1] if in_metadata else ""))
    for text, own in answers.items():
        yield PlainQuestion(text, tuple(own), topics[text])
