"""The `kprobe` command. It parses, calls and prints; a command imports heavy things as it runs."""

import gc
import io
import logging
import sys
import traceback
from collections.abc import Callable
from typing import Annotated

import typer

from lm_eval_kprobe.cli import (
    ask,
    check,
    compare,
    data,
    explain,
    new,
    prompts,
    report,
    run,
    show,
    triples,
    tune,
)
from lm_eval_kprobe.common import KprobeError, log

BAD_INPUT = 2
# At Python's 700, searching the objects of torch and transformers takes a tenth of the start.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000

app = typer.Typer(
    help="Measure what a language model knows. Start with: kprobe run MODEL",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS_BY_JOB: dict[str, list[Callable[..., None]]] = {
    "Rank models, and check a release": [run.run, report.report, check.check, compare.compare],
    "See what a model is asked, and what it says": [
        show.show,
        ask.ask,
        explain.explain,
        triples.triples,
    ],
    "Make tasks and prompts from your own data": [
        new.new,
        prompts.mine,
        prompts.paraphrase,
        prompts.fit,
    ],
    "Train": [tune.tune],
    "Find and fetch files": [data.path],
}
for job, commands in _COMMANDS_BY_JOB.items():
    for command in commands:
        app.command(rich_help_panel=job)(command)
app.add_typer(data.app, name="data", rich_help_panel="Find and fetch files")


@app.callback()
def set_log_level(
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log more detail. Put it before the command.")
    ] = False,
) -> None:
    """Log what a user needs or, under `--verbose`, everything."""
    log.setLevel(logging.DEBUG if verbose else logging.INFO)


def main() -> None:
    """Run the command, and turn any error into a message and exit code 2."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that lack a character
    log.addHandler(logging.StreamHandler())
    log.propagate = False
    try:
        app()
    except KprobeError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except Exception:  # noqa: BLE001
        # Python would exit with 1, which `compare` keeps for a model that is worse.
        traceback.print_exc()
        sys.exit(BAD_INPUT)
