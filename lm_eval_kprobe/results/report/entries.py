"""Reduces many runs to what a report needs of them, reading each sample once."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from more_itertools import map_reduce

from lm_eval_kprobe.common import KprobeError, suggestion
from lm_eval_kprobe.results.format import ModelRecord, TaskRecord
from lm_eval_kprobe.results.matching import matching_tasks, require_equal_signatures
from lm_eval_kprobe.results.notes import cautions
from lm_eval_kprobe.results.report.variants import task_of, with_variants
from lm_eval_kprobe.results.store import Run
from lm_eval_kprobe.stats.intervals import value_interval
from lm_eval_kprobe.stats.metrics import Metric, Outcome, chance_level, estimate, headline, tabulate
from lm_eval_kprobe.stats.reducers import Table
from lm_eval_kprobe.stats.suite import Skill, skills_by_task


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
    """Models that were asked in the same way, and so share a board."""

    kind: str
    chat: bool

    @classmethod
    def of(cls, record: TaskRecord) -> "BoardKey":
        kind = record.model.kind
        return cls(kind, kind != "generative" and bool(record.signature.options.get("chat")))


@dataclass(frozen=True, eq=False)
class Entry:
    """A run, or that part of it which belongs to one board_key. Its dictionaries are by task."""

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


Observer = Callable[[Entry, str, Metric, Sequence[Outcome]], None]
"""Is shown each run's outcomes of each task that has a headline metric."""


def read_report_data(
    runs: Sequence[Run],
    patterns: Sequence[str],
    observers: Sequence[Observer] = (),
    labels: Mapping[str, str] | None = None,
) -> ReportData:
    """`labels` rename runs, which they know by their model's name or by their folder."""
    named = matching_tasks(patterns, sorted({t for run in runs for t in run.tasks}), "--tasks")
    runs = with_variants(runs)
    tasks = sorted({task for run in runs for task in run.tasks if task_of(task) in named})
    require_equal_signatures(runs, tasks, free_options=["chat"])
    entries = [
        Entry(name, run, board_key, dict(records))
        for name, run in zip(_labelled(_names(runs), runs, labels or {}), runs, strict=True)
        for board_key, records in map_reduce(
            (entry for entry in run.tasks.items() if entry[0] in tasks),
            lambda entry: BoardKey.of(entry[1]),
        ).items()
    ]
    if absent := [run.file for run in runs if not run.tasks.keys() & tasks]:
        raise KprobeError(f"{absent[0]} has none of the tasks that --tasks names. Leave it out.")
    found = ReportData(entries, tasks, headlines={}, examples={})
    for task in tasks:
        for entry in (entry for entry in entries if task in entry.records):
            outcomes, metrics = entry.run.outcomes(task), entry.records[task].metrics
            _summarise(entry, task, outcomes)
            if task not in found.examples:
                found.examples[task] = _examples(outcomes)
            if metric := headline(metrics):
                found.headlines[task] = metric
                entry.tables[task] = tabulate(metric, outcomes)
                for observe in observers:
                    observe(entry, task, metric, outcomes)
    return found


def _summarise(entry: Entry, task: str, outcomes: Sequence[Outcome]) -> None:
    record = entry.records[task]
    entry.scores[task] = {metric.name: score_of(metric, outcomes) for metric in record.metrics}
    if warnings := cautions(record, outcomes):
        entry.warnings[task] = warnings
    entry.skills.update(skills_by_task({task: (record.metrics, outcomes)}))


def score_of(metric: Metric, outcomes: Sequence[Outcome]) -> Score:
    found, chance = estimate(metric, outcomes), chance_level(metric, outcomes)
    return Score(metric.name, found.value, *value_interval(found), found.items, chance)


def _examples(outcomes: Sequence[Outcome]) -> dict[str, Outcome]:
    groups = map_reduce(outcomes, lambda outcome: outcome.group)
    return {group: min(own, key=lambda o: len(o.question)) for group, own in groups.items()}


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


def _labelled(names: Sequence[str], runs: Sequence[Run], labels: Mapping[str, str]) -> list[str]:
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
