"""The report: one HTML file that holds its own styles, script and data."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib.metadata import version
from typing import TypeVar

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from lm_eval_kprobe.common import shipped_folder
from lm_eval_kprobe.results.report import panels
from lm_eval_kprobe.results.report.entrants import read_field
from lm_eval_kprobe.results.report.leaderboard import rank_models
from lm_eval_kprobe.results.report.mistakes import COMPACT_JSON, Mistakes
from lm_eval_kprobe.results.runs import Run
from lm_eval_kprobe.results.text import number

T = TypeVar("T")


def report_page(runs: Sequence[Run], patterns: Sequence[str]) -> str:
    mistakes = Mistakes()
    field = read_field(runs, patterns, mistakes.add)
    leaderboard = rank_models(field)
    # Every part of the page lists the models in the leaderboard's order.
    names = [row.model for board in leaderboard.boards for row in board.rows]
    entrants = sorted(field.entrants, key=lambda entrant: names.index(entrant.name))
    template = _environment().get_template("page.html")
    return template.render(
        version=version("lm-eval-kprobe"),
        leaderboard=leaderboard,
        models=names,
        tasks=field.tasks,
        heat_maps=_by_task(
            field.headlines, lambda task: panels.heat_map(entrants, task, field.headlines[task])
        ),
        ensembles=_by_task(field.tasks, partial(panels.ensemble_steps, entrants)),
        prompts=_by_task(field.tasks, partial(panels.best_prompts, entrants)),
        editors=panels.editor_points(entrants),
        mistakes=mistakes.rows(entrants),
        all_mistakes=len(mistakes),
    )


def _by_task(tasks: Iterable[str], build: Callable[[str], T | None]) -> dict[str, T]:
    return {task: panel for task in tasks if (panel := build(task))}


def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(shipped_folder("templates") / "report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = COMPACT_JSON
    environment.filters["percent"] = lambda share: number(100 * share, ".1f")
    environment.filters["thousands"] = "{:,}".format
    # NaN is the one value that differs from itself.
    environment.tests["known"] = lambda value: value is not None and value == value
    return environment
