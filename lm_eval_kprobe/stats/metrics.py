"""Metric declarations, and their estimation from outcomes."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from more_itertools import map_reduce

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.stats.reducers import (
    AnswerLabels,
    Floats,
    Labels,
    Range,
    Reducer,
    Table,
    labels,
    linearise,
)

SKILL = "skill"
LOGP = "logp"
LOGP_TOLERANCE = 0.7
"""In nats: the right answers may lose half of their probability."""


@dataclass(frozen=True)
class Outcome:
    """One item's result: the question, the right answer (`gold`), and what the model answered.

    A logged sample holds it under `doc`.
    """

    id: str
    """Stable across runs, models and `--limit`."""
    group: str
    """The item's relation, or the empty string."""
    question: str
    gold: str
    prediction: str | None = None
    """None for a tie, or for an item that was not scored."""
    values: dict[str, float] = field(default_factory=dict)
    """The numbers that metrics reduce. An item counts only for the metrics it has values for."""
    counts: dict[str, int] = field(default_factory=dict)
    """What was dropped, shortened or tied, by reason."""
    details: dict[str, Any] = field(default_factory=dict)
    answers: dict[str, list[str]] = field(default_factory=dict)
    """For each value that judges something other than `prediction`, the answers that it judges."""
    golds: list[str] = field(default_factory=list)
    """The right answers, where values are the share found of several."""


@dataclass(frozen=True)
class Metric:
    """Declares how outcomes are reduced to one number. It is stored with a run's results."""

    name: str
    reducer: Reducer = "mean"
    """How the items' values are combined."""
    columns: tuple[str, ...] = ()
    """The outcome values that the reducer takes; by default, the one called `name`."""
    unit: str = "item"
    """What one outcome is, and so what is resampled."""
    higher_is_better: bool = True
    headline: bool = False
    """Whether it is the task's main metric. With `chance` and `range`, it gives `skill`."""
    range: Range = (None, None)
    """The lowest and the highest possible value. None is no bound."""
    chance: float | Literal["per_item", "blind"] | None = None
    """What guessing would score: a number; the mean of the outcomes' value "chance"; or, "blind",
    the score of the model's own answers when they are shuffled among the items of each group."""
    description: str = ""
    """One line that tells a newcomer what the number is."""
    label: str = ""
    """A plain name of a word or two; by default, `name` with spaces."""
    chance_of: "Metric | None" = None
    """Set if this metric is the chance level of another. See `chance_metric`."""
    skill_of: "Metric | None" = None
    """Set if this metric is the skill in another. See `with_skill`."""
    gives_skill: bool = False
    """Whether the task's `skill` comes from this metric, and not from its headline."""
    averages_answers: bool = False
    """Whether a value is the share of an item's `answers` that are right, as with one answer for
    each wording. Otherwise any one of them may be right. It matters for the chance "blind"."""

    def __post_init__(self) -> None:
        """Default `columns` and `label` from `name`, and reject an unsupported `chance`."""
        object.__setattr__(self, "columns", self.columns or (self.name,))
        object.__setattr__(self, "label", self.label or self.name.replace("_", " "))
        by_item = self.chance in ("per_item", "blind") and self.reducer in ("mean", "group_mean")
        if isinstance(self.chance, str) and not by_item:
            raise KprobeError(
                f"The metric {self.name} cannot have the chance {self.chance!r}. Give a number or, "
                'with the reducer mean or group_mean, "per_item" or "blind".'
            )

    @property
    def best(self) -> float | None:
        """The best possible value, if the range has one."""
        return self.range[1] if self.higher_is_better else self.range[0]


@dataclass(frozen=True)
class Estimate:
    """A metric's value and standard error. Either is NaN where the items do not define it."""

    value: float
    stderr: float
    items: int
    range: Range = (None, None)
    """The values that the metric could have had."""


def total_counts(outcomes: Iterable[Outcome]) -> Counter[str]:
    """Add up the outcomes' event counts, such as "tied" or "no_reply", by name."""
    counts: Counter[str] = Counter()
    for outcome in outcomes:
        counts.update(outcome.counts)
    return counts


def headline(metrics: Sequence[Metric]) -> Metric | None:
    """Return a task's main metric, if it has one."""
    return next((metric for metric in metrics if metric.headline), None)


def with_headline(metrics: Sequence[Metric], name: str | None) -> list[Metric]:
    """Return copies of the metrics in which only the one called `name` is the headline."""
    return [replace(metric, headline=metric.name == name) for metric in metrics]


def with_skill(metrics: Sequence[Metric]) -> list[Metric]:
    """Return the metrics plus `skill`: (score - chance) / (best - chance), if that is defined.

    The score is the metric that `gives_skill`, or else the headline.
    """
    basis = next((metric for metric in metrics if metric.gives_skill), headline(metrics))
    if basis is None or basis.chance is None or basis.best is None:
        return list(metrics)
    skill = Metric(
        SKILL,
        basis.reducer,
        basis.columns,
        basis.unit,
        range=(None, 1.0),
        chance=0.0,
        description=f"How far {basis.label} gets from guessing (0) towards perfect (1).",
        skill_of=basis,
    )
    return [*(metric for metric in metrics if metric.name != SKILL), skill]


def chance_metric(basis: Metric, name: str, label: str = "", description: str = "") -> Metric:
    """Return a metric called `name` whose value is the chance level of the metric `basis`."""
    named = replace(basis, name=name, label=label, description=description)
    return replace(named, headline=False, gives_skill=False, chance=None, chance_of=basis)


def chance_level(metric: Metric, outcomes: Sequence[Outcome]) -> float:
    """Return what guessing would score on these items, or NaN if that is not known."""
    if isinstance(metric.chance, str):
        return estimate(chance_metric(metric, "chance"), outcomes).value
    return math.nan if metric.chance is None else metric.chance


def applies_to(metric: Metric, outcome: Outcome) -> bool:
    """Tell whether an item has any of the values that the metric is computed from."""
    return any(column in outcome.values for column in metric.columns)


def tabulate(metric: Metric, outcomes: Sequence[Outcome]) -> Table:
    """Collect the values that a metric needs into arrays, with one row for each outcome."""
    basis = metric.skill_of or metric.chance_of
    rows = [[outcome.values.get(name, math.nan) for name in metric.columns] for outcome in outcomes]
    return Table(
        values=np.array(rows, dtype=np.float64).reshape(len(outcomes), len(metric.columns)),
        groups=labels(outcome.group for outcome in outcomes),
        golds=labels((outcome.group, outcome.gold) for outcome in outcomes),
        range=(basis or metric).range,
        chance=_chances(basis, outcomes) if basis else None,
        best=metric.skill_of.best if metric.skill_of else None,
    )


def estimate(metric: Metric, outcomes: Sequence[Outcome]) -> Estimate:
    """Compute a metric's value and standard error from the outcomes."""
    table = tabulate(metric, outcomes)
    rows = table.counted_rows()
    reduced = linearise(metric.reducer, table.take(rows))
    if reduced is None:
        return Estimate(math.nan, math.nan, len(rows))
    return Estimate(reduced.value, reduced.stderr(), len(rows), reduced.range)


def _chances(metric: Metric, outcomes: Sequence[Outcome]) -> Floats | AnswerLabels:
    """Return each item's chance level, or the encoded answers to derive it from by shuffling."""
    if metric.chance == "per_item":
        return np.array([outcome.values.get("chance", math.nan) for outcome in outcomes])
    if metric.chance != "blind":
        return np.full(len(outcomes), metric.chance, dtype=np.float64)
    numbers: dict[tuple[str, str], int] = {}

    def numbered(lists: Sequence[Sequence[str]]) -> Labels:
        """Encode each outcome's answers as a row of integer labels, padded with -1."""
        matrix = np.full((len(lists), max([1, *map(len, lists)])), -1, dtype=np.intp)
        for row, (outcome, words) in enumerate(zip(outcomes, lists, strict=True)):
            for column, word in enumerate(words):
                matrix[row, column] = numbers.setdefault((outcome.group, word), len(numbers))
        return matrix

    (judged,) = metric.columns
    given = [
        o.answers.get(judged, [] if o.prediction is None else [o.prediction]) for o in outcomes
    ]
    weights = np.array([1 / len(own) if own and metric.averages_answers else 1.0 for own in given])
    return AnswerLabels(numbered(given), numbered([o.golds or [o.gold] for o in outcomes]), weights)


def metrics_by_group(
    metrics: Sequence[Metric], outcomes: Sequence[Outcome]
) -> dict[str, dict[str, float | None]]:
    """Return each named group's (relation's) item count and metric values, None if undefined."""
    summaries: dict[str, dict[str, float | None]] = {}
    for group, members in map_reduce(outcomes, lambda outcome: outcome.group).items():
        if group:
            values = {metric.name: estimate(metric, members).value for metric in metrics}
            summaries[group] = {"items": len(members)}
            summaries[group] |= {name: None if math.isnan(v) else v for name, v in values.items()}
    return summaries
