"""Bytes to text and JSON, with limits, and with errors that name the file, place and field."""

import gzip
import hashlib
import io
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import IO, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ValidationError

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.ordering import listing

# Together these keep a reader within 4 GB. Text takes up to four bytes a character.
MAX_FILE_BYTES = 512 * 2**20
MAX_HELD_BYTES = 128 * 2**20
MAX_LINE_CHARACTERS = 2**22
MAX_RECORDS = 1_000_000
MAX_LINES = 2**20  # a spreadsheet may save all its empty rows

PYTHON_OBJECT = "python object"
"""The one key of what stands for a value of records in memory that JSON cannot hold."""

ModelT = TypeVar("ModelT", bound=BaseModel)
# Numbers stay as they were written: an answer such as 1.50 is text. NaN is pandas' empty cell.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def stream_lines(name: str, stream: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines, ends included, of UTF-8 or UTF-16 text that may be gzipped."""
    with _decompressing(name, stream) as plain:
        encoding = json.detect_encoding(plain.read(4))
        plain.seek(0)
        # Bad bytes become lone surrogates, so that the error can name their line.
        text, number = io.TextIOWrapper(plain, encoding, "surrogateescape"), 0
        try:
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARACTERS:
                    raise too_large(f"{name}, line {number}", f"{MAX_LINE_CHARACTERS:,} characters")
                line.encode()
                yield number, line
        except UnicodeError as error:
            raise _not_utf8(name, number) from error


@contextmanager
def _decompressing(name: str, stream: IO[bytes]) -> Iterator[Any]:
    """Yield the stream, unzipped if it is gzipped, and explain a damaged archive."""
    is_zipped = stream.read(2) == b"\x1f\x8b"
    stream.seek(0)
    try:
        yield gzip.GzipFile(fileobj=stream) if is_zipped else stream
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise KprobeError(f"{name} is a damaged gzip file. Copy it again.") from error


@contextmanager
def reading(what: object, advice: str = "Check the path.") -> Iterator[None]:
    """Turn an OSError in the `with` block into the message "Cannot read `what`", with `advice`."""
    try:
        yield
    except OSError as error:
        raise KprobeError(f"Cannot read {what}: {error.strerror}. {advice}") from error


def _not_utf8(name: str, line: int) -> KprobeError:
    """Return the error for a line that cannot be decoded."""
    return KprobeError(f"{name}, line {line}: not UTF-8 text. Save the file as UTF-8.")


def too_large(name: str, limit: str = f"{MAX_FILE_BYTES >> 20} MB") -> KprobeError:
    """Return the error for a file that exceeds a limit."""
    return KprobeError(f"{name} holds more than the limit of {limit}. Split it up.")


@dataclass(frozen=True)
class ReadLog:
    """The features, such as "multiline_cells", and the columns that readers used in one input."""

    features: set[str] = field(default_factory=set)
    columns: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class InputFile:
    """A file's name and bytes, which can be read as text, lines or JSON."""

    name: str
    content: bytes
    origin: Literal["published", "mini", "own"] = "own"
    folder: str = ""
    """The folder that the user named, if the file is one of several."""
    tally: Counter[str] = field(default_factory=Counter)
    """What reading has counted. The files of one folder share it, and `log` too."""
    log: ReadLog = field(default_factory=ReadLog)

    @property
    def suffix(self) -> str:
        return PurePath(self.name.lower().removesuffix(".gz")).suffix

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def error(self, place: str, problem: str) -> KprobeError:
        """Return an error that names this file and a place in it, such as "line 3"."""
        return KprobeError(f"{self.name}, {place}: {problem}")

    def sign_as_reread(self) -> None:
        """Change the file's recorded hash after a parser change, so old runs don't compare."""
        self.log.features.add("reread")

    @cached_property
    def unzipped(self) -> bytes:
        with _decompressing(self.name, io.BytesIO(self.content)) as stream:
            content: bytes = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise too_large(self.name)
        return content

    @cached_property
    def opening(self) -> str:
        """The text of the first 8 KB, without leading whitespace, for detecting the format."""
        return self.unzipped[:8192].decode(json.detect_encoding(self.unzipped), "ignore").lstrip()

    @property
    def text(self) -> str:
        try:
            return self.unzipped.decode(json.detect_encoding(self.unzipped))
        except UnicodeDecodeError as error:
            raise _not_utf8(self.name, self.unzipped.count(b"\n", 0, error.start) + 1) from error

    def all_lines(self) -> Iterator[tuple[int, str]]:
        """Yield every line with its number, including blank lines and line ends."""
        if self.unzipped.count(b"\n") > MAX_LINES:
            raise too_large(self.name, f"{MAX_LINES:,} lines")
        return stream_lines(self.name, io.BytesIO(self.unzipped))

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line that is not blank with its number, and without its line end."""
        return ((n, line.removesuffix("\n")) for n, line in self.all_lines() if line.strip())

    def json(self) -> Any:
        if len(self.unzipped) > MAX_HELD_BYTES:
            raise too_large(self.name, f"{MAX_HELD_BYTES >> 20} MB for JSON that is not JSON Lines")
        return parse_json(self.name, self.text)

    def validate(self, model: type[ModelT], fields: object, place: str, /, **names: str) -> ModelT:
        """Build `model` from a record, or raise. `names` maps fields to columns for errors."""
        if not isinstance(fields, dict):
            raise self.error(place, "expected an object with named fields.")
        try:
            return model.model_validate(fields, context=self.origin)
        except ValidationError as error:
            raise self.error(place, f"field {explain(error, names)}") from error


def parse_json(name: str, text: str, first_line: int = 1) -> Any:
    """Parse JSON, keeping numbers as text. Errors name the file `name` and the line."""
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise KprobeError(f"{name}, line {line}: not valid JSON ({error.msg}). Fix it.") from error
    except RecursionError as error:
        raise KprobeError(f"{name}, line {first_line}: nested too deeply. Flatten it.") from error


def readable_version(newest: int) -> AfterValidator:
    """Return a validator that refuses a format version above `newest`."""

    def refuse_if_newer(version: int) -> int:
        if version > newest:
            raise ValueError(
                f"needs a newer lm-eval-kprobe, so upgrade. This one reads version {newest}"
            )
        return version

    return AfterValidator(refuse_if_newer)


def validated(model: type[ModelT], fields: object, place: str, advice: str = "") -> ModelT:
    """Build a pydantic model, or raise an error that gives `place`, the bad field and `advice`."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise KprobeError(f"{place} {explain(error)} {advice}".rstrip()) from error


def explain(error: ValidationError, columns: Mapping[str, str] | None = None) -> str:
    """Describe a validation's first error in a sentence, with the file's names from `columns`."""
    problem = error.errors()[0]
    path = list(map(str, problem["loc"]))
    if columns and path:
        path = [columns.get(path[0], path[0]), *filter(str.isidentifier, path[1:])]
    name = ".".join(path)
    if problem["type"] == "missing":
        return f"{name!r} is missing."
    if problem["type"] == "extra_forbidden":
        return f"{name!r} is not known. Correct or remove it."
    if problem["input"] is None or problem.get("ctx", {}).get("min_length") == 1:
        return f"{name!r} is empty; expected a value."
    if columns and isinstance(given := problem["input"], dict) and name and given:
        if PYTHON_OBJECT in given:
            return f"{name!r} holds {given[PYTHON_OBJECT]}. Turn it into text."
        if problem["type"] == "string_type":
            return (
                f"{name!r} holds the fields {listing(given)}, and not text. Name one of them in "
                f"the option `columns` by its path, such as {f'{name}.{next(iter(given))}'!r:.80}."
            )
    expected = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not name:  # a check of several fields, whose message names them
        return f"{expected}."
    return f"{name!r} {expected}, not {problem['input']!r:.80}."
