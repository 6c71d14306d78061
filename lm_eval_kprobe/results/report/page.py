"""The report: one HTML file that holds its own styles, script and data."""

import math
from collections.abc import Mapping, Sequence
from importlib.metadata import version

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from lm_eval_kprobe.common import shipped_folder
from lm_eval_kprobe.results import names
from lm_eval_kprobe.results.reference import PUBLISHED_CAVEAT
from lm_eval_kprobe.results.report import panels
from lm_eval_kprobe.results.report.curves import training_curves
from lm_eval_kprobe.results.report.entries import read_report_data
from lm_eval_kprobe.results.report.leaderboard import rank_models
from lm_eval_kprobe.results.report.mistakes import COMPACT_JSON, Mistakes
from lm_eval_kprobe.results.store import Run
from lm_eval_kprobe.results.text import number

DEFAULT_TITLE = "What the models know"
_MAGNITUDES = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"), (1, ""))


def report_page(
    runs: Sequence[Run],
    patterns: Sequence[str],
    title: str = DEFAULT_TITLE,
    labels: Mapping[str, str] | None = None,
) -> str:
    """Return the HTML page for the runs' tasks that match the patterns."""
    mistakes, difficulty = Mistakes(), panels.Difficulty()
    data = read_report_data(runs, patterns, [mistakes.add, difficulty.add], labels)
    leaderboard = rank_models(data)
    # Every part of the page lists the models in the leaderboard's order.
    order = [(b.kind, b.chat, row.model) for b in leaderboard.boards for row in b.listed]
    entries = sorted(data.entries, key=lambda e: order.index((*e.board_key, e.name)))
    models = list(dict.fromkeys(entry.name for entry in entries))
    cards, wrong = panels.task_cards(data, entries), mistakes.rows(models)
    editors = panels.editor_points(entries)

    environment = _jinja_environment()
    environment.globals["labels"] = set((labels or {}).values())  # imported macros need it too
    return environment.get_template("page.html").render(
        title=title,
        published_caveat=PUBLISHED_CAVEAT,
        version=version("lm-eval-kprobe"),
        leaderboard=leaderboard,
        models=models,
        cards=cards,
        title_of=lambda task: cards[task].about.title,
        trainings=list(training_curves(data)),
        families=panels.by_family(cards, data.suite),
        editors=editors,
        score_by_edits=panels.score_by_edits(editors),
        difficulty={task: chart for task in cards if (chart := difficulty.chart(task))},
        mistakes={task: wrong[task] for task in cards if task in wrong},
        all_mistakes=len(mistakes),
        relation_names={g: names.relation_name(g) for own in data.examples.values() for g in own},
        runs=sorted(leaderboard.runs, key=lambda run: models.index(run.model)),
    )


def _magnitude(count: float) -> str:
    """Write 124,439,808 as 124M."""
    rounded = float(f"{count:.3g}")
    return next(f"{rounded / unit:g}{mark}" for unit, mark in _MAGNITUDES if rounded >= unit)


def _jinja_environment() -> Environment:
    """Set up the page's templates, with escaping, filters and helper functions."""
    environment = Environment(
        loader=FileSystemLoader(shipped_folder("templates") / "report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = COMPACT_JSON
    environment.filters |= {
        "decimal": lambda value, places=3: number(value, f"z.{places}f").replace("-", "\u2212"),
        "thousands": "{:,}".format,
        "magnitude": _magnitude,
        "log10": math.log10,
        "about_family": names.about_family,
        "relation_name": names.relation_name,
    }
    environment.globals["about_board"] = names.about_board
    environment.tests["known"] = lambda value: value is not None and not math.isnan(value)
    return environment
