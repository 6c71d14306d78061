"""Published data: its registry, and finding or downloading its files."""

import hashlib
import os
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from tqdm.auto import tqdm

from lm_eval_kprobe.common import KprobeError, log, warn_once
from lm_eval_kprobe.data.cache import cache_folder, locked, writing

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
    """A published file, with the size and checksum that any copy must have."""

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
    tasks: list[str]
    """The names or globs of the shipped tasks that use it."""
    addresses: dict[str, list[str]]
    """From the start of a file's path to the URLs that replace it, in the order to try."""
    commercial: bool | None = None
    """Whether the licence allows commercial use. None if the source states no licence."""
    files: dict[str, PinnedFile] = field(default_factory=dict)


@cache
def sources() -> dict[str, Source]:
    """Return every source by name. A file's path starts with the name of its source."""
    folder = Path(__file__).parent
    entries = tomllib.loads((folder / "sources.toml").read_text("utf-8"))
    registry = {name: Source(**entry) for name, entry in entries.items()}
    for line in (folder / "checksums.txt").read_text("utf-8").splitlines():
        sha256, size, path = line.split()
        source = registry[path.partition("/")[0]]
        urls = tuple(
            address + path.removeprefix(start)
            for start, addresses in source.addresses.items()
            if path.startswith(start)
            for address in addresses
        )
        source.files[path] = PinnedFile(path, int(size), sha256, urls)
    return registry


def warn_of_restricted_licences(inputs: Collection[str]) -> None:
    """Warn once of the sources in `inputs` whose licence is non-commercial or not stated."""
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


def is_published(path: str) -> bool:
    """Tell whether `path` is one of the downloadable files of the published data sets."""
    return any(path in source.files for source in sources().values())


def download_folder() -> Path:
    """Return the folder that published files are downloaded to."""
    return cache_folder() / "data"


def locate(file: PinnedFile) -> Path | None:
    """Find a copy of the file in KPROBE_DATA or among the downloads, without checking it."""
    folders = [download_folder()]
    if name := os.environ.get("KPROBE_DATA"):
        if not (own := Path(name).expanduser()).is_dir():
            raise KprobeError(
                f"KPROBE_DATA names {own}, which is not a folder. Correct or unset it."
            )
        folders.insert(0, own)
    return next((folder / file.path for folder in folders if (folder / file.path).is_file()), None)


def is_intact(file: PinnedFile, path: Path) -> bool:
    """Tell whether the copy at `path` has the published file's checksum."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256


def fetch(file: PinnedFile) -> Path:
    """Return the path of a copy with the right checksum, downloading one if need be."""
    path, target = locate(file), download_folder() / file.path
    if path and is_intact(file, path):
        return path
    if path == target:
        log.warning("%s fails its checksum; downloading it again.", path)
    elif path:
        raise KprobeError(
            f"{path} fails its checksum: it is not the published file (SHA-256 {file.sha256}). "
            f"Replace it with {file.urls[0]}, or remove it from KPROBE_DATA."
        )
    with locked(target), writing(target):
        return _download(file)


def _download(file: PinnedFile) -> Path:
    """Download the file from the first URL that works, unless it is there, and return its path."""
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
    """Download `url` to the file `draft` for pooch, with retries while the server is busy."""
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
