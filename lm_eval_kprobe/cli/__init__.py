"""The `kprobe` command. It parses, calls and prints; a command imports heavy things as it runs."""

import io
import logging
import sys
import traceback

import typer

from lm_eval_kprobe.cli import (
    ask,
    check,
    compare,
    data,
    explain,
    fit,
    new,
    prompts,
    report,
    show,
    triples,
    tune,
)
from lm_eval_kprobe.common import KprobeError, log

BAD_INPUT = 2

app = typer.Typer(
    help="Tools around the kprobe tasks of lm-evaluation-harness.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(data.app, name="data")
for command in (
    check.check,
    compare.compare,
    report.report,
    data.path,
    show.show,
    ask.ask,
    explain.explain,
    triples.triples,
    new.new,
    prompts.mine,
    prompts.paraphrase,
    fit.fit,
    tune.tune,
):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that lack a character
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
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
