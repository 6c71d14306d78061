"""The user's cache folder, and writing files that are never seen half-written."""

import os
import uuid
from pathlib import Path

from platformdirs import user_cache_path

from lm_eval_kprobe.common import KprobeError


def cache_folder() -> Path:
    chosen = os.environ.get("KPROBE_CACHE")
    return Path(chosen).expanduser() if chosen else user_cache_path("lm-eval-kprobe")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` in one step, so that other processes see the old file or the new one."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from error


def unwritable(path: Path, error: OSError) -> KprobeError:
    in_cache = path.is_relative_to(cache_folder())
    fix = "Set KPROBE_CACHE to" if in_cache else "Choose"
    return KprobeError(f"Cannot write {path}: {error.strerror}. {fix} a writable folder.")
