"""`kprobe compare`: is the candidate worse than the baseline, and where?"""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, NoReturn

import typer
from rich.console import Console

from lm_eval_kprobe.cli.arguments import Tasks, write_out
from lm_eval_kprobe.cli.output import plain_console, table
from lm_eval_kprobe.common import KprobeError, task_patterns
from lm_eval_kprobe.results.compare.comparison import Comparison, compare_runs, compare_tasks
from lm_eval_kprobe.results.compare.comparison_text import as_markdown, details, statistics, tally
from lm_eval_kprobe.results.compare.policy import chosen_policy
from lm_eval_kprobe.results.compare.summary import summarised
from lm_eval_kprobe.results.store import read_run
from lm_eval_kprobe.results.text import Block, printable, versioned_json

_EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}
_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
_LOG_WIDTH = 160
_ROOMY_WIDTH = 125

Tolerance = Annotated[
    float | None, typer.Option(help="How much worse a headline metric may be: 0.02 is two points.")
]
MinGain = Annotated[
    float | None,
    typer.Option(
        help="How much better a headline metric must be: 0.3 is 30 points. If some tasks ask "
        "about your own files, it applies only to those."
    ),
]
PolicyFile = Annotated[
    Path | None, typer.Option(help="A TOML file of rules for each task and metric.")
]
Examples = Annotated[int, typer.Option(min=0, help="Lost and gained items per task.")]
Format = Annotated[
    Literal["table", "json", "markdown"],
    typer.Option("--format", help="For a terminal, a program or a pull request."),
]


def compare(
    baseline: Annotated[Path, typer.Argument(help="A run's folder, or its results file.")],
    candidate: Annotated[
        Path | None, typer.Argument(help="The run to check against it. Optional with --pair.")
    ] = None,
    tolerance: Tolerance = None,
    min_gain: MinGain = None,
    policy: PolicyFile = None,
    tasks: Tasks = "*",
    pair: Annotated[
        str | None,
        typer.Option(help="Compare two tasks with the same items, such as two editors: A,B."),
    ] = None,
    examples: Examples = 3,
    output_format: Format = "table",
) -> None:
    """Compare two runs item by item, and tell whether the candidate may replace the baseline.

    Exits with 0 (pass), 1 (fail), 2 (cannot be compared) or 3 (inconclusive).
    """
    if pair is None and candidate is None:
        raise KprobeError("Name the candidate's run too, or two tasks of this one with --pair A,B.")
    if pair is not None and tasks != "*":
        raise KprobeError("--pair names the tasks to compare. Leave out --tasks.")
    rules = chosen_policy(policy, tolerance, min_gain)
    runs = read_run(baseline), read_run(candidate or baseline)
    if pair is None:
        announce(compare_runs(*runs, rules, task_patterns(tasks), examples), output_format)
    announce(compare_tasks(*runs, rules, task_patterns(pair), examples), output_format)


def announce(comparison: Comparison, output_format: str) -> NoReturn:
    """Print the comparison, and exit with its verdict's code."""
    render = {"table": _for_terminal, "json": versioned_json, "markdown": as_markdown}
    write_out(render[output_format](summarised(comparison)))
    raise typer.Exit(_EXIT_CODES[comparison.verdict])


def _for_terminal(comparison: Comparison) -> str:
    """Render the comparison as text, with the verdict first, and again as the last line."""
    # A log has no width, and the 80 columns that Rich assumes would fold the tables.
    console = plain_console(width=None if sys.stdout.isatty() else _LOG_WIDTH)
    style = f"bold {_COLOURS[comparison.verdict]}"
    verdict, *reasons = comparison.summary
    with console.capture() as captured:
        console.print(verdict, style=style, soft_wrap=True)
        for line in (comparison.models_line, "", *(f"- {r}" for r in reasons), ""):
            console.print(printable(line), soft_wrap=True)
        if comparison.tasks:
            _print_section(console, "Statistics", statistics(comparison))
            for task in comparison.tasks:
                _print_section(console, task.task, details(task))
            console.print(tally(comparison), style=style)
    return "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def _print_section(console: Console, title: str, blocks: Iterable[Block]) -> None:
    """Print a bold title, and under it paragraphs and tables with blank lines around the tables."""
    console.print(printable(f"== {title} =="), style="bold")
    after_table = False
    for block in blocks:
        if isinstance(block, str):
            console.print("\n" * after_table, printable(block), sep="", soft_wrap=True)
        else:
            grid = table(block.headers, [list(map(printable, row)) for row in block.rows])
            if console.width < _ROOMY_WIDTH:
                grid.padding = 0
            console.line()
            console.print(grid)
        after_table = not isinstance(block, str)
    console.line()
