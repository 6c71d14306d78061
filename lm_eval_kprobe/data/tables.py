"""Reads and writes delimited text, as people and spreadsheets save it."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.parsing import InputFile

_DELIMITERS = "\t,;|"
_HEADER_SEARCH_ROWS = 20
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

_NumberedRow = tuple[int, list[str]]


def read_table(
    file: InputFile, columns: Mapping[str, Sequence[str]]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's place and fields. `columns` lists the names that each field goes by.

    A header may stand below a title, and in any case or order. Without one, the fields are the
    first columns, in the order of `columns`.
    """
    text = file.text()
    tables = [_rows(file, text, delimiter) for delimiter in _DELIMITERS]
    rows = max(tables, key=lambda rows: sum(len(cells) >= len(columns) for _, cells in rows))
    places, width = dict(zip(columns, range(len(columns)), strict=True)), None
    for position, (line, cells) in enumerate(rows[:_HEADER_SEARCH_ROWS]):
        if header := _header(cells, columns):
            if position:
                log.info(
                    "%s: skipped %d rows above the header on line %d.", file.name, position, line
                )
            places, width, rows = header, len(cells), rows[position + 1 :]
            break
    for line, cells in rows:
        width = width or len(cells)
        if any(cells[width:]):
            raise file.error(
                f"line {line}", f"more than {width} cells. Quote a cell that holds the delimiter."
            )
        yield f"line {line}", {name: cells[i] for name, i in places.items() if i < len(cells)}


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format rows so that a spreadsheet shows their text, and never runs it as a formula."""
    out = io.StringIO()
    csv.writer(out).writerows([_defused(cell) for cell in row] for row in rows)
    return out.getvalue()


def _defused(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def _rows(file: InputFile, text: str, delimiter: str) -> list[_NumberedRow]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise file.error(f"line {reader.line_num}", f"{error}. Is a quote left open?") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _header(cells: Sequence[str], columns: Mapping[str, Sequence[str]]) -> dict[str, int] | None:
    names = [cell.casefold() for cell in cells]
    places = {
        field: names.index(found)
        for field, aliases in columns.items()
        if (found := next((alias for alias in aliases if alias in names), None))
    }
    return places if len(places) == len(columns) else None
