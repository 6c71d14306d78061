"""Reads and writes sets of prompts. The empty relation stands for all relations."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

from more_itertools import map_reduce
from pydantic import AfterValidator, BaseModel

from lm_eval_kprobe.common import warn_once
from lm_eval_kprobe.data.cache import write_atomically
from lm_eval_kprobe.data.columns import column
from lm_eval_kprobe.data.facts import Prompt, with_both_slots
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.own_facts import RELATION_COLUMNS
from lm_eval_kprobe.data.parsing import InputFile, readable_version
from lm_eval_kprobe.data.rows import UnreadableCell, delimited, format_of
from lm_eval_kprobe.data.tables import Layout, RecordReader, open_tables
from lm_eval_kprobe.data.text import OptionalText, Text

_FORMAT_VERSION = 1
_MARKUP = re.compile(r"\[(?![XY]\])[^][]+\]|\{[^{}]*\}")
PromptText = Annotated[Text, AfterValidator(with_both_slots)]


class PromptRow(BaseModel):
    """One prompt in a file of prompts."""

    format_version: Annotated[int, readable_version(_FORMAT_VERSION)] = _FORMAT_VERSION
    prompt: PromptText = column("prompt", "template", "pattern")
    relation: OptionalText = column(*RELATION_COLUMNS, default="")
    # What `kprobe mine` and `kprobe paraphrase` note, kept when they extend a set.
    origin: OptionalText = "given"
    mentions: int | None = None
    logprob: float | None = None


@dataclass(frozen=True)
class PromptSet:
    """A file's prompts in their order, which can be looked up by relation."""

    entries: tuple[PromptRow, ...] = ()

    @cached_property
    def _indices(self) -> dict[str, list[int]]:
        """The indices of each relation's entries."""
        return map_reduce(range(len(self.entries)), lambda place: self.entries[place].relation)

    def relations(self) -> list[str]:
        return list(self._indices)

    def of(self, relation: str) -> tuple[Prompt, ...]:
        """Return the relation's prompts and those for all relations, in the file's order."""
        places = sorted({*self._indices.get(relation, ()), *self._indices.get("", ())})
        return tuple(Prompt(self.entries[place].prompt) for place in places)


def read_prompts(path: Path, inputs: Inputs, layout: Layout | None = None) -> PromptSet:
    """Read a table, a text file with one prompt to a line, or a folder of RELATION.* files."""
    entries = tuple(
        row.model_copy(update={"relation": row.relation or relation})
        for file, relation, _ in open_tables(path, "prompts", inputs)
        for row in prompt_rows(file, layout)
    )
    if marked := [found[0] for entry in entries if (found := _MARKUP.search(entry.prompt))]:
        warn_once(
            f"{path}: {len(marked):,} of the prompts hold markup, such as {marked[0][:60]}. Only "
            "[X] and [Y] are filled in, and the rest is scored as text. Write it out in words."
        )
    return PromptSet(entries)


def prompt_rows(file: InputFile, layout: Layout | None = None) -> list[PromptRow]:
    """Read the prompts of one file: a table, or plain text with one prompt to a line."""
    is_plain = format_of(file) == "text" and file.suffix not in (".csv", ".tsv")
    if not (is_plain and re.match(r"[^\r\n]*\[[XYxy]\]", file.opening)):
        return [row for _, row in RecordReader(file, PromptRow, layout=layout)]
    rows = []
    for place, cells in delimited(file, "\t"):  # which undoes a spreadsheet's quotes
        prompt, *others = filter(str.strip, cells)
        if others:
            raise file.error(
                place,
                "holds a tab. Remove it or, if this is a table, add the header: relation, prompt.",
            )
        if isinstance(prompt, UnreadableCell):
            raise file.error(place, f"the prompt {prompt}.")
        rows.append(file.validate(PromptRow, {"prompt": prompt}, place))
    if sum(row.prompt.count('"') for row in rows) < file.text.count('"'):
        file.log.features.add("quoted_prompts")
    return rows


def write_prompts(path: Path, given: PromptSet, made: Iterable[PromptRow]) -> int:
    """Write the given prompts and then the new ones of `made`. Return how many were new."""
    known = {(entry.relation, entry.prompt) for entry in given.entries}
    new = [row for row in made if known.isdisjoint({(row.relation, row.prompt), ("", row.prompt)})]
    lines = (row.model_dump_json(exclude_none=True) for row in (*given.entries, *new))
    write_atomically(path, "".join(f"{line}\n" for line in lines).encode())
    return len(new)
