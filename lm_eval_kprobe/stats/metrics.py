"""Metric declarations, and their estimation from outcomes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lm_eval_kprobe.stats.outcome import Outcome
from lm_eval_kprobe.stats.reducers import REDUCERS, Reducer, Table, labels


@dataclass(frozen=True)
class Metric:
    """How outcomes become one number. Stored with results, so it can be recomputed from them."""

    name: str
    reducer: Reducer = "mean"
    columns: tuple[str, ...] = ()
    """The outcome values that the reducer takes; by default, the one called `name`."""
    unit: str = "item"
    """What one outcome is, and so what is resampled."""
    higher_is_better: bool = True
    headline: bool = False
    range: tuple[float | None, float | None] = (None, None)
    """The lowest and the highest possible value. None is no bound."""
    chance: float | None = None
    """What guessing would score."""
    description: str = ""
    """One line that tells a newcomer what the number is."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", self.columns or (self.name,))


@dataclass(frozen=True)
class Estimate:
    """A metric's value and standard error. Either is NaN where the items do not define it."""

    value: float
    stderr: float
    items: int


def applies_to(metric: Metric, outcome: Outcome) -> bool:
    return any(column in outcome.values for column in metric.columns)


def tabulate(metric: Metric, outcomes: Sequence[Outcome]) -> Table:
    """Arrange what the metric needs of the outcomes, one row each."""
    rows = [[outcome.values.get(name, math.nan) for name in metric.columns] for outcome in outcomes]
    return Table(
        values=np.array(rows, dtype=np.float64).reshape(len(outcomes), len(metric.columns)),
        groups=labels(outcome.group for outcome in outcomes),
        golds=labels((outcome.group, outcome.gold) for outcome in outcomes),
    )


def estimate(metric: Metric, outcomes: Sequence[Outcome]) -> Estimate:
    scored = [outcome for outcome in outcomes if applies_to(metric, outcome)]
    reduced = REDUCERS[metric.reducer](tabulate(metric, scored)) if scored else None
    if reduced is None:
        return Estimate(math.nan, math.nan, len(scored))
    return Estimate(reduced.value, reduced.stderr(), len(scored))
