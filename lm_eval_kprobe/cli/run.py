"""`kprobe run`: how good is a model, beside models that people know?"""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from lm_eval_kprobe.cli.arguments import ModelArgs, TaskOptions, parse_options, write_out
from lm_eval_kprobe.common import KprobeError, log, task_patterns
from lm_eval_kprobe.data.cache import make_writable_folder
from lm_eval_kprobe.results.result import Results
from lm_eval_kprobe.results.summary import RunSummary, summarise_run, summary_blocks
from lm_eval_kprobe.results.text import printable, versioned_json

_BAR = "Scoring {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"


def run(
    model: Annotated[
        str, typer.Argument(help="A name on the Hub, a folder, or BACKEND:NAME,KEY=VALUE,...")
    ],
    tasks: Annotated[
        str, typer.Option(help="Suites, tasks, tags, globs or YAMLs, with commas between.")
    ] = "kprobe-core",
    options: TaskOptions = "{}",
    model_args: ModelArgs = "",
    output_format: Annotated[
        Literal["table", "json"],
        typer.Option("--format", help="A table to read, or JSON for a program."),
    ] = "table",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder in which to keep the run, for a report."),
    ] = None,
) -> None:
    """Measure what a model knows, and place it among known models.

    If the run is stopped, the same command goes on where it stopped.
    """
    run_options = parse_options(options)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise KprobeError("kprobe run is one process. To use several, start lm_eval instead.")
    if output:
        make_writable_folder(output)
        if any(output.glob("results_*.json")):
            log.warning("%s holds a run already. Both are kept, so name each by its file.", output)
    # Backends print as they load, and standard output is the summary's.
    with redirect_stdout(sys.stderr):
        results = _load_model_and_run_tasks(model, model_args, task_patterns(tasks), run_options)
    if output:
        log.info("The run is in %s.", results.save(output))
    summary = summarise_run(results)
    write_out(versioned_json(summary) if output_format == "json" else _for_terminal(summary))


def _load_model_and_run_tasks(
    model: str, model_args: str, tasks: list[str], options: dict[str, object]
) -> Results:
    from huggingface_hub.utils.tqdm import enable_progress_bars
    from tqdm.contrib.logging import tqdm_logging_redirect
    from transformers.utils.logging import disable_progress_bar

    from lm_eval_kprobe.harness.adapters import runner_for
    from lm_eval_kprobe.harness.catalog import find_tasks
    from lm_eval_kprobe.harness.loading import NamedModel
    from lm_eval_kprobe.running.outcome_cache import open_store
    from lm_eval_kprobe.running.plan import LoadedTask

    disable_progress_bar()
    enable_progress_bars()  # a download may take long, and keeps its bar
    named = NamedModel.parse(model, model_args)
    plans = [LoadedTask(definition).plan() for definition in find_tasks(tasks, options)]
    with open_store() as store:
        runner = runner_for(named.load(), store)
        with tqdm_logging_redirect(total=1, bar_format=_BAR, loggers=[log], leave=False) as bar:
            # Rounding can take the sum of the shares past 1, of which tqdm would warn.
            results = Results(runner.run(plans, lambda share: bar.update(min(share, 1 - bar.n))))
    for result in results.values():
        result.record.run_options = options
    return results


def _for_terminal(summary: RunSummary) -> str:
    """Render the run's summary as plain text and tables, without wrapping lines."""
    lines = []
    for block in summary_blocks(summary):
        if isinstance(block, str):
            lines.append(printable(block))
        else:
            lines += [""] * bool(lines[-1]) + [block.tabulated("plain"), ""]
    return "\n".join(lines) + "\n"
