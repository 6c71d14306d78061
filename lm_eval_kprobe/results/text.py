"""Tables and paragraphs for people and programs, in which users' text stays text."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pydantic_core import to_json, to_jsonable_python
from tabulate import tabulate

_OUTPUT_VERSION = 1
_LONGEST_TEXT = 120
# An underscore inside a word is no markup, and the names of tasks are full of them.
_MARKDOWN_MARKS = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[-+] ")
_MENTION_MARKS = re.compile(r"[@#]")


def printable(text: str) -> str:
    """Replace each unprintable character, such as a line break, with its backslash escape."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@dataclass(frozen=True)
class Grid:
    """A table of plain text."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]

    def tabulated(self, style: str, escape: Callable[[str], str] = printable) -> str:
        """Lay the table out in one of tabulate's formats, such as "plain", with cells escaped."""
        headers, *rows = (list(map(escape, cells)) for cells in (self.headers, *self.rows))
        return tabulate(rows, headers, style, disable_numparse=True)


Block = str | Grid
"""A paragraph or a table, in plain text."""


def number(value: float, form: str = ".3f") -> str:
    """Format a number, or write "n/a" for NaN."""
    return "n/a" if math.isnan(value) else format(value, form)


def join_first(phrases: Sequence[str], most: int, separator: str = "; ") -> str:
    """Join the first `most` phrases, and end with the number of any others: "a; b; and 3 more"."""
    more = [f"and {len(phrases) - most:,} more"] if phrases[most:] else []
    return separator.join([*phrases[:most], *more])


def shortened(text: str) -> str:
    """Shorten a text of over 120 characters to its first and last 60, joined by "..."."""
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}...{text[-half:]}"


def markdown_text(text: str) -> str:
    """Escape text, so that Markdown shows it as it is."""
    escaped = _MARKDOWN_MARKS.sub(r"\\\g<0>", printable(text))
    # No backslash stops a pull request from notifying @name or linking #1. A word joiner does.
    return _MENTION_MARKS.sub(r"\g<0>&NoBreak;", escaped)


def markdown(blocks: Iterable[Block]) -> str:
    """Write paragraphs and tables as Markdown, with all their text escaped."""
    return "\n\n".join(
        markdown_text(block) if isinstance(block, str) else block.tabulated("github", markdown_text)
        for block in blocks
    )


def versioned_json(record: object) -> str:
    """Return a dataclass as indented JSON, with `format_version` added and NaN or inf as null."""
    fields = {"format_version": _OUTPUT_VERSION, **to_jsonable_python(record)}
    return to_json(fields, indent=2, inf_nan_mode="null").decode() + "\n"
