"""What every layer needs: the error type, the logger, hashing and the shipped folders."""

import hashlib
import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import Literal

# A child of the harness's logger, so that our lines share its handler, format and level.
log = logging.getLogger("lm_eval.kprobe")
_MOST_NAMES_LISTED = 15
CHECK_THE_NAME = "Check the name or the folder, the model's arguments, and the network."


class KprobeError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


@cache
def print_errors_plainly() -> None:
    """Install an exception hook that prints an uncaught `KprobeError` without a traceback."""
    previous = sys.excepthook

    def print_uncaught_error(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KprobeError):
            print(f"\nkprobe error: {error}", file=sys.stderr)
        else:
            previous(kind, error, trace)

    sys.excepthook = print_uncaught_error


@cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process has logged the same one before."""
    log.warning("%s", message)


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message."""
    return str(error).strip().partition("\n")[0]


@contextmanager
def explaining_errors(what: str, advice: str = CHECK_THE_NAME) -> Iterator[None]:
    """Re-raise errors from loading `what` in a `with` block as a `KprobeError` with `advice`."""
    try:
        yield
    except KprobeError:
        raise
    except Exception as error:  # backends report a bad name, file or argument by any type of error
        cause = first_line(error) or type(error).__name__
        raise KprobeError(f"Could not load {what} ({cause}). {advice}") from error


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return "Did you mean ...?" for a misspelt `name`, or list known names if none is close."""
    names = sorted(known)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if len(names) > _MOST_NAMES_LISTED:
        return f"The nearest are: {', '.join(get_close_matches(name, names, n=5, cutoff=0))}."
    return f"Choose from: {', '.join(names)}."


def task_patterns(tasks: str | Sequence[str]) -> list[str]:
    """Return the names and globs of a list, or of a string with commas between them."""
    return [name.strip() for name in (tasks.split(",") if isinstance(tasks, str) else tasks)]


def digest(value: object) -> str:
    """Return a short hash of JSON data that is the same in every process and release."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def shipped_folder(name: Literal["tasks", "templates"]) -> Path:
    """Return the path of the bundled tasks or templates folder, in a wheel or in a checkout."""
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name


def unusable_cache(error: Exception, file: str = "The file of --use_cache") -> KprobeError:
    """Return the error for a cache file that cannot be read or written."""
    return KprobeError(
        f"{file} cannot be used as a cache ({first_line(error)}). If the disk is full, make room "
        "and run again. If the file is damaged, delete it or name another."
    )
