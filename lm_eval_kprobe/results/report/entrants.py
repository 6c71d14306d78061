"""Reduces many runs to what a report needs of them, reading each sample once."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.results.compare.changes import headline
from lm_eval_kprobe.results.matching import matching_tasks, require_equal_signatures
from lm_eval_kprobe.results.runs import Run
from lm_eval_kprobe.stats.intervals import value_interval
from lm_eval_kprobe.stats.metrics import Metric, estimate, tabulate
from lm_eval_kprobe.stats.outcome import Outcome
from lm_eval_kprobe.stats.reducers import Table


@dataclass(frozen=True)
class Score:
    """A metric's value and 95% interval. The fields are those of the JSON output."""

    metric: str
    value: float
    low: float
    high: float
    items: int


@dataclass(frozen=True, eq=False)
class Entrant:
    name: str
    run: Run
    scores: dict[str, dict[str, Score]] = field(default_factory=dict)
    """By task, then by metric."""
    tables: dict[str, Table] = field(default_factory=dict)
    """By task, the items' values in its headline metric, for paired tests."""


@dataclass(frozen=True)
class Field:
    """All the runs of one report."""

    entrants: list[Entrant]
    tasks: list[str]
    headlines: dict[str, Metric]
    """By task, for the tasks that have one."""


Observer = Callable[[Entrant, str, Metric, Sequence[Outcome]], None]
"""Is shown each run's outcomes of each task that has a headline metric."""


def read_field(runs: Sequence[Run], patterns: Sequence[str], observe: Observer | None) -> Field:
    tasks = matching_tasks(
        patterns, sorted({task for run in runs for task in run.tasks}), "--tasks"
    )
    require_equal_signatures(runs, tasks)
    entrants = [Entrant(name, run) for name, run in zip(_names(runs), runs, strict=True)]
    headlines = {}
    for task in tasks:
        for entrant in (entrant for entrant in entrants if task in entrant.run.tasks):
            outcomes, metrics = entrant.run.outcomes(task), entrant.run.tasks[task].metrics
            entrant.scores[task] = {metric.name: _score(metric, outcomes) for metric in metrics}
            if metric := headline(metrics):
                headlines[task] = metric
                entrant.tables[task] = tabulate(metric, outcomes)
                if observe:
                    observe(entrant, task, metric, outcomes)
    return Field(entrants, tasks, headlines)


def _score(metric: Metric, outcomes: Sequence[Outcome]) -> Score:
    found = estimate(metric, outcomes)
    return Score(metric.name, found.value, *value_interval(found), found.items)


def _names(runs: Sequence[Run]) -> list[str]:
    """Name each run after its model and, where that repeats, after what sets its path apart."""
    files = [run.file.resolve() for run in runs]
    if repeated := [file for file, count in Counter(files).items() if count > 1]:
        raise KprobeError(f"The run {repeated[0]} is named twice. Name each run once.")
    names = []
    for run, file in zip(runs, files, strict=True):
        namesakes = [f for r, f in zip(runs, files, strict=True) if r.model.name == run.model.name]
        parts = Counter(part for namesake in namesakes for part in set(namesake.parts))
        own = next((part for part in file.parts if parts[part] == 1), file)
        names.append(f"{run.model.name} ({own})" if len(namesakes) > 1 else run.model.name)
    return names
