"""The short summary of one run: how good is the model, beside models that people know?"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lm_eval_kprobe.results.notes import cautions, form_label
from lm_eval_kprobe.results.reference import (
    PUBLISHED_CAVEAT,
    published_scores,
    reference_models,
    tasks_asked_otherwise,
)
from lm_eval_kprobe.results.result import Result, Results
from lm_eval_kprobe.results.text import Block, Grid, number
from lm_eval_kprobe.stats.intervals import value_interval
from lm_eval_kprobe.stats.metrics import SKILL, Estimate, chance_level
from lm_eval_kprobe.stats.suite import mean_interval

# With these, and the notes, the summary has at most 25 lines.
_MOST_ROWS = 11
_MOST_WARNINGS = 2


@dataclass(frozen=True)
class KnownScore:
    """What a known model scores."""

    model: str
    value: float


@dataclass(frozen=True)
class PlacedScore:
    """A value with its 95% interval, and the known models just below and just above it."""

    value: float
    stderr: float
    low: float
    high: float
    items: int
    below: KnownScore | None
    above: KnownScore | None


@dataclass(frozen=True)
class TaskSummary:
    """One task's metrics. The neighbours of its headline metric are published values, if any."""

    headline: str
    """The first metric, if the task has no headline."""
    label: str
    chance: float
    metrics: dict[str, PlacedScore]
    counts: dict[str, int]
    form: str | None
    """A few words, such as "31% no reply", if the score is low by the form of the replies."""
    warnings: list[str]


@dataclass(frozen=True)
class RunSummary:
    """The fields, here and above, are those of the JSON output."""

    model: str
    kind: str
    suite: str | None
    index: PlacedScore | None
    families: dict[str, PlacedScore]
    tasks: dict[str, TaskSummary]
    other_tasks: list[str]
    """The tasks that the index does not stand for."""
    asked_otherwise: list[str]
    """The tasks that the known models have too, but under another signature."""


def summarise_run(results: Results) -> RunSummary:
    """Build what `kprobe run` prints: overall and per-task scores, beside known models'."""
    run = results.as_run("")
    summaries = results.summaries
    suite = max(summaries, key=lambda name: len(summaries[name]), default=None)
    means = summaries[suite] if suite else {}
    in_suite = {task: r for task, r in run.tasks.items() if r.suite and r.suite.name == suite}
    known = [model for model in reference_models(in_suite) if model.name != run.model.name]

    def placed(part: str) -> PlacedScore:
        """Return a task family's or the overall score, with the known models next to it."""
        theirs = {m.name: m.index if part == "index" else m.families.get(part) for m in known}
        values = {name: found.value for name, found in theirs.items() if found}
        return _placed(means[part], mean_interval(means[part]), values)

    return RunSummary(
        model=run.model.name,
        kind=run.model.kind,
        suite=suite,
        index=placed("index") if "index" in means else None,
        families={family: placed(family) for family in means if family != "index"},
        tasks={task: _summarise_task(result) for task, result in results.items()},
        other_tasks=[task for task in results if "index" not in means or task not in in_suite],
        asked_otherwise=tasks_asked_otherwise(run.tasks),
    )


def _summarise_task(result: Result) -> TaskSummary:
    """Summarise a task's metrics and warnings, with the published scores nearest its headline."""
    record = result.record
    lead = record.headline or record.metrics[0]
    published = {lead.name: published_scores(result.task, record)}
    return TaskSummary(
        headline=lead.name,
        label=lead.label,
        chance=chance_level(lead, result.outcomes),
        metrics={
            name: _placed(found, value_interval(found), published.get(name, {}))
            for name, found in result.metrics.items()
        },
        counts=record.counts,
        form=form_label(result.outcomes),
        warnings=cautions(record, result.outcomes),
    )


def _placed(
    found: Estimate, interval: tuple[float, float], known: Mapping[str, float]
) -> PlacedScore:
    """Return an estimate with its interval and the nearest `known` scores below and above it."""
    ranked = [KnownScore(model, known[model]) for model in sorted(known, key=known.__getitem__)]
    below = next((other for other in reversed(ranked) if other.value <= found.value), None)
    above = next((other for other in ranked if other.value > found.value), None)
    return PlacedScore(found.value, found.stderr, *interval, found.items, below, above)


def summary_blocks(summary: RunSummary) -> Iterator[Block]:
    """Yield the summary's tables and sentences."""
    means = ({"index": summary.index} if summary.index else {}) | summary.families
    means = dict(list(means.items())[:_MOST_ROWS])
    yield f"{summary.model} on {summary.suite}" if summary.index else summary.model
    if means:
        yield _table_of_means(means)
    listed = summary.other_tasks[: _MOST_ROWS - len(means)]
    if listed:
        yield _table_of_tasks({name: summary.tasks[name] for name in listed})
    if unlisted := len(summary.other_tasks) - len(listed):
        yield f"{unlisted} more tasks are in --format json."
    yield from _notes(summary, means)


def _table_of_means(means: Mapping[str, PlacedScore]) -> Grid:
    """Tabulate the overall and task-family scores, with intervals and nearest known models."""
    has_neighbours = any(mean.below or mean.above for mean in means.values())
    columns = slice(None if has_neighbours else 3)
    rows = [
        (name.capitalize(), *_value_cells(mean), _known(mean.below), _known(mean.above))[columns]
        for name, mean in means.items()
    ]
    return Grid(("", "Skill", "95% interval", "Next lower", "Next higher")[columns], rows)


def _table_of_tasks(tasks: Mapping[str, TaskSummary]) -> Grid:
    """Return a table with a row of scores per task, without the columns that are all empty."""
    rows = [_task_row(name, task) for name, task in tasks.items()]
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    return Grid(headers, [[row[header] for header in headers] for row in rows])


def _task_row(name: str, task: TaskSummary) -> dict[str, str]:
    """Return a task's cells by their headers. A cell is empty if the task has no such value."""
    score, interval = _value_cells(task.metrics[task.headline])
    values = {metric: number(found.value, "z.2f") for metric, found in task.metrics.items()}
    return {
        "Task": name,
        "Measure": task.label,
        "Score": score,
        "95% interval": interval,
        "Wrong": values.get("wrong", ""),
        "Declined": values.get("declined", ""),
        "Guessing": "" if math.isnan(task.chance) else f"{task.chance:.2f}",
        "Skill": values.get(SKILL, ""),
        "Note": task.form or "",
    }


def _value_cells(score: PlacedScore) -> tuple[str, str]:
    """Format a score as two table cells: its value, and its interval as "LOW to HIGH"."""
    interval = "n/a" if math.isnan(score.low) else f"{score.low:z.2f} to {score.high:z.2f}"
    return number(score.value, "z.2f"), interval


def _known(score: KnownScore | None) -> str:
    """Format a reference model's score as "gpt2 (0.12)", or return "-" for None."""
    return f"{score.model.rpartition('/')[2]} ({score.value:.2f})" if score else "-"


def _notes(summary: RunSummary, means: Mapping[str, PlacedScore]) -> Iterator[str]:
    """Yield the summary's footnotes: how to read the scores, published values, and warnings."""
    scale = "A skill of 0 is guessing, and 1 is perfect."
    yield f"{scale} The index is a weighted mean of the families." if summary.index else scale
    if changed := ", ".join(summary.asked_otherwise):
        yield f"Known models are left out where options changed {changed}."
    elif summary.kind != "causal" and any(mean.below or mean.above for mean in means.values()):
        yield f"The known models are causal. This one is {summary.kind}, and was asked differently."
    for task in summary.tasks.values():
        if (score := task.metrics[task.headline]).below or score.above:
            sides = {"lower": score.below, "higher": score.above}
            nearest = [
                f"{_known(other)} is the next {side}" for side, other in sides.items() if other
            ]
            yield (
                f"Its {task.label} on BEAR's facts is {score.value:.2f}. Among published values, "
                f"{' and '.join(nearest)}."
            )
            yield PUBLISHED_CAVEAT
    warnings = [f"{name}: {text}" for name, task in summary.tasks.items() for text in task.warnings]
    yield from warnings[:_MOST_WARNINGS]
    if warnings[_MOST_WARNINGS:]:
        yield f"{len(warnings) - _MOST_WARNINGS} more warnings are in --format json."
