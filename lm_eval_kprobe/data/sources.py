"""Published data: its registry, and finding or downloading its files."""

import hashlib
import os
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from tqdm.auto import tqdm

from lm_eval_kprobe.common import KprobeError, log, warn_once
from lm_eval_kprobe.data.cache import cache_folder, locked, unwritable

_CONNECT_SECONDS = 5
_READ_SECONDS = 30
_PROGRESS_BAR_BYTES = 2_000_000
_CHUNK_BYTES = 65_536
_BUSY = (429, 500, 502, 503, 504)
# The waits double, to half a minute in all, unless the server says how long to wait.
_RETRIES = 5
_BACKOFF_SECONDS = 1


@dataclass(frozen=True)
class PinnedFile:
    path: str
    size: int
    sha256: str
    urls: tuple[str, ...]


@dataclass(frozen=True)
class Source:
    """A published data set: what it holds, whom to credit, its licence and its files."""

    content: str
    credit: str
    licence: str
    commercial: bool | None
    """Whether the licence allows commercial use. None if the source states no licence."""
    tasks: list[str]
    """The names or globs of the shipped tasks that use it."""
    files: dict[str, PinnedFile]


@cache
def sources() -> dict[str, Source]:
    """Return every source by name. A file's path starts with the name of its source."""
    folder = Path(__file__).parent
    entries = tomllib.loads((folder / "sources.toml").read_text("utf-8"))
    registry = {
        name: Source(
            content=entry["content"],
            credit=entry["credit"],
            licence=entry["licence"],
            commercial=entry.get("commercial"),
            tasks=entry["tasks"],
            files={},
        )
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


def warn_of_restricted_licences(inputs: Collection[str]) -> None:
    """Say once which of a run's inputs are sources that a company may not be allowed to use."""
    used = {name: source for name, source in sources().items() if name in inputs}
    problems = {False: "may not be used commercially", None: "state no licence"}
    found = [
        f"sources that {problem} ({', '.join(names)})"
        for commercial, problem in problems.items()
        if (names := [name for name, source in used.items() if source.commercial is commercial])
    ]
    if found:
        warn_once(
            f"This run uses {' and '.join(found)}. `kprobe data` lists the licences. The suite "
            "kprobe-core uses only data that allows commercial use."
        )


def source_of(path: str) -> str:
    return path.partition("/")[0]


def is_published(path: str) -> bool:
    return path in sources()[source_of(path)].files


def pinned_file(path: str) -> PinnedFile:
    return sources()[source_of(path)].files[path]


def download_folder() -> Path:
    """Return the folder that published files are downloaded to."""
    return cache_folder() / "data"


def locate(file: PinnedFile) -> Path | None:
    """Return where the file lies on this machine, without checking its content."""
    paths = (folder / file.path for folder in (_data_folder(), download_folder()) if folder)
    return next((path for path in paths if path.is_file()), None)


def is_intact(file: PinnedFile, path: Path) -> bool:
    """Tell whether the copy at `path` has the published file's checksum."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256


def fetch(file: PinnedFile) -> Path:
    """Return the path of a copy with the right checksum, downloading one if need be."""
    path = locate(file)
    if path is None:
        return _download_once(file)
    if is_intact(file, path):
        return path
    if path != download_folder() / file.path:
        raise KprobeError(
            f"{path} fails its checksum: it is not the published file (SHA-256 {file.sha256}). "
            f"Replace it with {file.urls[0]}, or remove it from KPROBE_DATA."
        )
    log.warning("%s fails its checksum; downloading it again.", path)
    return _download_once(file)


def _data_folder() -> Path | None:
    if not (name := os.environ.get("KPROBE_DATA")):
        return None
    if not (folder := Path(name).expanduser()).is_dir():
        raise KprobeError(
            f"KPROBE_DATA names {folder}, which is not a folder. Correct or unset it."
        )
    return folder


def _download_once(file: PinnedFile) -> Path:
    """Download a file under a lock, so that several processes fetch it only once."""
    target = download_folder() / file.path
    try:
        with locked(target):
            return target if target.is_file() and is_intact(file, target) else _download(file)
    except OSError as error:
        raise unwritable(target, error) from error


def _download(file: PinnedFile) -> Path:
    import pooch
    import requests

    target = download_folder() / file.path
    downloader = partial(_stream, file)
    failures = []
    for url in file.urls:
        try:
            # pooch downloads to a temporary file, and moves it only if the hash is right.
            pooch.retrieve(url, file.sha256, target.name, target.parent, downloader=downloader)
        except requests.HTTPError as error:
            failures.append(f"{url} ({str(error).partition(' for url')[0]})")
        except (requests.ConnectionError, requests.Timeout):
            failures.append(f"{url} (no connection)")
        except (requests.RequestException, ValueError):
            failures.append(f"{url} (wrong checksum: the download was cut or altered)")
        else:
            return target
    raise KprobeError(
        f"Could not download {file.path} from {' or '.join(failures)}. Try again with a network, "
        "or run `kprobe data fetch --to FOLDER` on a machine that has one and set KPROBE_DATA to "
        "that folder. The kprobex_mini tasks need no download."
    )


def _stream(file: PinnedFile, url: str, draft: str, _: object) -> None:
    """Download as pooch would, but wait for a busy server."""
    import requests
    from urllib3.util import Retry

    # A server that cannot be reached is not waited for: most likely there is no network.
    retry = Retry(
        _RETRIES,
        connect=0,
        status_forcelist=_BUSY,
        backoff_factor=_BACKOFF_SECONDS,
        raise_on_status=False,
    )
    is_small = file.size <= _PROGRESS_BAR_BYTES
    with requests.Session() as session:
        session.mount(url, requests.adapters.HTTPAdapter(max_retries=retry))
        reply = session.get(url, stream=True, timeout=(_CONNECT_SECONDS, _READ_SECONDS))
        reply.raise_for_status()
        with (
            Path(draft).open("wb") as output,
            tqdm.wrapattr(output, "write", file.size, desc=file.path, disable=is_small) as counted,
        ):
            for chunk in reply.iter_content(_CHUNK_BYTES):
                counted.write(chunk)
