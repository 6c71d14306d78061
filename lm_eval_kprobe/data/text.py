"""Text in records: the types of text fields, and scripts that put no spaces between words."""

import ast
import json
import re
from contextlib import suppress
from typing import Annotated, Any
from unicodedata import normalize

from pydantic import AfterValidator, BeforeValidator, StringConstraints, ValidationInfo

_PRINTED_LIST = re.compile(r"""\[[\s\[]*["'].*["'][\s\]]*\]""", re.DOTALL)

UNSPACED = (
    "\u0e00-\u0fff"  # Thai, Lao, Tibetan
    "\u1000-\u109f"  # Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3001-\u30ff"  # Chinese and Japanese punctuation, kana
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
    "\uff01-\uff9f"  # full-width forms, half-width kana
)
"""The inside of a character class."""

_CHARACTER = re.compile(f"[{UNSPACED}]")
_ENDING = re.compile(rf"[{UNSPACED}][\W\d]{{0,20}}\Z")


def tidy(text: str) -> str:
    """Normalise text to NFC, with plain spaces for no-break ones and no zero-width spaces."""
    if text.isascii():
        return text
    spaced = text.replace("\N{NO-BREAK SPACE}", " ").replace("\N{ZERO WIDTH SPACE}", "")
    return normalize("NFC", spaced)


def _tidy_unless_published(text: str, info: ValidationInfo) -> str:
    """Validate a text field, and normalise its Unicode unless it is from a published data set."""
    if "\0" in text or "\x1b" in text:
        raise ValueError("should hold no control characters")
    if _PRINTED_LIST.fullmatch(text):
        raise ValueError("should be one text, or where several are allowed, a JSON list")
    return text if info.context == "published" else tidy(text)


_Stripped = Annotated[str, StringConstraints(strip_whitespace=True)]
VerbatimText = Annotated[_Stripped, StringConstraints(min_length=1)]
Text = Annotated[VerbatimText, AfterValidator(_tidy_unless_published)]
OptionalText = Annotated[
    _Stripped, BeforeValidator(lambda value: value or ""), AfterValidator(_tidy_unless_published)
]


def as_list(cell: Any, separator: str | None) -> list[Any]:
    """Read a cell that may hold several values: a list, a printed one, or separated text."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else [] if cell is None else [cell]
    if (text := cell.strip()) == "[]" or _PRINTED_LIST.fullmatch(text):
        with suppress(ValueError, SyntaxError, RecursionError):  # `Text` then refuses the cell
            # NumPy prints ['a' 'b'], which Python would read as ['ab'].
            is_python = repr(items := ast.literal_eval(text)) == text
            return list(items if is_python else json.loads(text))
    return [part for part in (cell.split(separator) if separator else [cell]) if part.strip()]


def has_unspaced_text(text: str) -> bool:
    """Tell whether a text has characters of a script without spaces, such as Chinese."""
    return not text.isascii() and bool(_CHARACTER.search(text))


def space_after(prompt: str) -> str:
    """Return the separator before an answer: "" if the prompt ends in Chinese etc., else " "."""
    return " " if prompt.isascii() or not _ENDING.search(prompt) else ""
