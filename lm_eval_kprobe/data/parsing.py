"""Bytes to validated records, with errors that name the file, the place and the field."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, StringConstraints, ValidationError

from lm_eval_kprobe.common import KprobeError

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
ModelT = TypeVar("ModelT", bound=BaseModel)

_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class InputFile:
    name: str
    content: bytes

    def error(self, place: str, problem: str) -> KprobeError:
        return KprobeError(f"{self.name}, {place}: {problem}")

    def text(self) -> str:
        """Decode UTF-8 or UTF-16, gzipped or not. Any other encoding could only be guessed."""
        content = self.content
        try:
            if content.startswith(_GZIP_MAGIC):
                content = gzip.decompress(content)
            return content.decode(json.detect_encoding(content))
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise KprobeError(f"{self.name} is a damaged gzip file. Copy it again.") from error
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise self.error(f"line {line}", "not UTF-8 text. Save the file as UTF-8.") from error

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield the lines that are not blank, with their numbers."""
        # Not str.splitlines, which also splits at characters that may be part of a name.
        for number, line in enumerate(re.split(r"\r\n?|\n", self.text()), start=1):
            if line.strip():
                yield number, line

    def json(self) -> Any:
        return self._parse(self.text(), first_line=1)

    def records(self, model: type[ModelT]) -> list[ModelT]:
        """Validate each record of a JSON array, or of JSON Lines."""
        if self.text().lstrip().startswith("["):
            return [
                self.validate(model, fields, f"record {number}")
                for number, fields in enumerate(self.json(), start=1)
            ]
        return [
            self.validate(model, self._parse(line, number), f"line {number}")
            for number, line in self.lines()
        ]

    def validate(self, model: type[ModelT], fields: object, place: str) -> ModelT:
        if not isinstance(fields, dict):
            raise self.error(place, "expected an object with named fields.")
        try:
            return model.model_validate(fields)
        except ValidationError as error:
            raise self.error(place, f"field {explain(error)}") from error

    def _parse(self, text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise self.error(
                f"line {first_line + error.lineno - 1}",
                f"not valid JSON ({error.msg}). Expected an array of records, or one per line.",
            ) from error


def explain(error: ValidationError) -> str:
    """Say in one sentence which field is wrong first, and what was expected."""
    problem = error.errors()[0]
    field = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{field!r} is missing."
    if problem["type"] == "extra_forbidden":
        return f"{field!r} is not known. Correct or remove it."
    if problem["type"] == "string_too_short":
        return f"{field!r} is empty; expected text."
    expected = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{field!r} {expected}, not {problem['input']!r:.80}."
