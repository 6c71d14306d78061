"""Reads and writes sets of prompts. The empty relation stands for all relations."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.data.cache import write_atomically
from lm_eval_kprobe.data.facts import Prompt, with_both_slots
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.own_facts import RELATION_COLUMNS, files_by_relation
from lm_eval_kprobe.data.parsing import InputFile, OptionalText, Text, readable_version
from lm_eval_kprobe.data.tables import column, is_structured, read_table

_FORMAT_VERSION = 1
PromptText = Annotated[Text, AfterValidator(with_both_slots)]


class PromptRow(BaseModel):
    format_version: Annotated[int, readable_version(_FORMAT_VERSION)] = _FORMAT_VERSION
    prompt: PromptText = column("prompt", "template", "pattern")
    relation: OptionalText = column(*RELATION_COLUMNS, default="")


@dataclass(frozen=True)
class PromptSet:
    entries: tuple[tuple[str, Prompt], ...] = ()
    """(relation, prompt) pairs in the file's order."""

    def relations(self) -> list[str]:
        return list(dict.fromkeys(relation for relation, _ in self.entries))

    def of(self, relation: str) -> tuple[Prompt, ...]:
        """Return the prompts that apply to a relation. The first is its manual prompt."""
        return tuple(prompt for name, prompt in self.entries if name in (relation, ""))


def read_prompts(path: Path, inputs: Inputs) -> PromptSet:
    """Read a table, a text file with one prompt to a line, or a folder of RELATION.* files."""
    files = files_by_relation(path) if path.is_dir() else [("", None, path)]
    entries = tuple(
        (row.relation or relation, Prompt(row.prompt))
        for relation, _, file_path in files
        for row in prompt_rows(inputs.open("prompts", file_path))
    )
    if path.is_dir():
        inputs.record("prompts", digest([relation for relation, _ in entries]))
    return PromptSet(entries)


def prompt_rows(file: InputFile) -> list[PromptRow]:
    if is_structured(file) or file.suffix in (".csv", ".tsv") or not _starts_with_a_prompt(file):
        return [row for _, row in read_table(file, PromptRow)]
    return [file.validate(PromptRow, {"prompt": line}, f"line {n}") for n, line in file.lines()]


def _starts_with_a_prompt(file: InputFile) -> bool:
    _, first = next(file.lines(), (0, ""))
    return "[X]" in first.upper() or "[Y]" in first.upper()


def write_prompts(
    path: Path,
    given: PromptSet,
    origin: Literal["mined", "paraphrased"],
    made: Mapping[str, Iterable[tuple[str, dict[str, Any]]]],
) -> int:
    """Write the given prompts and then the made ones, with their evidence. Count the new ones."""
    rows = [{"relation": name, "prompt": p.text, "origin": "given"} for name, p in given.entries]
    rows += [
        {"relation": relation, "prompt": text, "origin": origin, **evidence}
        for relation, prompts in made.items()
        for text, evidence in prompts
        if Prompt(text) not in given.of(relation)
    ]
    lines = (
        json.dumps({"format_version": _FORMAT_VERSION, **row}, ensure_ascii=False) for row in rows
    )
    write_atomically(path, "".join(f"{line}\n" for line in lines).encode())
    return len(rows) - len(given.entries)
