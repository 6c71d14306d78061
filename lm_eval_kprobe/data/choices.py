"""Record type and reader for CATS, whose lines each hold one question or a dual pair of them."""

from dataclasses import dataclass

from lm_eval_kprobe.data.parsing import InputFile

_SEPARATOR = "\x01"


@dataclass(frozen=True)
class Choice:
    sentences: tuple[str, ...]
    gold: int


def read_choices(file: InputFile) -> dict[int, Choice]:
    """Return the questions by line number."""
    return {number: _choice(line.split(_SEPARATOR)) for number, line in file.lines()}


def read_duals(file: InputFile) -> dict[int, tuple[Choice, Choice]]:
    """Return the (original, dual) pairs by line number."""
    rows = {number: line.split(_SEPARATOR) for number, line in file.lines()}
    return {number: (_choice(cells[:3]), _choice(cells[3:])) for number, cells in rows.items()}


def read_mini_duals(file: InputFile) -> dict[int, tuple[Choice, Choice]]:
    """Read pairs that list each half's right sentence first."""
    return {
        number: (Choice(tuple(original), 0), Choice(tuple(dual), 0))
        for number, (original, dual) in enumerate(file.json()["pairs"], start=1)
    }


def _choice(cells: list[str]) -> Choice:
    gold, *sentences = cells
    # HellaSwag marks the end of its context with BERT's separator, which is not text.
    return Choice(tuple(text.replace(" [SEP]", "").strip() for text in sentences), int(gold))
