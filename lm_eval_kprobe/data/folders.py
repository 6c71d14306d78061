"""Folders of tables, whose paths name relations and splits."""

from dataclasses import dataclass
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


def open_members(path: Path, role: str, inputs: Inputs) -> list[Member]:
    """Open one file, or a folder of RELATION.*, RELATION/SPLIT.* or SPLIT/RELATION.* files."""
    if not path.is_dir():
        return [Member(inputs.open(role, path))]
    members = []
    for table in filter(_is_table, sorted(path.rglob("*"))):
        file = inputs.open(role, table)
        stem, parent = Path(table.name.removesuffix(".gz")).stem, table.resolve().parent.name
        if split := split_named(stem):
            members.append(Member(file, parent, split))
        else:
            members.append(
                Member(file, stem, None if table.parent == path else split_named(parent))
            )
    if not members:
        raise KprobeError(f"{path} holds no tables ({', '.join(_SUFFIXES)}). Name a file.")
    # Which file has which name matters too, and the files' own hashes do not cover it.
    inputs.record(role, digest([(m.relation, m.split, m.file.sha256) for m in members]))
    return members


def _is_table(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    return path.is_file() and name.endswith(_SUFFIXES) and not name.startswith((".", "~"))
