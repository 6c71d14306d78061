"""The columns of a file of facts."""

import re
from typing import Annotated, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from lm_eval_kprobe.data.columns import column
from lm_eval_kprobe.data.facts import Prompt
from lm_eval_kprobe.data.splits import SplitField
from lm_eval_kprobe.data.text import OptionalText, Text

RELATION_COLUMNS = (
    *("relation", "predicate_id", "relation_id"),
    *("predicate", "pred", "rel", "property"),
)
# A label comes first, since beside one the plain column holds ids.
_SUBJECT = ("subject_label", "subject", "sub_label", "sub", "head", "entity")
_OBJECT = ("object_label", "object", "obj_label", "obj", "tail", "answer")
_SENTENCE = ("sentence", "masked_sentences", "cloze")
_GAP = re.compile(r"\[MASK\]|<mask>|\[Y\]|_X_|_{3,}")

# LAMA lists the sentences of one passage.
_Joined = BeforeValidator(lambda v: " ".join(map(str, v)) if isinstance(v, list) else v)

_WithoutBlanks = BeforeValidator(lambda names: [name for name in names if name != ""])


class FactRow(BaseModel):
    ignored_beside: ClassVar = {"masked_sentences": "evidences"}
    """In LAMA's Google-RE part these sentences quote the evidence, and are not to be asked."""

    subject: Text = column(*_SUBJECT)
    object: Annotated[tuple[Text, ...], Field(min_length=1)] = column(*_OBJECT)
    relation: OptionalText = column(*RELATION_COLUMNS, default="")
    aliases: Annotated[tuple[Text | tuple[Text, ...], ...], _WithoutBlanks] = column(
        *("aliases", "alias", "alias#", "object_aliases", "obj_aliases", "o_aliases"),
        *("answer_aliases", "answer_alias"),
        default=(),
    )
    wrong: tuple[Text, ...] = column(
        "wrong", "wrong#", "wrong_answers", "distractors", "distractor#", default=()
    )
    sentence: Annotated[OptionalText, _Joined] = column(*_SENTENCE, default="")
    question: OptionalText = column("question", default="")
    split: SplitField = None

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if len(self.names()) != len(self.object):
            raise ValueError(
                "'aliases' could belong to any of the objects. Give each object a row of its "
                "own, or its own list of aliases"
            )
        if self.wrong and set(self.wrong) <= set(self.object):
            raise ValueError("'wrong' holds only true objects")
        if not self.subject and "[X]" in self.sentence + self.question:
            raise ValueError("'subject' is missing, and the text has an [X] for it")
        return self

    def names(self) -> list[tuple[str, ...]]:
        """Return each object's aliases."""
        flat = tuple(name for name in self.aliases if isinstance(name, str))
        if not self.aliases:
            return [()] * len(self.object)
        if len(flat) == len(self.aliases):
            return [flat]
        return [(names,) if isinstance(names, str) else names for names in self.aliases]

    def prompt(self) -> Prompt | None:
        """Return the fact's own sentence if that has one gap, or else its question."""
        for text in (self.sentence, self.question):
            if len(sides := _GAP.split(text)) == 2:
                before, after = sides
                # With the slot, a model that reads only up to the gap is known to miss the subject.
                if self.subject and self.subject.casefold() not in before.casefold():
                    after = after.replace(self.subject, "[X]", 1)
                return Prompt(f"{before}[Y]{after}")
        if self.question and not _GAP.search(self.question):
            return Prompt(f"Q: {self.question} A: [Y].")
        return None


class SentenceRow(FactRow):
    subject: OptionalText = column(*_SUBJECT, default="")
    sentence: Annotated[Text, _Joined] = column(*_SENTENCE)


class QuestionRow(FactRow):
    subject: OptionalText = column(*_SUBJECT, default="")
    question: Text = column("question")
