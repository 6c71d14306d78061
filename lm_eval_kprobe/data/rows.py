"""A file's rows as dicts: CSV, TSV, xlsx, JSON, JSON Lines and Parquet, gzipped or not."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from statistics import median_high
from typing import Any, Literal

from lm_eval_kprobe.common import KprobeError, warn_once
from lm_eval_kprobe.data.columns import Columns, plain
from lm_eval_kprobe.data.parsing import (
    MAX_FILE_BYTES,
    MAX_LINE_CHARACTERS,
    MAX_RECORDS,
    InputFile,
    parse_json,
    too_large,
)

CellRows = Iterator[tuple[str, list[str]]]
"""The rows that are not blank, each with its place in the file."""
Rows = Iterator[tuple[str, Any]]
"""Each row with its place. A row that cannot be read is the error that says why."""

# A cell such as `"Weird Al" Yankovic`. No spreadsheet writes one, so its quotes are text.
_QUOTATION_FIRST = re.compile(r'(?<![^\t]) *"[^"\t\n]+"([^"\t\n][^\t\n]*)')
_HEADER_SEARCH_ROWS = 20


class UnreadableCell(str):
    """Takes the place of a cell that cannot be read. Its text is the reason, for a message."""


def delimited(file: InputFile, delimiter: str) -> CellRows:
    """Split a text file into rows of cells at a delimiter, by the rules of CSV."""
    lines = (line for _, line in file.all_lines())
    if delimiter == "\t":
        lines = (_QUOTATION_FIRST.sub(_csv_quoted, text) if '"' in text else text for text in lines)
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


def _csv_quoted(cell: re.Match[str]) -> str:
    """Escape a TSV cell like `"Weird Al" Yankovic`, so that the CSV reader keeps its quotes."""
    return cell[0].rstrip() if cell[1].isspace() else '"{}"'.format(cell[0].replace('"', '""'))


def _worksheets(file: InputFile) -> Iterator[CellRows]:
    """Open an xlsx workbook, and return the rows of each sheet."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(io.BytesIO(file.unzipped)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                raise too_large(file.name)
        book = load_workbook(io.BytesIO(file.unzipped), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, ValueError) as error:
        raise KprobeError(
            f"{file.name} cannot be read as a workbook. Save it again as xlsx."
        ) from error
    return map(_sheet_rows, book.worksheets)


def _sheet_rows(sheet: Any) -> CellRows:
    sheet.reset_dimensions()  # formatting alone can make a sheet claim a million rows
    for number, row in enumerate(sheet.iter_rows(), start=1):
        if any(map(str.strip, cells := [_shown_text(cell) for cell in row])):
            yield f"sheet {sheet.title!r}, row {number}", cells


def _shown_text(cell: Any) -> str:
    """Return a cell's text, or an `UnreadableCell` for an error, date or formatted number."""
    if cell.data_type == "e":
        return UnreadableCell(f"holds the error {cell.value}")
    is_plain = cell.data_type == "n" and cell.number_format in ("General", "0", "@")
    if is_plain or isinstance(cell.value, str | bool | None):
        return "" if cell.value is None else str(cell.value)
    return UnreadableCell("is a date or a formatted number; format the column as text")


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format rows so that a spreadsheet shows their text, and never runs it as a formula."""
    out = io.StringIO()
    csv.writer(out).writerows(map(_escaped_formula, row) for row in rows)
    return out.getvalue()


def _escaped_formula(cell: object) -> object:
    """Prefix "'" to a text cell that a spreadsheet would run as a formula. Keep other cells."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def format_of(file: InputFile) -> Literal["xlsx", "parquet", "json", "text"]:
    """Tell a file's format from its first bytes or its suffix."""
    if file.unzipped.startswith(b"PAR1") or file.suffix == ".parquet":
        return "parquet"
    if file.unzipped.startswith(b"PK\x03\x04") or file.suffix in (".xlsx", ".xls"):
        return "xlsx"
    is_json = file.suffix in (".json", ".jsonl") or re.match(r'\{\s*"|\[\s*[\[{\]]', file.opening)
    return "json" if is_json else "text"


def rows(file: InputFile, columns: Columns[Any], positional: Sequence[str]) -> Rows:
    """Read a file of any format as dicts. A table's header is the first row that fits `columns`.

    `positional` names the columns of a table that has no header, if such tables are allowed.
    """
    if (kind := format_of(file)) in ("json", "parquet"):
        return _json_rows(file) if kind == "json" else _parquet_rows(file)
    grids = _worksheets(file) if kind == "xlsx" else [delimited(file, mark) for mark in "\t,;|"]
    tops = [(list(islice(grid, _HEADER_SEARCH_ROWS)), grid) for grid in grids]
    # The header may stand below a title.
    headed = [
        (row, top, rest)
        for top, rest in tops
        if (row := next((r for r in top if not columns.match(tuple(r[1])).missing), None))
    ]
    if not headed:
        top, rest = max(tops, key=lambda found: sum(_split_score(cells) for _, cells in found[0]))
        if not top:
            return iter(())
        corner = top[0][1][0].strip()  # pandas leaves it blank above its index
        opens_as_header = not corner or columns.match((corner,)).sources
        if positional and kind == "text" and not columns.mapped and not opens_as_header:
            return _rows_by_column(file, columns, chain(top, rest), positional[: len(top[0][1])])
        place, names = _likely_header(top)
        raise file.error(place, columns.advice(columns.match(tuple(names)), names))

    (place, names), top, rest = headed[0]
    if kind == "xlsx" and len(headed) > 1:
        raise KprobeError(f"{file.name} has several sheets with the needed columns. Keep only one.")
    if kind == "xlsx" and sum(bool(other) for other, _ in tops) > 1:
        warn_once(f"{file.name}: ignoring every sheet but the one with the header ({place}).")
    if above := top.index((place, names)):
        warn_once(f"{file.name}: ignoring the rows above the header, which is on {place}.")
    if len(set(spelled := sorted(filter(None, map(plain, names))))) < len(spelled):
        twice = max(spelled, key=spelled.count)
        raise file.error(place, f"two columns are called {twice!r}. Rename one.")
    return _rows_by_column(file, columns, chain(top[above + 1 :], rest), names)


def _likely_header(top: Sequence[tuple[str, list[str]]]) -> tuple[str, list[str]]:
    """Guess the header for an error message: the first row of at least the median width."""
    widths = [max(n for n, cell in enumerate(cells, start=1) if cell.strip()) for _, cells in top]
    usual = median_high([width for width in widths if width > 1] or widths)
    return next(row for row, width in zip(top, widths, strict=True) if width >= usual)


def _split_score(cells: list[str]) -> float:
    """Score how well a delimiter split a row: 1 into several cells, 0.5 if quotes broke, else 0."""
    return 0.5 if isinstance(cells[0], UnreadableCell) else len(cells) > 1


def _rows_by_column(
    file: InputFile, columns: Columns[Any], grid: CellRows, names: Sequence[str]
) -> Rows:
    """Yield each row's place and its dict keyed by `names`, or an error if its length is wrong."""
    is_text, header = format_of(file) == "text", [plain(name) for name in names]
    width = max(place for place, name in enumerate(header, start=1) if name)
    # A row may end early only if the required columns come first: else they may have shifted.
    required = columns.match(tuple(names)).required
    least = width if columns.match(tuple(names[:required])).missing else required
    for place, cells in grid:
        if is_text and isinstance(cells[0], UnreadableCell):  # it may have swallowed other rows
            raise file.error(place, f"the row {cells[0]}.")
        # Even blank cells count, since an unquoted delimiter may have pushed them there.
        if is_text and not least <= len(cells) <= len(names):
            problem = f"{len(cells)} cells for {len(names)} columns. Leave no cell out"
            yield place, file.error(place, f"{problem}, and quote one that holds a delimiter.")
        elif all(map(str.__eq__, map(plain, cells), header)):
            warn_once(f"{file.name}: ignoring {place}, which repeats the header.")
        else:
            if is_text and len(cells) < width:
                warn_once(f"{file.name}: where a row ends early, its last columns count as empty.")
            if is_text and "\n" in "".join(cells):
                file.log.features.add("multiline_cells")
            named = [*names, ""] if any(cells[len(names) :]) else names  # a sheet's may be longer
            yield place, dict(zip(named, chain(cells, [""] * len(names)), strict=False))


def _json_rows(file: InputFile) -> Rows:
    """Yield (place, record) from a JSON list, one object or JSON Lines. A bad line is an error."""
    if file.opening.startswith("["):
        if len(records := file.json()) > MAX_RECORDS:
            raise too_large(file.name, f"{MAX_RECORDS:,} records")
        yield from ((f"record {number}", row) for number, row in enumerate(records, start=1))
    elif _is_one_object(file):
        yield "its only record", file.json()
    else:
        for number, line in file.lines():
            try:
                yield f"line {number}", parse_json(file.name, line, number)
            except KprobeError as error:
                yield f"line {number}", error


def _is_one_object(file: InputFile) -> bool:
    """Tell whether a file is one JSON object, and not JSON Lines."""
    is_long_line = len(file.unzipped) > MAX_LINE_CHARACTERS and file.unzipped.count(b"\n") <= 1
    if is_long_line and file.suffix != ".jsonl":
        return True
    return not next(file.lines(), (0, "}"))[1].rstrip().endswith("}")


def _parquet_rows(file: InputFile) -> Rows:
    import pyarrow.parquet

    try:
        parquet = pyarrow.parquet.ParquetFile(io.BytesIO(file.unzipped))
        if parquet.metadata.num_rows > MAX_RECORDS:
            raise too_large(file.name, f"{MAX_RECORDS:,} records")
        records = chain.from_iterable(batch.to_pylist() for batch in parquet.iter_batches(256))
        for number, row in enumerate(records, start=1):
            yield f"row {number}", {k: str(v) if type(v) is int else v for k, v in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise KprobeError(f"{file.name} cannot be read as Parquet. Write it again.") from error
