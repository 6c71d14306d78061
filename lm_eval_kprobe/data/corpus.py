"""Streams a corpus of any size: text or JSON Lines, gzipped or not, in a file or a folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.columns import column
from lm_eval_kprobe.data.parsing import InputFile, parse_json, reading, stream_lines
from lm_eval_kprobe.data.tables import files_under
from lm_eval_kprobe.data.text import tidy

_SUFFIXES = (".txt", ".md", ".json", ".jsonl", ".ndjson")


class _Document(BaseModel):
    text: Annotated[str, AfterValidator(tidy)] = column("text", "content", "sentence")


def corpus_files(path: Path) -> list[Path]:
    """List the files of a corpus, which is one file or a folder."""
    files = [path] if path.is_file() else files_under(path, _SUFFIXES)
    if not files:
        raise KprobeError(
            f"{path} is neither a file nor a folder of {', '.join(_SUFFIXES)} files. Check the "
            "path."
        )
    return files


def opening_passages(path: Path, characters: int) -> list[str]:
    """Return a corpus's first passages, until they hold that many characters."""
    taken, length = [], 0
    for passage in (text for file in corpus_files(path) for text in passages(file)):
        if length >= characters:
            break
        if passage.strip():
            taken.append(f"{passage.strip()}\n")
            length += len(passage)
    return taken


def passages(path: Path) -> Iterator[str]:
    """Yield the lines of one corpus file: plain text, or the text field of JSON Lines."""
    label = InputFile(str(path), b"")
    with reading(path), path.open("rb") as stream:
        is_json = "json" in label.suffix
        for number, line in stream_lines(label.name, stream):
            is_json |= number == 1 and line.startswith('{"')
            if not is_json:
                yield tidy(line)
            elif line.strip():
                fields = parse_json(label.name, line, number)
                yield from label.validate(_Document, fields, f"line {number}").text.split("\n")
