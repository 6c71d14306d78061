"""Opens a task's input files, and remembers their hashes for its signature."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from lm_eval_kprobe.common import KprobeError, digest
from lm_eval_kprobe.data.parsing import MAX_FILE_BYTES, InputFile, too_large
from lm_eval_kprobe.data.sources import fetch, pinned_file, source_of

_LEFT_OUT = ("bad_records", "aliases_dropped", "neighbours_without_answer")


class Inputs:
    """Everything that one task reads goes through one of these."""

    def __init__(self) -> None:
        self._hashes: defaultdict[str, set[str]] = defaultdict(set)
        self._tallies: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def published(self, path: str) -> InputFile:
        file = self.open(source_of(path), fetch(pinned_file(path)))
        return replace(file, origin="published")

    def mini(self, name: str) -> InputFile:
        return self.open("mini", Path(__file__).parent / "mini" / name)

    def open(self, role: str, path: Path) -> InputFile:
        """Read a file, which the signature will list under `role`."""
        try:
            if path.expanduser().stat().st_size > MAX_FILE_BYTES:
                raise too_large(str(path))
            content = path.expanduser().read_bytes()
        except OSError as error:
            raise KprobeError(
                f"Cannot read {path} (given as {role}): {error.strerror}. Check the path."
            ) from error
        file = InputFile(str(path), content, tally=self._tallies[role])
        self.record(role, file.sha256)
        return file

    def record(self, role: str, content_hash: str) -> None:
        """Note an input that is no file, such as a helper model."""
        self._hashes[role].add(content_hash)

    def sign_as_reread(self, role: str) -> None:
        self._tallies[role]["reread"] = 1

    def hashes(self) -> dict[str, str]:
        return {
            role: digest(sorted(hashes) + ["reading 2"] * bool(self._tallies[role]["reread"]))
            for role, hashes in sorted(self._hashes.items())
        }

    def counts(self) -> dict[str, int]:
        """Return what the readers left out, by reason."""
        total = sum(self._tallies.values(), Counter())
        return {reason: total[reason] for reason in _LEFT_OUT if total[reason]}
