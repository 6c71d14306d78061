"""The data behind the report's task cards, charts, heat maps and tables of prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from more_itertools import map_reduce

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.results.format import BATCH_OPTIONS, EditCount, Signature, editor_of
from lm_eval_kprobe.results.names import About, about_task, example_of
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
class Card:
    """What the page says of one task."""

    task: str
    about: About
    headline: Metric | None
    skill_basis: Metric | None
    """The metric that `skill` is computed from. It is the headline in most tasks."""
    metrics: list[Metric]
    """All that any run has."""
    tested: int
    entries: list[Entry]
    warnings: list[tuple[str, str]]
    """Each with the name of its model."""
    rivals: list[Entry]
    """The entries of the first board that have a skill in this task."""
    leaders: list[Entry]
    """The best of the rivals and those that it does not beat. Empty if all may be guessing."""


def task_cards(data: ReportData, entries: Sequence[Entry]) -> dict[str, Card]:
    """Return a card for each task: those of the index in its order, and then the others."""
    first = map(task_of_member, data.suite.index if data.suite else ())
    tasks = [task for task in dict.fromkeys([*first, *data.tasks]) if task in data.tasks]
    return {task: _card(data, task, [e for e in entries if task in e.records]) for task in tasks}


def by_family(cards: dict[str, Card], suite: Suite | None) -> dict[str, list[Card]]:
    """Group the cards by family. Those of tasks in no family come under the empty name."""
    families = suite.families if suite else {}
    return map_reduce(
        cards.values(), lambda card: next((f for f in families if card.task in families[f]), "")
    )


def _card(data: ReportData, task: str, entries: list[Entry]) -> Card:
    """Describe a task, and find who leads in it on the first board."""
    record = entries[0].records[task]
    item = best_example(data.examples[task].values())
    metrics = {metric.name: metric for e in entries for metric in e.records[task].metrics}
    rivals = [e for e in entries if e.board_key == entries[0].board_key and task in e.skills]
    return Card(
        task,
        about_task(task, record, item),
        data.headlines.get(task),
        next((metric.skill_of for metric in metrics.values() if metric.skill_of), None),
        list(metrics.values()),
        data.items[task],
        entries,
        warnings=[(e.name, warning) for e in entries for warning in e.warnings.get(task, ())],
        rivals=rivals,
        leaders=leaders(rivals, {task: 1.0}) if rivals else [],
    )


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
    editor: str
    data: str
    """Which of a set's files it is, if the set has several."""
    asked: str
    """Equal where only the number of edits differs."""
    count: EditCount
    scores: dict[str, Score]

    @property
    def is_edited(self) -> bool:
        return self.editor != "none"


def editor_points(entries: Sequence[Entry]) -> list[EditorPoint]:
    """Return the editors' results and, only as their point of reference, the unedited models'."""
    points = [
        EditorPoint(
            task,
            entry.name,
            editor_of(record) or record.signature.probe,
            record.signature.setup.get("part", ""),
            _digest_without_editor(record.signature),
            EditCount.of(record),
            entry.scores[task],
        )
        for entry in entries
        for task, record in entry.records.items()
        if entry.scores[task].keys() >= _EDITING_METRICS
    ]
    return points if any(point.is_edited for point in points) else []


def _digest_without_editor(signature: Signature) -> str:
    """Hash what was asked, apart from the editor and the number of edits."""
    # PROMPT signs its encoder only with many edits.
    left_out = {"options": {"editor", *BATCH_OPTIONS}, "inputs": {"encoder"}}
    return digest(signature.model_dump(include={"setup", *left_out}, exclude=left_out))


def score_by_edits(points: Sequence[EditorPoint]) -> Chart | None:
    """Draw a line for each model, editor and way of combining edits, from its single edits on."""
    lines, counts = [], {1}
    alike = map_reduce(points, lambda point: (point.model, point.editor, point.data, point.asked))
    for (model, editor, data, _), own in alike.items():
        ways = map_reduce(sorted(own, key=lambda p: p.count.together), lambda p: p.count.way)
        singles = ways.pop("", [])
        for way, several in ways.items():
            scores = {f"{p.count.together:,}": p.scores["score"] for p in singles + several}
            lines.append(Line(", ".join(filter(None, [editor, way, data])), model, scores))
            counts.update(point.count.together for point in several)
    if not lines:
        return None
    return Chart({f"{n:,}": math.log(n, max(counts)) for n in sorted(counts)}, lines)


class Difficulty:
    """Collects exact match by word overlap, for the tasks that rate their questions' difficulty."""

    def __init__(self) -> None:
        self._lines: dict[str, list[Line]] = {}

    def add(self, entry: Entry, task: str, lead: Metric, outcomes: Sequence[Outcome]) -> None:
        """Add one model's lines. A task without difficulty ratings is skipped."""
        if "em_hard" not in entry.scores[task]:
            return
        # Questions with and without an answer have opposite trends.
        apart = [m for m in entry.records[task].metrics if m.name.endswith("answerable")]
        for metric in apart or [lead]:
            bins = sorted(map_reduce(outcomes, lambda outcome: outcome.group).items())
            scores = {name: score for name, own in bins if (score := score_of(metric, own)).items}
            self._lines.setdefault(task, []).append(Line(metric.label, entry.name, scores))

    def chart(self, card: Card) -> Chart | None:
        """Return the task's chart, or None if it has no lines."""
        lines = self._lines.get(card.task, [])
        bins = sorted({name for line in lines for name in line.points})
        places = {name: (n + 0.5) / len(bins) for n, name in enumerate(bins)}
        return Chart(places, lines) if bins else None


@dataclass(frozen=True)
class HeatRow:
    """One relation, with each model's score in it."""

    relation: str
    example: str
    items: int
    values: list[float]


@dataclass(frozen=True)
class HeatMap:
    """A task's headline metric, by relation and model."""

    metric: Metric
    group: str
    """What a row is, such as "Relation"."""
    models: list[str]
    rows: list[HeatRow]


@dataclass(frozen=True)
class BestPrompt:
    """The prompt that did best on a relation's training facts, of `prompts` that were tried."""

    relation: str
    model: str
    prompt: str
    train_acc: float | None
    weight: float
    prompts: int


def heat_map(data: ReportData, card: Card) -> HeatMap | None:
    """Return a task's headline metric for each relation and model."""
    task, metric = card.task, card.headline
    if not metric or not card.about.group:
        return None
    scores = {entry.name: entry.groups[task] for entry in card.entries}
    rows = [
        HeatRow(
            relation,
            example_of(example),
            items=max(own[relation].items for own in scores.values()),
            values=[own[relation].value for own in scores.values()],
        )
        for relation, example in data.examples[task].items()
        if relation
    ]
    # The best known relations first.
    rows.sort(key=lambda row: -np.nansum(row.values))
    return HeatMap(metric, card.about.group, list(scores), rows) if rows else None


def ensemble_steps(card: Card) -> dict[str, dict[str, Score]]:
    """Return each model's accuracy from the manual prompt to the oracle, if the task has those."""
    return {
        entry.name: {label: scores[metric] for metric, label in _ENSEMBLE_STEPS.items()}
        for entry in card.entries
        if (scores := entry.scores[card.task]).keys() >= _ENSEMBLE_STEPS.keys()
    }


def best_prompts(card: Card) -> list[BestPrompt]:
    """Return each model's best prompt for each relation, if the task has fitted an ensemble."""
    found = [
        BestPrompt(relation, e.name, best["prompt"], best["train_acc"], best["weight"], len(ranked))
        for e in card.entries
        for relation, fit in e.records[card.task].fits.items()
        if (ranked := fit.get("prompts"))
        for best in ranked[:1]
        if isinstance(best, dict)  # Wordings that nothing was fitted to are plain strings.
    ]
    return sorted(found, key=lambda best: best.relation)
