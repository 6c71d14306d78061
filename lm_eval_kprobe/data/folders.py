"""Folders of tables, whose paths name relations and splits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from lm_eval_kprobe.common import KprobeError, digest
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.splits import SplitName, split_named

_SUFFIXES = (".csv", ".json", ".jsonl", ".parquet", ".tsv", ".txt", ".xlsx")


@dataclass(frozen=True)
class Member:
    """A file, and what its path says of the records that do not say it themselves."""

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
