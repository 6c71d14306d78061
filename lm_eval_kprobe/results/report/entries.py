"""Reduces many runs to what a report needs of them, reading each sample once."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import first_true, map_reduce, unique_everseen

from lm_eval_kprobe.common import KprobeError, suggestion
from lm_eval_kprobe.results.format import ModelRecord, TaskRecord, TrainingStep
from lm_eval_kprobe.results.matching import matching_tasks, require_equal_signatures
from lm_eval_kprobe.results.names import is_fit_to_print, task_of, variant
from lm_eval_kprobe.results.notes import cautions, form_warning
from lm_eval_kprobe.results.reference import reference_models
from lm_eval_kprobe.results.store import Run
from lm_eval_kprobe.stats.intervals import value_interval
from lm_eval_kprobe.stats.metrics import LOGP, Metric, Outcome, chance_level, estimate, tabulate
from lm_eval_kprobe.stats.reducers import Table
from lm_eval_kprobe.stats.suite import Skill, Suite, skills_by_task

_TRAINER_FOLDER = re.compile(r"(?:(?P<run>.*)[/\\])?checkpoint-(?P<step>\d+)[/\\]?")
_group = attrgetter("group")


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
        """Return the board that a task's record belongs on."""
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
    headlines: dict[str, Score] = field(default_factory=dict)
    """The score in the headline metric, of the tasks that have one."""
    tables: dict[str, dict[str, Table]] = field(default_factory=dict)
    """For paired tests, the items' values in the headline metric and then in any `logp`."""
    groups: dict[str, dict[str, Score]] = field(default_factory=dict)
    """The headline metric by task, then by relation."""
    skills: dict[str, Skill] = field(default_factory=dict)
    warnings: dict[str, list[str]] = field(default_factory=dict)
    form: dict[str, str] = field(default_factory=dict)
    """The warnings that must stand beside the score. See `form_warning`."""

    @property
    def model(self) -> ModelRecord:
        return next(iter(self.records.values())).model

    @property
    def parameters(self) -> int | None:
        """The model's number of parameters, or None if the run does not record it."""
        count = self.model.parameters or self.run.launch.model_num_parameters
        return count if count and count > 0 else None  # The harness has -1 for unknown.

    @property
    def training(self) -> TrainingStep | None:
        """The step that the callback recorded, or that a name such as checkpoint-500 tells."""
        recorded = next(iter(self.records.values())).training
        if recorded is None and (folder := _TRAINER_FOLDER.fullmatch(self.model.name)):
            return TrainingStep(run=folder["run"] or "Checkpoints", step=int(folder["step"]))
        return recorded


@dataclass(frozen=True)
class ReportData:
    """All the runs of one report."""

    entries: list[Entry]
    tasks: list[str]
    suite: Suite | None
    """The suite whose index and families the report shows."""
    headlines: dict[str, Metric] = field(default_factory=dict)
    """By task, for the tasks that have one."""
    examples: dict[str, dict[str, Outcome]] = field(default_factory=dict)
    """By task, then by relation."""
    items: dict[str, int] = field(default_factory=dict)
    """By task, how many items all of its runs have. The report counts only those."""

    def is_cut(self, entry: Entry, task: str) -> bool:
        """Tell whether some of an entry's items are left out, because other runs lack them."""
        return self.items[task] < entry.records[task].tested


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
    runs = _with_variants(runs)
    tasks = sorted({task for run in runs for task in run.tasks if task_of(task) in named})
    require_equal_signatures(runs, tasks, _signature_to_match)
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
    data = ReportData(entries, tasks, _main_suite(entries))
    for task in tasks:
        having = [entry for entry in entries if task in entry.records]
        shared = _shared_items(having, task)
        for entry in having:
            outcomes = [o for o in entry.run.outcomes(task) if shared is None or o.id in shared]
            _add_scores(entry, task, outcomes, data.suite)
            if task not in data.examples:
                data.items[task] = len(outcomes)
                data.examples[task] = map_reduce(outcomes, _group, reducefunc=best_example)
            if metric := entry.records[task].headline:
                data.headlines[task] = metric
                for observe in observers:
                    observe(entry, task, metric, outcomes)
    return data


def _with_variants(runs: Sequence[Run]) -> Sequence[Run]:
    """Name a task after its editor, as "TASK (rome)", if a model ran it under several editors.

    Each model's runs are then joined into one. Otherwise the runs are returned as they are.
    """
    by_model = map_reduce(runs, lambda run: (run.model.name, run.model.fingerprint)).values()
    varied = {
        task
        for own in by_model
        for task in {task for run in own for task in run.tasks}
        if len({variant(r.tasks[task]) for r in own if task in r.tasks}) > 1
    }
    return [_joined(own, varied) for own in by_model] if varied else runs


def _joined(runs: Sequence[Run], varied: set[str]) -> Run:
    """Merge one model's runs into one, adding the editor to the names of the tasks in `varied`."""
    tasks: dict[str, TaskRecord] = {}
    sources: dict[str, Run] = {}
    for run in runs:
        for task, record in run.tasks.items():
            name = f"{task} ({variant(record)})" if task in varied and variant(record) else task
            if name in tasks and tasks[name].signature != record.signature:
                raise KprobeError(
                    f"{sources[name].file} and {run.file} both hold {name} for one model, with "
                    "other options or items. Leave one out."
                )
            if name not in tasks or len(record.metrics) > len(tasks[name].metrics):
                tasks[name], sources[name] = record, run
    launch = runs[0].launch.model_copy(update={"limit": None})  # each task's record has its own
    tasks = dict(sorted(tasks.items()))
    return Run(runs[0].file, tasks, lambda name: sources[name].outcomes(task_of(name)), launch)


def _signature_to_match(record: TaskRecord) -> dict[str, Any]:
    """Return the task settings that must be equal for runs to appear in the same report."""
    signature = record.readable_signature()
    signature["options"].pop("chat", None)
    if record.edit_count.together <= 1:  # Otherwise each result depends on the other items.
        del signature["items"]
    return signature


def _shared_items(entries: Sequence[Entry], task: str) -> set[str] | None:
    """Return the item ids that all models were tested on, or None if nothing needs cutting."""
    different = {entry.records[task].signature.items: entry.run for entry in entries}.values()
    if len(different) == 1:
        return None
    if shared := set.intersection(*({o.id for o in run.outcomes(task)} for run in different)):
        return shared
    raise KprobeError(
        f"No item of {task} was tested in all of the runs. Repeat them on the same items, or "
        "choose the other tasks with --tasks."
    )


def _add_scores(entry: Entry, task: str, outcomes: Sequence[Outcome], suite: Suite | None) -> None:
    """Compute one model's metrics, per-relation scores and warnings on a task, into `entry`."""
    record = entry.records[task]
    metrics = {metric.name: metric for metric in record.metrics}
    entry.scores[task] = {name: score_of(metric, outcomes) for name, metric in metrics.items()}
    members = suite.index if suite else ()
    entry.skills.update(skills_by_task({task: (record.metrics, outcomes)}, members))
    if warnings := cautions(record, outcomes):
        entry.warnings[task] = warnings
    if warning := form_warning(outcomes):
        entry.form[task] = warning
    if lead := record.headline:
        entry.headlines[task] = entry.scores[task][lead.name]
        tested = [name for name in (lead.name, LOGP) if name in metrics]
        entry.tables[task] = {name: tabulate(metrics[name], outcomes) for name in tested}
        groups = map_reduce(outcomes, _group)
        entry.groups[task] = {name: score_of(lead, own) for name, own in groups.items() if name}


def _main_suite(entries: Sequence[Entry]) -> Suite | None:
    """Choose the suite that the runs cover best. In a tie, prefer one with reference models."""

    def preference(suite: Suite) -> tuple[float, bool]:
        """Return a sort key: the share of the suite that ran, then having reference scores."""
        own = [{t: e.records[t] for t in suite.tasks if t in e.records} for e in entries]
        return sum(map(len, own)) / len(suite.tasks), any(map(reference_models, own))

    recorded = (r.suite for entry in entries for r in entry.records.values() if r.suite)
    suites = unique_everseen(recorded, key=Suite.model_dump_json)
    return max(suites, key=preference, default=None)


def score_of(metric: Metric, outcomes: Sequence[Outcome]) -> Score:
    """Compute a metric with its interval and its chance level."""
    found, chance = estimate(metric, outcomes), chance_level(metric, outcomes)
    return Score(metric.name, found.value, *value_interval(found), found.items, chance)


def best_example(outcomes: Iterable[Outcome]) -> Outcome:
    """Choose an item to show: the one with the shortest question, of those fit to print."""
    # Where people have listed many right answers, the item is a well-known one.
    ranked = sorted(outcomes, key=lambda outcome: (-len(outcome.golds), len(outcome.question)))
    return first_true(ranked, ranked[0], lambda o: is_fit_to_print(o.question, o.gold))


def _default_names(runs: Sequence[Run]) -> list[str]:
    """Name each run after its model. If runs share a model, add a part of the path that differs."""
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
