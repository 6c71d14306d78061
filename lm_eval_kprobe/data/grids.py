"""Files of rows and cells, as people and spreadsheets save them: delimited text and xlsx."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.parsing import MAX_FILE_BYTES, InputFile, too_large

Grid = Iterator[tuple[str, list[Any]]]
"""The rows that are not blank, each with its place in the file."""

DELIMITERS = "\t,;|"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_PLAIN_NUMBER_FORMATS = ("General", "0", "@")


class UnreadableCell(str):
    """Stands for a cell whose text is not known. It is the reason, for the error message."""


def delimited(file: InputFile, delimiter: str) -> Grid:
    for number, line in file.lines():
        # Each row is one line. Otherwise a stray quote would swallow the rows after it.
        if delimiter == "\t":
            cells = [_unquoted(cell) for cell in line.split("\t")]
        else:
            try:
                cells = next(
                    csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True)
                )
            except csv.Error as error:
                problem = f"has broken quotes, a line break or too much text ({error})"
                cells = [UnreadableCell(problem)]
        if any(cell.strip() for cell in cells):
            yield f"line {number}", cells


def _unquoted(cell: str) -> str:
    """Undo a spreadsheet's quoting. Other quotes in tab-separated text are part of the text."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell


def worksheets(file: InputFile) -> Iterator[Grid]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(io.BytesIO(file.unzipped)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                raise too_large(file.name)
        book = load_workbook(io.BytesIO(file.unzipped), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, ValueError) as error:
        raise KprobeError(
            f"{file.name} is no readable workbook. Save it as xlsx or CSV."
        ) from error
    return map(_sheet_rows, book.worksheets)


def _sheet_rows(sheet: Any) -> Grid:
    sheet.reset_dimensions()  # formatting alone can make a sheet claim a million rows
    for number, row in enumerate(sheet.iter_rows(), start=1):
        cells = [_shown_text(cell) for cell in row]
        if any(cell.strip() for cell in cells):
            yield f"sheet {sheet.title!r}, row {number}", cells


def _shown_text(cell: Any) -> str:
    if cell.value is None:
        return ""
    if cell.data_type == "e":
        return UnreadableCell(f"holds the error {cell.value}")
    if isinstance(cell.value, str | bool) or (
        cell.data_type == "n" and cell.number_format in _PLAIN_NUMBER_FORMATS
    ):
        return str(cell.value)
    return UnreadableCell("is a date or a formatted number; format the column as text")


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format rows so that a spreadsheet shows their text, and never runs it as a formula."""
    out = io.StringIO()
    csv.writer(out).writerows([_defused(cell) for cell in row] for row in rows)
    return out.getvalue()


def _defused(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
