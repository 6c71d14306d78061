"""Opens a task's input files, and remembers their hashes for its signature."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.data.migration import reading_marks
from lm_eval_kprobe.data.parsing import MAX_FILE_BYTES, InputFile, ReadLog, reading, too_large
from lm_eval_kprobe.data.sources import fetch, sources

_LEFT_OUT = ("bad_records", "aliases_dropped", "neighbours_without_answer")


class Inputs:
    """Opens one task's input files and hashes them, so that runs record what data they used."""

    def __init__(self) -> None:
        self._hashes: defaultdict[str, set[str]] = defaultdict(set)
        self._tallies: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.logs: defaultdict[str, ReadLog] = defaultdict(ReadLog)

    def published(self, path: str) -> InputFile:
        """Read the published file at `path`, which is "SOURCE/FILE". Download it if need be."""
        source = path.partition("/")[0]
        return replace(self.open(source, fetch(sources()[source].files[path])), origin="published")

    def mini(self, name: str) -> InputFile:
        """Read the file `name` of the small data set that ships with the package."""
        return replace(self.open("mini", Path(__file__).parent / "mini" / name), origin="mini")

    def open(self, role: str, path: Path) -> InputFile:
        """Read the file at `path`, and record its hash under `role`, such as "facts"."""
        with reading(f"{path} (given as {role})"):
            if path.expanduser().stat().st_size > MAX_FILE_BYTES:
                raise too_large(str(path))
            content = path.expanduser().read_bytes()
        file = InputFile(str(path), content, tally=self._tallies[role], log=self.logs[role])
        self.record(role, file.sha256)
        return file

    def record(self, role: str, content_hash: str) -> None:
        """Add `content_hash` under `role`, for an input that is no file, such as a model."""
        self._hashes[role].add(content_hash)

    def sign_as_reread(self, role: str) -> None:
        """Change the hash of the input `role`, so runs that parsed it otherwise don't compare."""
        self.logs[role].features.add("reread")

    def hashes(self) -> dict[str, str]:
        """Return a content hash for each kind of input that was opened, such as "facts"."""
        return {
            role: digest(sorted(hashes) + reading_marks(role, self.logs[role]))
            for role, hashes in sorted(self._hashes.items())
        }

    def counts(self) -> dict[str, int]:
        """Count the records, aliases and neighbours that the readers dropped, by reason."""
        total = sum(self._tallies.values(), Counter())
        return {reason: total[reason] for reason in _LEFT_OUT if total[reason]}
