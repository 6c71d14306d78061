"""The registry of published data: who made it, where it lives and what it must hash to."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class PinnedFile:
    path: str
    size: int
    sha256: str
    urls: tuple[str, ...]


@dataclass(frozen=True)
class Source:
    content: str
    credit: str
    licence: str
    files: dict[str, PinnedFile]


@cache
def sources() -> dict[str, Source]:
    """Return every source by name. A file's path starts with the name of its source."""
    folder = Path(__file__).parent
    entries = tomllib.loads((folder / "sources.toml").read_text("utf-8"))
    registry = {
        name: Source(entry["content"], entry["credit"], entry["licence"], files={})
        for name, entry in entries.items()
    }
    for line in (folder / "checksums.txt").read_text("utf-8").splitlines():
        sha256, size, path = line.split()
        name = source_of(path)
        urls = tuple(
            address + path.removeprefix(start)
            for start, addresses in entries[name]["addresses"].items()
            if path.startswith(start)
            for address in addresses
        )
        registry[name].files[path] = PinnedFile(path, int(size), sha256, urls)
    return registry


def source_of(path: str) -> str:
    return path.partition("/")[0]


def is_published(path: str) -> bool:
    return path in sources()[source_of(path)].files


def pinned_file(path: str) -> PinnedFile:
    return sources()[source_of(path)].files[path]
