"""The data behind the report's task cards, charts, heat maps and tables of prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
from more_itertools import map_reduce

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.results.format import BATCH_OPTIONS, TaskRecord
from lm_eval_kprobe.results.names import about_task, example_of
from lm_eval_kprobe.results.report.entries import Entry, ReportData, Score, best_example, score_of
from lm_eval_kprobe.results.report.ranking import leaders
from lm_eval_kprobe.stats.metrics import Metric, Outcome
from lm_eval_kprobe.stats.suite import Suite, task_of_member

_EDITING_METRICS = {"es", "ps", "ns", "score"}
_ENSEMBLE_STEPS = {
    "acc_manual": "manual",
    "acc_top1": "top 1",
    "acc_top3": "top 3",
    "acc_top5": "top 5",
    "acc": "optimised",
    "acc_oracle": "oracle",
}


@dataclass(frozen=True)
class RelationRow:
    """One relation of a task, with an example and each model's score in it."""

    relation: str
    example: str
    items: int
    values: list[float]


class Card:
    """The data for one task's section of the HTML report: scores, warnings and best models."""

    def __init__(self, data: ReportData, task: str, entries: Sequence[Entry]) -> None:
        self.task, self.headline, self.tested = task, data.headlines.get(task), data.items[task]
        self.entries = entries = [entry for entry in entries if task in entry.records]
        self._examples = data.examples[task]
        records = [entry.records[task] for entry in entries]
        self.about = about_task(task, records[0], best_example(self._examples.values()))
        self.metrics = list({m.name: m for record in records for m in record.metrics}.values())
        """All that any run has."""
        self.skill_basis = next((m.skill_of for m in self.metrics if m.skill_of), None)
        """The metric that `skill` is computed from. It is the headline in most tasks."""
        self.warnings = [(e.name, text) for e in entries for text in e.warnings.get(task, ())]
        """Each with the name of its model."""
        first_board = entries[0].board_key
        self.rivals = [e for e in entries if e.board_key == first_board and task in e.skills]
        """The entries of the first board that have a skill in this task."""
        self.leaders = leaders(self.rivals, {task: 1.0}) if self.rivals else []
        """The best of the rivals and those that it does not beat. Empty if all may be guessing."""

    @cached_property
    def relations(self) -> list[RelationRow]:
        """The heat map's rows: each relation's score under each model, the highest scores first."""
        rows = []
        for relation, item in self._examples.items():
            if relation and self.headline and self.about.group:
                scores = [entry.groups[self.task][relation] for entry in self.entries]
                items, values = max(s.items for s in scores), [s.value for s in scores]
                rows.append(RelationRow(relation, example_of(item), items, values))
        return sorted(rows, key=lambda row: -np.nansum(row.values))

    @cached_property
    def ensemble_steps(self) -> dict[str, dict[str, Score]]:
        """Each model's accuracy with the manual prompt, the best 1, 3 and 5, weights and oracle."""
        return {
            entry.name: {label: scores[metric] for metric, label in _ENSEMBLE_STEPS.items()}
            for entry in self.entries
            if (scores := entry.scores[self.task]).keys() >= _ENSEMBLE_STEPS.keys()
        }

    @cached_property
    def fitted_prompts(self) -> list[tuple[str, str, list[dict[str, Any]]]]:
        """The relation, the model and the prompts, best first, of each ensemble that was fitted."""
        fitted = [
            (relation, entry.name, prompts)
            for entry in self.entries
            for relation, fit in entry.records[self.task].fits.items()
            # Wordings that nothing was fitted to are plain strings.
            if (prompts := fit.get("prompts")) and isinstance(prompts[0], dict)
        ]
        return sorted(fitted, key=itemgetter(0))


def task_cards(data: ReportData, entries: Sequence[Entry]) -> dict[str, Card]:
    """Build the HTML report's section for each task, with the suite's tasks first."""
    first = map(task_of_member, data.suite.index if data.suite else ())
    tasks = [task for task in dict.fromkeys([*first, *data.tasks]) if task in data.tasks]
    return {task: Card(data, task, entries) for task in tasks}


def by_family(cards: dict[str, Card], suite: Suite | None) -> dict[str, list[Card]]:
    """Group the report's task sections by task family. Tasks in no family go under ""."""
    families = suite.families if suite else {}
    # Backwards, so that a task of several families goes under the first.
    family_of = {task_of_member(m): f for f in reversed(families) for m in families[f]}
    return map_reduce(cards.values(), lambda card: family_of.get(card.task, ""))


@dataclass(frozen=True)
class Line:
    """Scores between 0 and 1, by the label of their place on the x axis."""

    label: str
    model: str
    points: dict[str, Score]


@dataclass(frozen=True)
class Chart:
    """Lines of scores over one x axis."""

    places: dict[str, float]
    """Where each label lies on the x axis, from 0 to 1."""
    lines: list[Line]


@dataclass(frozen=True)
class EditorPoint:
    """One model's scores under one editor."""

    task: str
    model: str
    record: TaskRecord
    scores: dict[str, Score]

    @property
    def is_edited(self) -> bool:
        """Whether an editor was at work, and the point is not just for reference."""
        return self.record.editor != "none"

    def series(self) -> tuple[str, str, str, str]:
        """Return what is equal for points that differ only in the number of edits.

        That is the model, the editor, the part of the data set and a hash of all other settings.
        """
        signature = self.record.signature
        # PROMPT signs its encoder only with many edits.
        left_out = {"options": {"editor", *BATCH_OPTIONS}, "inputs": {"encoder"}}
        settings = digest(signature.model_dump(include={"setup", *left_out}, exclude=left_out))
        editor = self.record.editor or signature.probe
        return self.model, editor, signature.setup.get("part", ""), settings


def editor_points(entries: Sequence[Entry]) -> list[EditorPoint]:
    """Collect each model's scores under each editor, for a chart. Empty if no editor was run."""
    points = [
        EditorPoint(task, entry.name, record, entry.scores[task])
        for entry in entries
        for task, record in entry.records.items()
        if entry.scores[task].keys() >= _EDITING_METRICS
    ]
    return points if any(point.is_edited for point in points) else []


def score_by_edits(points: Sequence[EditorPoint]) -> Chart | None:
    """Chart the editing score against the number of edits. None if all edits were made singly."""
    lines, counts = [], {1}
    for (model, editor, data, _), own in map_reduce(points, EditorPoint.series).items():
        own.sort(key=lambda point: point.record.edit_count.together)
        ways = map_reduce(own, lambda point: point.record.edit_count.way)
        singles = ways.pop("", [])
        for way, several in ways.items():
            by_count = {p.record.edit_count.together: p.scores["score"] for p in singles + several}
            scores = {f"{count:,}": score for count, score in by_count.items()}
            lines.append(Line(", ".join(filter(None, [editor, way, data])), model, scores))
            counts.update(by_count)
    if not lines:
        return None
    return Chart({f"{n:,}": math.log(n, max(counts)) for n in sorted(counts)}, lines)


class Difficulty:
    """Collects the data for a chart of SQuAD accuracy against question-passage similarity."""

    def __init__(self) -> None:
        self._lines: dict[str, list[Line]] = {}

    def add(self, entry: Entry, task: str, lead: Metric, outcomes: Sequence[Outcome]) -> None:
        """Add one model's curve of accuracy by similarity bin. Skip all tasks but SQuAD's."""
        if "em_hard" not in entry.scores[task]:
            return
        # Questions with and without an answer have opposite trends.
        apart = [m for m in entry.records[task].metrics if m.name.endswith("answerable")]
        for metric in apart or [lead]:
            bins = sorted(map_reduce(outcomes, lambda outcome: outcome.group).items())
            scores = {name: score for name, own in bins if (score := score_of(metric, own)).items}
            self._lines.setdefault(task, []).append(Line(metric.label, entry.name, scores))

    def chart(self, task: str) -> Chart | None:
        """Return the task's chart, or None if it has no lines."""
        lines = self._lines.get(task, [])
        bins = sorted({name for line in lines for name in line.points})
        places = {name: (n + 0.5) / len(bins) for n, name in enumerate(bins)}
        return Chart(places, lines) if bins else None
