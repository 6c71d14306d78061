"""Reduces many runs to what a report needs of them, reading each sample once."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from more_itertools import map_reduce

from lm_eval_kprobe.common import KprobeError, suggestion
from lm_eval_kprobe.results.format import ModelRecord, TaskRecord
from lm_eval_kprobe.results.matching import matching_tasks, require_equal_signatures
from lm_eval_kprobe.results.names import task_of
from lm_eval_kprobe.results.notes import cautions
from lm_eval_kprobe.results.report.variants import with_variants
from lm_eval_kprobe.results.store import Run
from lm_eval_kprobe.stats.intervals import value_interval
from lm_eval_kprobe.stats.metrics import Metric, Outcome, chance_level, estimate, headline, tabulate
from lm_eval_kprobe.stats.reducers import Table
from lm_eval_kprobe.stats.suite import Skill, Suite, skills_by_task


@dataclass(frozen=True)
class Score:
    """A metric's value and 95% interval. The fields are those of the JSON output."""

    metric: str
    value: float
    low: float
    high: float
    items: int
    chance: float


class BoardKey(NamedTuple):
    """How a model was asked. Models that were asked in the same way are ranked on one board."""

    kind: str
    chat: bool

    @classmethod
    def of(cls, record: TaskRecord) -> "BoardKey":
        kind = record.model.kind
        return cls(kind, kind != "generative" and bool(record.signature.options.get("chat")))


@dataclass(frozen=True, eq=False)
class Entry:
    """One model on one board: a run, or a part of it. The dictionaries are keyed by task."""

    name: str
    run: Run
    board_key: BoardKey
    records: dict[str, TaskRecord]
    scores: dict[str, dict[str, Score]] = field(default_factory=dict)
    """By task, then by metric."""
    tables: dict[str, Table] = field(default_factory=dict)
    """The items' values in the headline metric, for paired tests."""
    skills: dict[str, Skill] = field(default_factory=dict)
    warnings: dict[str, list[str]] = field(default_factory=dict)

    @property
    def model(self) -> ModelRecord:
        return next(iter(self.records.values())).model

    @property
    def parameters(self) -> int | None:
        count = self.model.parameters or self.run.launch.model_num_parameters
        return count if count and count > 0 else None  # The harness has -1 for unknown.

    @property
    def is_partial(self) -> bool:
        return any(record.partial for record in self.records.values())


@dataclass(frozen=True)
class ReportData:
    """All the runs of one report."""

    entries: list[Entry]
    tasks: list[str]
    headlines: dict[str, Metric]
    """By task, for the tasks that have one."""
    examples: dict[str, dict[str, Outcome]]
    """By task and then by relation, the item with the shortest question."""
    suite: Suite | None
    """The suite whose index and families the report shows."""


Observer = Callable[[Entry, str, Metric, Sequence[Outcome]], None]
"""Is shown each run's outcomes of each task that has a headline metric."""


def read_report_data(
    runs: Sequence[Run],
    patterns: Sequence[str],
    observers: Sequence[Observer] = (),
    labels: Mapping[str, str] | None = None,
) -> ReportData:
    """Score the runs' tasks that match the patterns, or that belong to a suite of that name.

    `labels` renames runs, each of which is given by its model's name or by its folder.
    """
    records = [pair for run in runs for pair in run.tasks.items()]
    suites = map_reduce(records, lambda pair: pair[1].suite and pair[1].suite.name, itemgetter(0))
    patterns = [task for pattern in patterns for task in suites.get(pattern, [pattern])]
    named = matching_tasks(patterns, sorted(dict(records)), "--tasks")
    runs = with_variants(runs)
    tasks = sorted({task for run in runs for task in run.tasks if task_of(task) in named})
    require_equal_signatures(runs, tasks, free_options=["chat"])
    entries = [
        Entry(name, run, board_key, dict(records))
        for name, run in zip(_labelled_names(runs, labels or {}), runs, strict=True)
        for board_key, records in map_reduce(
            (pair for pair in run.tasks.items() if pair[0] in tasks),
            lambda pair: BoardKey.of(pair[1]),
        ).items()
    ]
    if absent := [run.file for run in runs if not run.tasks.keys() & tasks]:
        raise KprobeError(f"{absent[0]} has none of the tasks that --tasks names. Leave it out.")
    suite = _main_suite(entries)
    found = ReportData(entries, tasks, headlines={}, examples={}, suite=suite)
    for task in tasks:
        for entry in (entry for entry in entries if task in entry.records):
            outcomes, metrics = entry.run.outcomes(task), entry.records[task].metrics
            entry.scores[task] = {metric.name: score_of(metric, outcomes) for metric in metrics}
            if warnings := cautions(entry.records[task], outcomes):
                entry.warnings[task] = warnings
            members = suite.index if suite else ()
            entry.skills.update(skills_by_task({task: (metrics, outcomes)}, members))
            if task not in found.examples:
                found.examples[task] = _shortest_by_group(outcomes)
            if metric := headline(metrics):
                found.headlines[task] = metric
                entry.tables[task] = tabulate(metric, outcomes)
                for observe in observers:
                    observe(entry, task, metric, outcomes)
    return found


def _main_suite(entries: Sequence[Entry]) -> Suite | None:
    """Choose, of the suites that the runs record, the one that they cover most completely."""

    def coverage(suite: Suite) -> float:
        return sum(task in e.records for e in entries for task in suite.tasks) / len(suite.tasks)

    suites = (r.suite for entry in entries for r in entry.records.values() if r.suite)
    return max(suites, key=coverage, default=None)


def score_of(metric: Metric, outcomes: Sequence[Outcome]) -> Score:
    """Compute a metric with its interval and its chance level."""
    found, chance = estimate(metric, outcomes), chance_level(metric, outcomes)
    return Score(metric.name, found.value, *value_interval(found), found.items, chance)


def _shortest_by_group(outcomes: Sequence[Outcome]) -> dict[str, Outcome]:
    groups = map_reduce(outcomes, lambda outcome: outcome.group)
    return {group: min(own, key=lambda o: len(o.question)) for group, own in groups.items()}


def _default_names(runs: Sequence[Run]) -> list[str]:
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


def _labelled_names(runs: Sequence[Run], labels: Mapping[str, str]) -> list[str]:
    """Return each run's name in the report: the user's label, or else its default name."""
    names = _default_names(runs)
    labelled = list(names)
    for key, label in labels.items():
        places = [place for place, name in enumerate(names) if name == key] or [
            place
            for place, run in enumerate(runs)
            if run.file.resolve().is_relative_to(Path(key).resolve())
        ]
        if len(places) != 1:
            raise KprobeError(
                f"The label {label!r} is for {key!r}, which is the name or the folder of "
                f"{len(places)} runs, and must be that of one. {suggestion(key, names)}"
            )
        labelled[places[0]] = label
    if repeated := [name for name, count in Counter(labelled).items() if count > 1]:
        raise KprobeError(f"Two runs would be called {repeated[0]!r}. Give each its own label.")
    return labelled
