"""The one reader of records, from a file or a folder. It reports what it ignores or leaves out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic

from more_itertools import peekable

from lm_eval_kprobe.common import KprobeError, digest, log, warn_once
from lm_eval_kprobe.data.columns import ColumnMap, Columns, SplitName, leaves, plain, split_named
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import listing
from lm_eval_kprobe.data.parsing import MAX_HELD_BYTES, MAX_RECORDS, InputFile, ModelT, too_large
from lm_eval_kprobe.data.rows import UnreadableCell, format_of, rows
from lm_eval_kprobe.data.text import as_list

_SUFFIXES = (".csv", ".json", ".jsonl", ".parquet", ".tsv", ".txt", ".xlsx")
_LOOK_AHEAD = 100


@dataclass(frozen=True)
class Layout:
    """The options that say how to read a user's table: its columns, separator and bad records."""

    columns: ColumnMap = field(default_factory=dict)
    separator: str | None = None
    max_bad_records: int | None = None
    """None where there is no such option to point to."""
    lenient: bool = False
    """Whether `columns` may name columns that this file lacks, since another file has them."""

    def for_prompts(self) -> "Layout":
        """Return a copy for reading a prompts file: only `prompt` and `relation` stay mapped."""
        columns = {key: to for key, to in self.columns.items() if key in ("prompt", "relation")}
        return replace(self, columns=columns, lenient=True)

    def for_facts(self) -> "Layout":
        """Return a copy for a facts file, which ignores its prompt and question columns."""
        columns = {key: to for key, to in self.columns.items() if key != "prompt"}
        return replace(self, columns={"question": None, **columns})


class RecordReader(Generic[ModelT]):
    """Reads a file's rows as records of whichever of `models` fits their columns best.

    Iterating yields each record with its place, such as "line 3". `positional` names the columns of
    a file without a header, if such files are allowed. A record whose field `each` is a list stands
    for one record per entry.
    """

    def __init__(
        self,
        file: InputFile,
        *models: type[ModelT],
        layout: Layout | None = None,
        positional: Sequence[str] = (),
        each: str = "",
    ) -> None:
        self._file, self._layout, self._each = file, layout or Layout(), each
        self._columns = Columns(models, layout.columns if layout else None)
        self._rows = peekable(rows(file, self._columns, positional))
        if format_of(file) == "json" and len(top := self._rows[:2]) == 1:
            self._unwrap(top[0][1])
        self._found: dict[str, Any] = {}
        self._filled: dict[tuple[str, str], None] = {}
        """Each (field, column) that was read, in order."""

    def __iter__(self) -> Iterator[tuple[str, ModelT]]:
        file, tally, before = self._file, self._file.tally, self._file.tally["records"]
        for place, row in self._rows:
            entries = row.get(self._each) if isinstance(row, dict) else None
            entries = entries if isinstance(entries, list) else []
            for part in [row | {self._each: entry} for entry in entries] or [row]:
                try:
                    record = self._record(place, part)
                except KprobeError as error:
                    self.reject(error)
                else:
                    self.count(1)
                    yield place, record
        if tally["records"] == before:
            raise KprobeError(f"{file.name} holds no records. Add some, under a header.")
        absent = self._columns.mapped - set(map(plain, self._found))
        if absent and not self._layout.lenient:
            raise KprobeError(
                f"{file.name} has no column {min(absent)!r}, which the option `columns` names. "
                f"It has {listing(self._found)}."
            )
        used = {column for _, column in self._filled}
        if file.origin == "own":
            self._report_columns(used)
        file.log.columns.update(used)

    def _report_columns(self, used: set[str]) -> None:
        """Log which column filled each field, and which ones were ignored: once for a folder."""
        name = self._file.folder or self._file.name
        if used - self._file.log.columns:
            filled = listing(f"{field} from {column!r}" for field, column in self._filled)
            log.info("%s: reading %s.", name, filled)
        if ignored := [c or "one without a name" for c in self._found if c not in used]:
            warn_once(f"{name}: ignoring the columns {listing(ignored)}.")

    def _unwrap(self, whole: object) -> None:
        """If a JSON file is one object with the records in a list inside it, read that list."""
        if not isinstance(whole, dict):
            return
        lists = [
            k for k, v in whole.items() if isinstance(v, list) and v and isinstance(v[0], dict)
        ]
        starts = {name.partition(".")[0] for name in self._columns.mapped}
        named = [key for key in lists if starts == {plain(key)}]
        outer = self._columns.match_record(whole)
        if not named and len(outer.missing) < outer.required:  # it is a record itself
            return
        inner = {key: self._columns.under(key) for key in named or lists}
        keys = [key for key in inner if inner[key].fits_any(whole[key][:_LOOK_AHEAD])]
        if len(keys) > 1:
            raise KprobeError(
                f"{self._file.name} has several lists of records, under {listing(keys)}. Keep one "
                "list, or choose it in the option `columns`, by paths that begin with "
                f"{keys[0] + '.'!r}."
            )
        for key in keys:
            if others := [other for other in whole if other != key]:
                warn_once(f"{self._file.name}: ignoring {listing(others)} beside the list {key!r}.")
            self._columns = inner[key]
            self._rows = peekable((f"record {n}", r) for n, r in enumerate(whole[key], start=1))

    @cached_property
    def _others_fit(self) -> bool:
        """Whether any earlier record, or one of the next hundred, has all required fields."""
        ahead = (row for _, row in self._rows[:_LOOK_AHEAD])
        return bool(self._filled) or self._columns.fits_any(ahead)

    def count(self, records: int) -> None:
        """Add `records` to the tally, and raise if the record or text limit is exceeded."""
        tally, name = self._file.tally, self._file.folder or self._file.name
        tally["records"] += records
        if tally["records"] > MAX_RECORDS:
            raise too_large(name, f"{MAX_RECORDS:,} records")
        if tally["characters"] > MAX_HELD_BYTES:
            raise too_large(name, f"{MAX_HELD_BYTES >> 20} MB of text in the columns that are used")

    def reject(self, error: KprobeError) -> None:
        """Count a bad record and warn, or raise its error if `max_bad_records` is exceeded."""
        self._file.tally["bad_records"] += 1
        allowed, bad = self._layout.max_bad_records, self._file.tally["bad_records"]
        if allowed is None:
            raise error
        if bad > allowed:
            advice = f"To leave out bad records, set the option `max_bad_records` to {bad} or more."
            raise KprobeError(f"{error} {advice}") from error
        warn_once(f"Left out: {error}")

    def _record(self, place: str, row: object) -> ModelT:
        """Fill the fields of a record type from a row's columns, and validate them."""
        file = self._file
        if isinstance(row, KprobeError):
            raise row
        if not isinstance(row, dict):
            raise file.error(place, "expected an object with named fields.")
        cells = dict(self._columns.flat(row))
        if (match := self._columns.match(tuple(cells))).missing:
            if self._others_fit:
                problem = f"field {match.missing[0]!r} is missing or empty. Other records have it."
                raise file.error(place, f"{problem} Fill it in.")
            raise file.error(place, self._columns.advice(match, list(leaves(row))))
        self._found |= cells
        fields = {}
        for filled, key, names, takes_several in match.sources:
            for name in names:
                self._filled[filled, name] = None
                file.tally["characters"] += len(str(cells[name]))
                if isinstance(cells[name], UnreadableCell):
                    raise file.error(place, f"field {name!r} {cells[name]}.")
            if takes_several:
                fields[key] = [v for n in names for v in as_list(cells[n], self._layout.separator)]
            else:
                fields[key] = cells[names[0]] if len(names) == 1 else [cells[n] for n in names]
        spelled = {source.key: source.columns[0] for source in match.sources}
        return file.validate(match.model, fields, place, **spelled)


def open_tables(
    path: Path, role: str, inputs: Inputs
) -> Iterator[tuple[InputFile, str, SplitName | None]]:
    """Open one file, or a folder of RELATION.*, RELATION/SPLIT.* or SPLIT/RELATION.* files.

    Yield each file with the relation and the split that its path names, if any.
    """
    if not path.is_dir():
        yield inputs.open(role, path), "", None
        return
    contents = []
    for table in files_under(path, _SUFFIXES):
        if table.name.startswith((".", "~")):  # hidden, or a spreadsheet's lock file
            continue
        file = replace(inputs.open(role, table), folder=str(path))
        relation, parent = Path(table.name.removesuffix(".gz")).stem, table.resolve().parent.name
        if split := split_named(relation):
            relation = parent
        elif table.parent != path:
            split = split_named(parent)
        contents.append((relation, split, file.sha256))
        yield file, relation, split
    if not contents:
        raise KprobeError(f"{path} holds no tables ({', '.join(_SUFFIXES)}). Name a file.")
    # Which file has which name matters too, and the files' own hashes do not cover it.
    inputs.record(role, digest(contents))


def files_under(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """List the files at any depth of a folder that have one of the suffixes, gzipped or not."""
    files = filter(Path.is_file, sorted(folder.rglob("*")))
    return [file for file in files if file.name.lower().removesuffix(".gz").endswith(suffixes)]
