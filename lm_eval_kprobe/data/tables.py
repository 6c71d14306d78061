"""The one reader of records, from a file or a folder. It reports what it ignores or leaves out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic

from lm_eval_kprobe.common import KprobeError, digest, warn_once
from lm_eval_kprobe.data.columns import ColumnMap, Columns, SplitName, leaves, plain, split_named
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import listing
from lm_eval_kprobe.data.parsing import MAX_HELD_BYTES, MAX_RECORDS, InputFile, ModelT, too_large
from lm_eval_kprobe.data.rows import UnreadableCell, rows
from lm_eval_kprobe.data.text import as_list

_SUFFIXES = (".csv", ".json", ".jsonl", ".parquet", ".tsv", ".txt", ".xlsx")


@dataclass(frozen=True)
class Layout:
    """How a user's file is to be read, as the options of these names say."""

    columns: ColumnMap = field(default_factory=dict)
    separator: str | None = None
    max_bad_records: int | None = None
    """None where there is no such option to point to."""
    lenient: bool = False
    """Whether `columns` may name columns that this file lacks, since another file has them."""

    def for_prompts(self) -> "Layout":
        """Return the part of the layout that applies to prompts, where facts are in a file too."""
        columns = {key: to for key, to in self.columns.items() if key in ("prompt", "relation")}
        return replace(self, columns=columns, lenient=True)

    def for_facts(self) -> "Layout":
        """Return the layout of facts that come with prompts. Their own questions go unread."""
        columns = {key: to for key, to in self.columns.items() if key != "prompt"}
        return replace(self, columns={"question": None, **columns})


class RecordReader(Generic[ModelT]):
    """Yields each record with its place, as the first of `models` whose columns it has.

    `positional` names the columns of a file without a header, if such files are allowed. A record
    whose field `each` is a list stands for one record per entry.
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
        self._columns = Columns(models, self._layout.columns)
        self._rows = rows(file, self._columns, positional)
        self._found: dict[str, Any] = {}
        self._used: set[str] = set()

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
        file.log.columns.update(self._used)
        ignored = [name or "one without a name" for name in self._found if name not in self._used]
        if ignored and file.origin == "own":
            warn_once(f"{file.folder or file.name}: ignoring the columns {listing(ignored)}.")

    def count(self, records: int) -> None:
        """Count more records as read, and refuse a file that has grown too large."""
        tally, name = self._file.tally, self._file.folder or self._file.name
        tally["records"] += records
        if tally["records"] > MAX_RECORDS:
            raise too_large(name, f"{MAX_RECORDS:,} records")
        if tally["characters"] > MAX_HELD_BYTES:
            raise too_large(name, f"{MAX_HELD_BYTES >> 20} MB of text in the columns that are used")

    def reject(self, error: KprobeError) -> None:
        """Leave out a bad record if the user allows one more, and else raise its error."""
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
            advice = self._columns.advice(match, list(leaves(row)))
            if any(v and isinstance(v, list) and isinstance(v[0], dict) for v in row.values()):
                advice += " If the records are those in a list, save that list alone."
            raise file.error(place, advice)
        self._found |= cells
        fields = {}
        for key, names, takes_several in match.sources:
            self._used.update(names)
            for name in names:
                file.tally["characters"] += len(str(cells[name]))
                if isinstance(cells[name], UnreadableCell):
                    raise file.error(place, f"field {name!r} {cells[name]}.")
            if takes_several:
                fields[key] = [v for n in names for v in as_list(cells[n], self._layout.separator)]
            else:
                fields[key] = cells[names[0]] if len(names) == 1 else [cells[n] for n in names]
        spelled = {key: names[0] for key, names, _ in match.sources}
        return file.validate(match.model, fields, place, **spelled)


def read_records(file: InputFile, model: type[ModelT]) -> list[ModelT]:
    return [record for _, record in RecordReader(file, model)]


@dataclass(frozen=True)
class Member:
    """A file, and the relation and split that its path gives to records without their own."""

    file: InputFile
    relation: str = ""
    split: SplitName | None = None


def open_members(path: Path, role: str, inputs: Inputs) -> Iterator[Member]:
    """Open one file, or a folder of RELATION.*, RELATION/SPLIT.* or SPLIT/RELATION.* files."""
    if not path.is_dir():
        yield Member(inputs.open(role, path))
        return
    contents = []
    for table in filter(_is_table, sorted(path.rglob("*"))):
        file = replace(inputs.open(role, table), folder=str(path))
        relation, parent = Path(table.name.removesuffix(".gz")).stem, table.resolve().parent.name
        if split := split_named(relation):
            relation = parent
        elif table.parent != path:
            split = split_named(parent)
        contents.append((relation, split, file.sha256))
        yield Member(file, relation, split)
    if not contents:
        raise KprobeError(f"{path} holds no tables ({', '.join(_SUFFIXES)}). Name a file.")
    # Which file has which name matters too, and the files' own hashes do not cover it.
    inputs.record(role, digest(contents))


def _is_table(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    return path.is_file() and name.endswith(_SUFFIXES) and not name.startswith((".", "~"))
