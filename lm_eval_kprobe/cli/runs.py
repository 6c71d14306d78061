"""What the commands that read finished runs share."""

import sys
from typing import Annotated

import typer

from lm_eval_kprobe.common import KprobeError

Tasks = Annotated[str, typer.Option(help="Only these tasks: names or globs, with commas between.")]


def patterns(tasks: str) -> list[str]:
    return [pattern.strip() for pattern in tasks.split(",")]


def write_out(text: str) -> None:
    """Write UTF-8, whatever the locale."""
    try:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    except OSError as error:
        # Typer would answer a closed pipe with exit code 1, which means that a model is worse.
        raise KprobeError(f"Cannot write the output: {error.strerror}.") from error
