"""Record type and readers for choices between sentences, and for dual pairs of them."""

from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

from lm_eval_kprobe.data.parsing import InputFile, OptionalText, Text
from lm_eval_kprobe.data.tables import column, is_structured, read_table

_CATS_SEPARATOR = "\x01"
_RIGHT = ("right", "correct", "sentence_good", "good")
_WRONG = ("wrong", "incorrect", "sentence_bad", "bad")


@dataclass(frozen=True)
class Choice:
    sentences: tuple[str, ...]
    gold: int


class _ListedRow(BaseModel):
    sentences: Annotated[tuple[Text, ...], Field(min_length=2)]
    label: int = column("label", "gold")

    @model_validator(mode="after")
    def _label_names_a_sentence(self) -> Self:
        if not 0 <= self.label < len(self.sentences):
            raise ValueError(f"'label' is {self.label}; expected 0 to {len(self.sentences) - 1}")
        return self

    def choice(self) -> Choice:
        return Choice(self.sentences, self.label)


class _RightWrongRow(BaseModel):
    right: Text = column(*_RIGHT)
    wrong: Text = column(*_WRONG, "wrong1", "wrong_1")
    wrong2: OptionalText = column("wrong2", "wrong_2", default="")
    wrong3: OptionalText = column("wrong3", "wrong_3", default="")
    wrong4: OptionalText = column("wrong4", "wrong_4", default="")
    wrong5: OptionalText = column("wrong5", "wrong_5", default="")

    def choice(self) -> Choice:
        return Choice(tuple(text for _, text in self if text), 0)


class _PairRow(BaseModel):
    right: Text = column(*_RIGHT)
    wrong: Text = column(*_WRONG)
    dual_right: Text = column(*(f"dual_{name}" for name in _RIGHT))
    dual_wrong: Text = column(*(f"dual_{name}" for name in _WRONG))


def read_choices(file: InputFile) -> list[Choice]:
    if _is_cats(file):
        return [_cats_choice(file, n, line.split(_CATS_SEPARATOR)) for n, line in file.lines()]
    models: tuple[type[_RightWrongRow | _ListedRow], ...] = (_RightWrongRow, _ListedRow)
    return [row.choice() for _, row in read_table(file, *models)]


def read_pairs(file: InputFile) -> list[tuple[Choice, Choice]]:
    """Return (original, dual) pairs."""
    if not _is_cats(file):
        return [
            (Choice((row.right, row.wrong), 0), Choice((row.dual_right, row.dual_wrong), 0))
            for _, row in read_table(file, _PairRow)
        ]
    pairs = []
    for number, line in file.lines():
        if len(cells := line.split(_CATS_SEPARATOR)) != 6:
            raise file.error(
                f"line {number}", f"{len(cells)} fields; expected a label and two sentences, twice."
            )
        pairs.append((_cats_choice(file, number, cells[:3]), _cats_choice(file, number, cells[3:])))
    return pairs


def _is_cats(file: InputFile) -> bool:
    return not is_structured(file) and _CATS_SEPARATOR in file.text


def _cats_choice(file: InputFile, line: int, cells: list[str]) -> Choice:
    # HellaSwag marks the end of its context with BERT's separator, which is not text.
    fields = {"label": cells[0], "sentences": [text.replace(" [SEP]", "") for text in cells[1:]]}
    return file.validate(_ListedRow, fields, f"line {line}").choice()
