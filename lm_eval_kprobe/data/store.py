"""Finds published files in KPROBE_DATA or the cache, and downloads those that are missing."""

import hashlib
import os
from pathlib import Path

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.cache import cache_folder, unwritable
from lm_eval_kprobe.data.sources import PinnedFile

_CONNECT_SECONDS = 5
_READ_SECONDS = 30
_PROGRESS_BAR_BYTES = 2_000_000


def download_folder() -> Path:
    return cache_folder() / "data"


def locate(file: PinnedFile) -> Path | None:
    """Return where the file lies on this machine, without checking its content."""
    paths = (folder / file.path for folder in (_data_folder(), download_folder()) if folder)
    return next((path for path in paths if path.is_file()), None)


def is_intact(file: PinnedFile, path: Path) -> bool:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256


def fetch(file: PinnedFile) -> Path:
    """Return the path of a copy with the right checksum, downloading one if need be."""
    path = locate(file)
    if path is None:
        return _download(file)
    if is_intact(file, path):
        return path
    if path != download_folder() / file.path:
        raise KprobeError(
            f"{path} fails its checksum: it is not the published file (SHA-256 {file.sha256}). "
            f"Replace it with {file.urls[0]}, or remove it from KPROBE_DATA."
        )
    log.warning("%s fails its checksum; downloading it again.", path)
    return _download(file)


def _data_folder() -> Path | None:
    if not (name := os.environ.get("KPROBE_DATA")):
        return None
    if not (folder := Path(name).expanduser()).is_dir():
        raise KprobeError(f"KPROBE_DATA names {folder}, which is no folder. Correct or unset it.")
    return folder


def _download(file: PinnedFile) -> Path:
    import pooch
    import requests

    target = download_folder() / file.path
    downloader = pooch.HTTPDownloader(
        timeout=(_CONNECT_SECONDS, _READ_SECONDS), progressbar=file.size > _PROGRESS_BAR_BYTES
    )
    failures = []
    for url in file.urls:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            # pooch downloads to a temporary file, and moves it only if the hash is right.
            pooch.retrieve(url, file.sha256, target.name, target.parent, downloader=downloader)
        except requests.HTTPError as error:
            failures.append(f"{url} ({str(error).partition(' for url')[0]})")
        except (requests.ConnectionError, requests.Timeout):
            failures.append(f"{url} (no connection)")
        except (requests.RequestException, ValueError):
            failures.append(f"{url} (wrong checksum: the download was cut or altered)")
        except OSError as error:
            raise unwritable(target, error) from error
        else:
            return target
    raise KprobeError(
        f"Could not download {file.path} from {' or '.join(failures)}. Try again with a network, "
        "or run `kprobe data fetch --to FOLDER` on a machine that has one and set KPROBE_DATA to "
        "that folder. The kprobex_mini tasks need no download."
    )
