"""Files of rows and cells, as people and spreadsheets save them: delimited text and xlsx."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lm_eval_kprobe.common import KprobeError, warn_once
from lm_eval_kprobe.data.parsing import MAX_FILE_BYTES, InputFile, too_large

Grid = Iterator[tuple[str, list[str]]]
"""The rows that are not blank, each with its place in the file."""

# A cell such as `"Weird Al" Yankovic`. No spreadsheet writes one, so its quotes are text.
_QUOTATION_FIRST = re.compile(r'(?<![^\t]) *"[^"\t\n]+"([^"\t\n][^\t\n]*)')


class UnreadableCell(str):
    """Stands for a cell whose text is not known. It is the reason, for the error message."""


def delimited(file: InputFile, delimiter: str) -> Grid:
    lines = (line for _, line in file.all_lines())
    if delimiter == "\t":
        lines = (_QUOTATION_FIRST.sub(_quoted, text) if '"' in text else text for text in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:  # not raised here, since the delimiter may be the wrong one
            cells = [UnreadableCell(f"has broken quotes or too long a cell ({error})")]
        if reader.line_num > line and any(c.count(delimiter) >= len(cells) - 1 > 0 for c in cells):
            warn_once(f"{file.name}: a quote joins lines {line} to {reader.line_num} into one row.")
        if any(map(str.strip, cells)):
            yield f"line {line}", cells


def _quoted(cell: re.Match[str]) -> str:
    return cell[0].rstrip() if cell[1].isspace() else '"{}"'.format(cell[0].replace('"', '""'))


def worksheets(file: InputFile) -> Iterator[Grid]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(io.BytesIO(file.unzipped)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                raise too_large(file.name)
        book = load_workbook(io.BytesIO(file.unzipped), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, ValueError) as error:
        raise KprobeError(f"{file.name} is no readable workbook. Save it as xlsx.") from error
    return map(_sheet_rows, book.worksheets)


def _sheet_rows(sheet: Any) -> Grid:
    sheet.reset_dimensions()  # formatting alone can make a sheet claim a million rows
    for number, row in enumerate(sheet.iter_rows(), start=1):
        if any(map(str.strip, cells := [_shown_text(cell) for cell in row])):
            yield f"sheet {sheet.title!r}, row {number}", cells


def _shown_text(cell: Any) -> str:
    if cell.data_type == "e":
        return UnreadableCell(f"holds the error {cell.value}")
    is_plain = cell.data_type == "n" and cell.number_format in ("General", "0", "@")
    if is_plain or isinstance(cell.value, str | bool | None):
        return "" if cell.value is None else str(cell.value)
    return UnreadableCell("is a date or a formatted number; format the column as text")


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format rows so that a spreadsheet shows their text, and never runs it as a formula."""
    csv.writer(out := io.StringIO()).writerows([_defused(cell) for cell in row] for row in rows)
    return out.getvalue()


def _defused(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
