"""The one reader of records: CSV, TSV, xlsx, JSON, JSON Lines and Parquet, gzipped or not.

A record type is a pydantic model. The names that its fields go by are the columns that it knows.
"""

import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain, islice
from statistics import fmean
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.grids import DELIMITERS, Grid, UnreadableCell, delimited, worksheets
from lm_eval_kprobe.data.parsing import MAX_FILE_BYTES, InputFile, ModelT, parse_json, too_large

Rows = Iterable[tuple[str, Any]]

_HEADER_SEARCH_ROWS = 20
_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\[{\]])')


def column(*names: str, default: Any = ...) -> Any:
    """Declare a field by the names that it goes by. Where several occur, the first one counts."""
    return Field(default, validation_alias=AliasChoices(*names))


def read_table(
    file: InputFile, *models: type[ModelT], positional: Sequence[str] = ()
) -> list[tuple[str, ModelT]]:
    """Return each record with its place, as the first of `models` whose columns it has.

    `positional` names the columns of a file without a header, if such files are allowed.
    """
    records = []
    for place, row in _rows(file, models, positional):
        if not isinstance(row, dict):
            raise file.error(place, "expected an object with named fields.")
        fields = {_plain(name): value for name, value in row.items()}
        model = max(models, key=lambda model: _coverage(model, fields))
        for name in chain.from_iterable(_names(model, required=False)):
            if isinstance(fields.get(name), UnreadableCell):
                raise file.error(place, f"field {name!r} {fields[name]}.")
        records.append((place, file.validate(model, fields, place)))
    if not records:
        raise KprobeError(f"{file.name} holds no records. Expected {_expected(models)}.")
    return records


def read_records(file: InputFile, model: type[ModelT]) -> list[ModelT]:
    return [record for _, record in read_table(file, model)]


def is_structured(file: InputFile) -> bool:
    """Tell JSON, xlsx and Parquet from text that is read line by line."""
    return _is_workbook(file) or _is_parquet(file) or _is_json(file)


def _is_workbook(file: InputFile) -> bool:
    return file.unzipped.startswith(b"PK\x03\x04") or file.suffix in (".xlsx", ".xls")


def _is_parquet(file: InputFile) -> bool:
    return file.unzipped.startswith(b"PAR1") or file.suffix == ".parquet"


def _is_json(file: InputFile) -> bool:
    return file.suffix in (".json", ".jsonl") or bool(_STARTS_AS_JSON.match(file.text))


def _rows(file: InputFile, models: Sequence[type[BaseModel]], positional: Sequence[str]) -> Rows:
    if _is_parquet(file):
        return _parquet_rows(file)
    if _is_workbook(file):
        found = [
            rows
            for sheet in worksheets(file)
            if (rows := _under_header(file, sheet, models, ragged=True))
        ]
        if len(found) > 1:
            raise KprobeError(f"{file.name} has several sheets of such records. Keep one.")
    elif _is_json(file):
        return _json_rows(file)
    else:
        grids = (delimited(file, delimiter) for delimiter in DELIMITERS)
        found = list(islice(filter(None, (_under_header(file, g, models) for g in grids)), 1))
        if positional and not found:
            return _named(file, delimited(file, _likeliest_delimiter(file)), positional, width=None)
    if not found:
        raise KprobeError(
            f"{file.name} has no header in its first {_HEADER_SEARCH_ROWS} rows. "
            f"Expected {_expected(models)}."
        )
    return found[0]


def _under_header(
    file: InputFile, grid: Grid, models: Sequence[type[BaseModel]], *, ragged: bool = False
) -> Rows | None:
    """Find the header, which may stand below a title, and name the cells of the rows after it."""
    for skipped, (place, cells) in enumerate(islice(grid, _HEADER_SEARCH_ROWS)):
        names = [_plain(cell) for cell in cells]
        if any(_coverage(model, names) == 1 for model in models):
            if repeated := {name for name in names if name and names.count(name) > 1}:
                raise file.error(place, f"two columns are called {min(repeated)!r}. Rename one.")
            if skipped:
                log.info("%s: the header is on %s; rows above it are ignored.", file.name, place)
            if unused := sorted(set(names) - {""} - _known_names(models)):
                log.info("%s: ignoring the columns %s.", file.name, ", ".join(unused))
            rows = ((place, cells[: len(names)]) for place, cells in grid) if ragged else grid
            return _named(file, rows, names, width=len(names))
    return None


def _named(file: InputFile, grid: Grid, names: Sequence[str], width: int | None) -> Rows:
    for place, cells in grid:
        if len(cells) == 1 and isinstance(cells[0], UnreadableCell):
            raise file.error(place, f"the row {cells[0]}.")
        width = width or min(len(cells), len(names))
        # Even blank ones, since an unquoted delimiter may have pushed them there.
        if len(cells) > width:
            raise file.error(
                place, f"more than {width} cells. Quote a cell that holds a delimiter."
            )
        if all(map(str.__eq__, map(_plain, cells), names)):
            log.info("%s: %s repeats the header, and is ignored.", file.name, place)
        else:
            yield place, dict(zip(names, cells, strict=False))


def _likeliest_delimiter(file: InputFile) -> str:
    lines = [line for _, line in islice(file.lines(), _HEADER_SEARCH_ROWS)]
    return max(DELIMITERS, key=lambda delimiter: sum(delimiter in line for line in lines))


def _json_rows(file: InputFile) -> Iterator[tuple[str, Any]]:
    if file.text.lstrip().startswith("["):
        return ((f"record {number}", row) for number, row in enumerate(file.json(), start=1))
    _, first = next(file.lines(), (0, "}"))
    if not first.rstrip().endswith("}"):  # one object over several lines
        return iter([("its only record", file.json())])
    return (
        (f"line {number}", parse_json(file.name, line, number)) for number, line in file.lines()
    )


def _parquet_rows(file: InputFile) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        parquet = pyarrow.parquet.ParquetFile(io.BytesIO(file.unzipped))
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        if sum(group.total_byte_size for group in groups) > MAX_FILE_BYTES:
            raise too_large(file.name)
        rows = parquet.read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise KprobeError(f"{file.name} is no readable Parquet file. Write it again.") from error
    for number, row in enumerate(rows, start=1):
        yield f"row {number}", {k: str(v) if type(v) is int else v for k, v in row.items()}


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s-]+|(?<=[a-z]{2})(?=[A-Z])", "_", name.strip()).casefold()


@cache
def _names(model: type[BaseModel], *, required: bool) -> list[list[str]]:
    """List, for each field or each required one, the column names that it goes by."""

    def aliases(name: str, alias: object) -> list[str]:
        choices = alias.choices if isinstance(alias, AliasChoices) else [alias or name]
        return [str(c.path[0] if isinstance(c, AliasPath) else c) for c in choices]

    return [
        aliases(name, field.validation_alias)
        for name, field in model.model_fields.items()
        if field.is_required() or not required
    ]


def _known_names(models: Sequence[type[BaseModel]]) -> set[str]:
    return {name for model in models for names in _names(model, required=False) for name in names}


def _coverage(model: type[BaseModel], columns: Collection[str]) -> float:
    """Return the share of the model's required fields that the columns supply."""
    return fmean(any(name in columns for name in names) for names in _names(model, required=True))


def _expected(models: Sequence[type[BaseModel]]) -> str:
    lists = (", ".join(names[0] for names in _names(model, required=True)) for model in models)
    return "the columns " + "; or ".join(lists)
