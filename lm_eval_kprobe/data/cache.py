"""The cache of computed arrays, and writing files that are never seen half-written."""

import io
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path

from lm_eval_kprobe.common import KprobeError, digest, log

T = TypeVar("T")
Array = NDArray[Any]

_CACHE_VERSION = 2


def cache_folder() -> Path:
    """Return the folder of all cached files: KPROBE_CACHE, or else the user's cache folder."""
    chosen = os.environ.get("KPROBE_CACHE")
    return Path(chosen).expanduser() if chosen else user_cache_path("lm-eval-kprobe")


def cached(kind: str, key: object, compute: Callable[[], Array], *, mapped: bool = False) -> Array:
    """Return the array cached on disk under `kind` and the JSON `key`, or compute and store it."""
    return cached_each(kind, [key], lambda _: [compute()], mapped=mapped)[0]


def cached_each(
    kind: str,
    keys: Sequence[T],
    compute: Callable[[list[T]], Iterable[Array]],
    *,
    mapped: bool = False,
) -> list[Array]:
    """Return an array per key from the disk cache. `compute` gets all missing keys at once.

    With `mapped`, the arrays are memory-mapped from their files, and so need little memory.
    """
    folder = cache_folder() / f"{kind}-v{_CACHE_VERSION}"
    paths = [folder / f"{digest(key)}.npy" for key in keys]
    load = partial(np.load, mmap_mode="c" if mapped else None)  # torch takes no read-only array
    found = {}
    for path in filter(os.path.exists, set(paths)):
        try:
            found[path] = load(path)
        except (EOFError, OSError, ValueError):
            log.warning("The cache file %s cannot be read, and is made again.", path)
    if missing := {path: key for path, key in zip(paths, keys, strict=True) if path not in found}:
        for path, array in zip(missing, compute(list(missing.values())), strict=True):
            write_atomically(path, array_to_bytes(array))
            found[path] = load(path) if mapped else array
    return [found[path] for path in paths]


def array_to_bytes(array: Array) -> bytes:
    """Serialise an array in NumPy's format."""
    np.save(content := io.BytesIO(), array, allow_pickle=False)
    return content.getvalue()


def array_from_bytes(content: bytes) -> Array:
    """Read what `array_to_bytes` wrote."""
    return np.asarray(np.load(io.BytesIO(content), allow_pickle=False))


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` in one step, so that other processes see the old file or the new one."""
    draft = _draft_of(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def locked(path: Path) -> AbstractContextManager[object]:
    """Acquire an inter-process lock for `path`, and return a context manager that releases it."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path.with_name(f"{path.name}.lock")).acquire()


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder to fill, and then rename it to `path`, which must not exist."""
    require_new(path)
    draft = _draft_of(path)
    with writing(path):
        draft.mkdir(parents=True)
    try:
        yield draft
    except BaseException:
        shutil.rmtree(draft)
        raise
    if os.path.lexists(path):
        raise KprobeError(
            f"Something else created {path} during this run, so the result is in {draft}. Rename "
            "that folder."
        )
    draft.rename(path)


def make_writable_folder(folder: Path) -> None:
    """Create a folder unless it exists, and raise an error if no file can be written in it."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()


def require_new(path: Path) -> None:
    """Raise an error if the output path already exists."""
    if os.path.lexists(path):
        raise KprobeError(f"{path} exists already. Remove it, or choose another name.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError in the `with` block into a message that `path` cannot be written."""
    try:
        yield
    except OSError as error:
        fix = "Set KPROBE_CACHE to" if path.is_relative_to(cache_folder()) else "Choose"
        message = f"Cannot write {path}: {error.strerror}. {fix} a writable folder."
        raise KprobeError(message) from error


def _draft_of(path: Path) -> Path:
    """Return a hidden, unique name beside `path`, to write to before renaming."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}")
