"""Reads and writes sets of prompts. The empty relation stands for all relations."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel

from lm_eval_kprobe.data.cache import write_atomically
from lm_eval_kprobe.data.facts import Prompt, with_both_slots
from lm_eval_kprobe.data.folders import open_members
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.own_facts import RELATION_COLUMNS
from lm_eval_kprobe.data.parsing import InputFile, OptionalText, Text, readable_version
from lm_eval_kprobe.data.tables import column, is_structured, read_table

_FORMAT_VERSION = 1
PromptText = Annotated[Text, AfterValidator(with_both_slots)]


class PromptRow(BaseModel):
    format_version: Annotated[int, readable_version(_FORMAT_VERSION)] = _FORMAT_VERSION
    prompt: PromptText = column("prompt", "template", "pattern")
    relation: OptionalText = column(*RELATION_COLUMNS, default="")
    # What `kprobe mine` and `kprobe paraphrase` note, kept when they extend a set.
    origin: OptionalText = "given"
    mentions: int | None = None
    logprob: float | None = None


@dataclass(frozen=True)
class PromptSet:
    entries: tuple[PromptRow, ...] = ()

    def relations(self) -> list[str]:
        return list(dict.fromkeys(entry.relation for entry in self.entries))

    def of(self, relation: str) -> tuple[Prompt, ...]:
        """Return the prompts that apply to a relation. The first is its manual prompt."""
        return tuple(Prompt(e.prompt) for e in self.entries if e.relation in (relation, ""))


def read_prompts(path: Path, inputs: Inputs) -> PromptSet:
    """Read a table, a text file with one prompt to a line, or a folder of RELATION.* files."""
    return PromptSet(
        tuple(
            row.model_copy(update={"relation": row.relation or member.relation})
            for member in open_members(path, "prompts", inputs)
            for row in prompt_rows(member.file)
        )
    )


def prompt_rows(file: InputFile) -> list[PromptRow]:
    if is_structured(file) or file.suffix in (".csv", ".tsv") or not _starts_with_a_prompt(file):
        return [row for _, row in read_table(file, PromptRow)]
    for number, line in file.lines():
        if "\t" in line.strip():
            raise file.error(
                f"line {number}", "holds a tab. A table needs a header: relation, prompt."
            )
    return [file.validate(PromptRow, {"prompt": line}, f"line {n}") for n, line in file.lines()]


def _starts_with_a_prompt(file: InputFile) -> bool:
    _, first = next(file.lines(), (0, ""))
    return "[X]" in first.upper() or "[Y]" in first.upper()


def write_prompts(path: Path, given: PromptSet, made: Iterable[PromptRow]) -> int:
    """Write the given prompts, and then those of `made` that are new. Count the latter."""
    new = [row for row in made if Prompt(row.prompt) not in given.of(row.relation)]
    lines = (row.model_dump_json(exclude_none=True) for row in (*given.entries, *new))
    write_atomically(path, "".join(f"{line}\n" for line in lines).encode())
    return len(new)
