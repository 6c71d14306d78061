"""Bytes to text and JSON, with limits, and with errors that name the file, place and field."""

import codecs
import gzip
import hashlib
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import IO, Annotated, Any, Literal, TypeVar
from unicodedata import normalize

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    StringConstraints,
    ValidationError,
    ValidationInfo,
)

from lm_eval_kprobe.common import KprobeError

MAX_FILE_BYTES = 512 * 2**20
MAX_LINE_CHARACTERS = 2**22
_PRINTED_LIST = re.compile(r"""\[+["'].*["']\]+""")
_GZIP_MAGIC = b"\x1f\x8b"

ModelT = TypeVar("ModelT", bound=BaseModel)


def tidy(text: str) -> str:
    """Remove the differences that editors make and that people cannot see."""
    if text.isascii():
        return text
    spaced = text.replace("\N{NO-BREAK SPACE}", " ").replace("\N{ZERO WIDTH SPACE}", "")
    return normalize("NFC", spaced)


def _tidy_unless_published(text: str, info: ValidationInfo) -> str:
    if "\0" in text or "\x1b" in text:
        raise ValueError("should hold no control characters")
    if _PRINTED_LIST.fullmatch(text):
        raise ValueError("should be text; for lists, save the file as JSON or Parquet")
    return text if info.context == "published" else tidy(text)


VerbatimText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Text = Annotated[VerbatimText, AfterValidator(_tidy_unless_published)]
OptionalText = Annotated[
    str,
    StringConstraints(strip_whitespace=True),
    BeforeValidator(lambda value: value or ""),
    AfterValidator(_tidy_unless_published),
]


def stream_lines(name: str, stream: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines, ends included, of UTF-8 or UTF-16 text that may be gzipped.

    Any other encoding could only be guessed, and a wrong guess would change names silently.
    """
    with _unzipped(name, stream) as plain:
        encoding = json.detect_encoding(plain.read(4))
        plain.seek(0)
        # Bad bytes become lone surrogates, so that the error can name their line.
        errors = "surrogateescape" if codecs.lookup(encoding).name.startswith("utf-8") else "strict"
        text = io.TextIOWrapper(plain, encoding, errors)
        number = 0
        try:
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARACTERS:
                    raise KprobeError(
                        f"{name}, line {number}: longer than the limit of "
                        f"{MAX_LINE_CHARACTERS:,} characters. Put each record on its own line."
                    )
                if not line.isascii():
                    line.encode()
                yield number, line
        except UnicodeError as error:
            raise _not_utf8(name, number) from error


@contextmanager
def _unzipped(name: str, stream: IO[bytes]) -> Iterator[Any]:
    is_zipped = stream.read(2) == _GZIP_MAGIC
    stream.seek(0)
    try:
        yield gzip.GzipFile(fileobj=stream) if is_zipped else stream
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise KprobeError(f"{name} is a damaged gzip file. Copy it again.") from error


def _not_utf8(name: str, line: int) -> KprobeError:
    return KprobeError(f"{name}, line {line}: not UTF-8 text. Save the file as UTF-8.")


def too_large(name: str) -> KprobeError:
    return KprobeError(
        f"{name} holds more than the limit of {MAX_FILE_BYTES // 2**20} MB. Split it up."
    )


@dataclass(frozen=True)
class InputFile:
    name: str
    content: bytes
    origin: Literal["published", "own"] = "own"

    @property
    def suffix(self) -> str:
        return PurePath(self.name.lower().removesuffix(".gz")).suffix

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def error(self, place: str, problem: str) -> KprobeError:
        return KprobeError(f"{self.name}, {place}: {problem}")

    @cached_property
    def unzipped(self) -> bytes:
        with _unzipped(self.name, io.BytesIO(self.content)) as stream:
            content: bytes = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise too_large(self.name)
        return content

    @cached_property
    def text(self) -> str:
        try:
            return self.unzipped.decode(json.detect_encoding(self.unzipped))
        except UnicodeDecodeError as error:
            raise _not_utf8(self.name, self.unzipped.count(b"\n", 0, error.start) + 1) from error

    def all_lines(self) -> Iterator[tuple[int, str]]:
        return stream_lines(self.name, io.BytesIO(self.unzipped))

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield the lines that are not blank, without their ends."""
        return ((n, line.removesuffix("\n")) for n, line in self.all_lines() if line.strip())

    def json(self) -> Any:
        return parse_json(self.name, self.text)

    def validate(self, model: type[ModelT], fields: object, place: str) -> ModelT:
        if not isinstance(fields, dict):
            raise self.error(place, "expected an object with named fields.")
        try:
            return model.model_validate(fields, context=self.origin)
        except ValidationError as error:
            raise self.error(place, f"field {explain(error)}") from error


def parse_json(name: str, text: str, first_line: int = 1) -> Any:
    """Parse JSON, keeping each number as it was written: an answer such as 1.50 is text."""
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise KprobeError(f"{name}, line {line}: not valid JSON ({error.msg}). Fix it.") from error
    except RecursionError as error:
        raise KprobeError(f"{name}, line {first_line}: nested too deeply. Flatten it.") from error


def readable_version(newest: int) -> AfterValidator:
    """Refuse a stored file that a later release wrote."""

    def check(version: int) -> int:
        if version > newest:
            raise ValueError(f"needs a newer lm-eval-kprobe; for this one it must be {newest}")
        return version

    return AfterValidator(check)


def explain(error: ValidationError) -> str:
    """Say in one sentence which field is wrong first, and what was expected."""
    problem = error.errors()[0]
    field = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{field!r} is missing."
    if problem["type"] == "extra_forbidden":
        return f"{field!r} is not known. Correct or remove it."
    if problem["type"] == "string_too_short" or problem["input"] is None:
        return f"{field!r} is empty; expected a value."
    expected = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not field:  # a check of several fields, whose message names them
        return f"{expected}."
    return f"{field!r} {expected}, not {problem['input']!r:.80}."
