"""Record type and readers for choices between sentences, and for dual pairs of them."""

from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

from lm_eval_kprobe.data.columns import column
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.rows import format_of
from lm_eval_kprobe.data.tables import Layout, RecordReader
from lm_eval_kprobe.data.text import Text

_CATS_SEPARATOR = "\x01"
_RIGHT = ("right", "correct", "sentence_good", "good")
_WRONG = ("wrong", "incorrect", "sentence_bad", "bad")


@dataclass(frozen=True, slots=True)
class Choice:
    """Sentences to choose from, and the index of the right one."""

    sentences: tuple[str, ...]
    gold: int


class _ListedRow(BaseModel):
    sentences: Annotated[tuple[Text, ...], Field(min_length=2)]
    label: int = column("label", "gold")

    @model_validator(mode="after")
    def _require_label_in_range(self) -> Self:
        if not 0 <= self.label < len(self.sentences):
            raise ValueError(f"'label' is {self.label}; expected 0 to {len(self.sentences) - 1}")
        return self

    def choice(self) -> Choice:
        return Choice(self.sentences, self.label)


class _RightWrongRow(BaseModel):
    right: Text = column(*_RIGHT)
    wrong: Annotated[tuple[Text, ...], Field(min_length=1)] = column(
        *_WRONG, *(f"{name}#" for name in _WRONG)
    )

    def choice(self) -> Choice:
        return Choice((self.right, *self.wrong), 0)


class _PairRow(BaseModel):
    right: Text = column(*_RIGHT)
    wrong: Text = column(*_WRONG)
    dual_right: Text = column(*(f"dual_{name}" for name in _RIGHT))
    dual_wrong: Text = column(*(f"dual_{name}" for name in _WRONG))


def read_choices(file: InputFile, layout: Layout | None = None) -> list[Choice]:
    """Read choices from a table, or from a file in CATS's format."""
    if _is_cats_benchmark_file(file):
        return [_cats_choice(file, n, line.split(_CATS_SEPARATOR)) for n, line in file.lines()]
    models: tuple[type[_RightWrongRow | _ListedRow], ...] = (_RightWrongRow, _ListedRow)
    return [row.choice() for _, row in RecordReader(file, *models, layout=layout)]


def read_pairs(file: InputFile, layout: Layout | None = None) -> list[tuple[Choice, Choice]]:
    """Read pairs of sentence-choice questions: an original, and a slightly changed version."""
    if not _is_cats_benchmark_file(file):
        return [
            (Choice((row.right, row.wrong), 0), Choice((row.dual_right, row.dual_wrong), 0))
            for _, row in RecordReader(file, _PairRow, layout=layout)
        ]
    pairs = []
    for number, line in file.lines():
        if len(cells := line.split(_CATS_SEPARATOR)) != 6:
            raise file.error(
                f"line {number}", f"{len(cells)} fields; expected a label and two sentences, twice."
            )
        pairs.append((_cats_choice(file, number, cells[:3]), _cats_choice(file, number, cells[3:])))
    return pairs


def _is_cats_benchmark_file(file: InputFile) -> bool:
    return format_of(file) == "text" and _CATS_SEPARATOR in file.opening


def _cats_choice(file: InputFile, line: int, cells: list[str]) -> Choice:
    """Make a choice from the cells of a line in CATS's format: a label, then the sentences."""
    # HellaSwag marks the end of its context with BERT's separator, which is not text.
    fields = {"label": cells[0], "sentences": [text.replace(" [SEP]", "") for text in cells[1:]]}
    return file.validate(_ListedRow, fields, f"line {line}").choice()
