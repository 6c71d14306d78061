"""`kprobe report`: a page, or a leaderboard, of any number of runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from lm_eval_kprobe.cli.arguments import Tasks, write_out
from lm_eval_kprobe.common import KprobeError, log, task_patterns
from lm_eval_kprobe.data.cache import write_atomically
from lm_eval_kprobe.results.report import leaderboard_text
from lm_eval_kprobe.results.report.entries import read_report_data
from lm_eval_kprobe.results.report.leaderboard import rank_models
from lm_eval_kprobe.results.report.page import DEFAULT_TITLE, report_page
from lm_eval_kprobe.results.store import Run, read_run
from lm_eval_kprobe.results.text import printable, versioned_json

ReportFormat = Literal["html", "csv", "json", "markdown", "card"]

_DEFAULT_PAGE = Path("report.html")
_FORMAT_OF_SUFFIX: dict[str, ReportFormat] = {
    ".html": "html",
    ".csv": "csv",
    ".json": "json",
    ".md": "markdown",
}
_WRITERS = {
    "csv": leaderboard_text.as_csv_table,
    "json": versioned_json,
    "markdown": leaderboard_text.as_markdown,
    "card": leaderboard_text.as_model_card,
}


def report(
    runs: Annotated[list[Path], typer.Argument(help="Each run's folder, or its results file.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            dir_okay=False,
            help="The file to write. By default report.html, or standard output for a leaderboard.",
        ),
    ] = None,
    output_format: Annotated[
        ReportFormat | None,
        typer.Option("--format", help="By default, the suffix of --output decides."),
    ] = None,
    tasks: Tasks = "*",
    title: Annotated[str, typer.Option(help="The heading. Only the page has one.")] = DEFAULT_TITLE,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RUN=LABEL",
            help="What to call a run, given by its model's name or its folder. Repeatable.",
        ),
    ] = None,
) -> None:
    """Rank models: as an HTML page, as CSV, JSON or Markdown, or as a model card's section."""
    chosen = output_format or _FORMAT_OF_SUFFIX.get((output or _DEFAULT_PAGE).suffix.lower())
    if chosen is None:
        raise KprobeError(
            f"End {output} in one of {', '.join(_FORMAT_OF_SUFFIX)}, or give --format."
        )
    found = [read_run(path) for path in runs]
    labels = dict(_run_and_label(argument, found) for argument in label or [])
    patterns = task_patterns(tasks)
    if chosen == "html":
        text, output = report_page(found, patterns, title, labels), output or _DEFAULT_PAGE
    else:
        leaderboard = rank_models(read_report_data(found, patterns, labels=labels))
        text = _WRITERS[chosen](leaderboard)
        if chosen == "csv":  # It has no place for the notes.
            for note in leaderboard.notes:
                log.info("Note: %s", printable(note))
    if output:
        write_atomically(output, text.encode())
        log.info("Wrote %s.", output)
    else:
        write_out(text)


def _run_and_label(argument: str, runs: Sequence[Run]) -> tuple[str, str]:
    """Split "RUN=LABEL" at the last "=" that follows a path or model name, else the last "="."""
    run, _, label = argument.rpartition("=")
    for start in (argument[:place] for place, sign in enumerate(argument) if sign == "="):
        if start and (Path(start).exists() or start in (found.model.name for found in runs)):
            run, label = start, argument.removeprefix(f"{start}=")
    if not run or not label.strip():
        raise KprobeError(f"Write --label RUN=LABEL, such as runs/old=Baseline, not {argument!r}.")
    return run, label.strip()
