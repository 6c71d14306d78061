"""Draws checkpoints of one training as curves, and finds the steps where a score fell."""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

from lm_eval_kprobe.results.report.entries import BoardKey, ReportData, Score
from lm_eval_kprobe.stats.intervals import ALPHA
from lm_eval_kprobe.stats.metrics import LOGP, LOGP_TOLERANCE, Metric
from lm_eval_kprobe.stats.paired import paired_difference
from lm_eval_kprobe.stats.reducers import Table

_TICKS = 4


@dataclass(frozen=True)
class Point:
    """One checkpoint's score, with its items' values for paired tests."""

    step: int
    score: Score
    table: Table


@dataclass
class Curve:
    """One metric of one task, over the steps of a training."""

    task: str
    metric: Metric
    points: list[Point] = field(default_factory=list)
    losses: list[tuple[Point, Point]] = field(default_factory=list)
    """Each checkpoint at which a significant loss began, with the best one before it."""

    @property
    def step_ticks(self) -> list[float]:
        """The steps at which the chart's x axis is labelled."""
        return round_ticks(self.points[0].step, self.points[-1].step, smallest=1)

    @property
    def value_ticks(self) -> list[float]:
        """The values at which the y axis is labelled. They span all intervals."""
        ends = [(p.score.low, p.score.value, p.score.high) for p in self.points]
        known = [value for three in ends for value in three if not math.isnan(value)]
        return round_ticks(min(known), max(known), smallest=0.01)


def training_curves(data: ReportData) -> Iterator[tuple[str, list[Curve]]]:
    """Yield the name and the curves of each training that has checkpoints at several steps."""
    trainings: dict[tuple[str, BoardKey], dict[tuple[str, str], Curve]] = defaultdict(dict)
    for task, entry in product(data.headlines, data.entries):
        for name, table in entry.tables.get(task, {}).items():
            score, metric = entry.scores[task][name], entry.records[task].metric(name)
            if (training := entry.training) and metric and not math.isnan(score.value):
                own = trainings[training.run, entry.board_key]
                curve = own.setdefault((task, name), Curve(task, metric))
                insort(curve.points, Point(training.step, score, table), key=lambda p: p.step)
    for (run, board_key), own in trainings.items():
        curves = [curve for curve in own.values() if curve.points[0].step < curve.points[-1].step]
        # The best checkpoint is picked by its score, so every pair counts as a test.
        tests = sum(math.comb(len(curve.points), 2) for curve in curves)
        for curve in curves:
            curve.losses += _losses(curve.metric, curve.points, ALPHA / tests)
        if curves:
            yield f"{run} (as chat)" if board_key.chat else run, curves


def _losses(metric: Metric, points: Sequence[Point], alpha: float) -> Iterator[tuple[Point, Point]]:
    """Yield each checkpoint at which a significant drop begins, with the best one before it."""
    sign = 1 if metric.higher_is_better else -1
    # Any step of training moves `logp` significantly, so it must also fall as far as a gate asks.
    least = LOGP_TOLERANCE if metric.name == LOGP else 0
    best, was_worse = points[0], False
    for point in points[1:]:
        change = paired_difference(metric.reducer, best.table, point.table, alpha)
        is_worse = -sign * change.value > least and (change.high < 0 or change.low > 0)
        if is_worse and not was_worse:
            yield point, best
        was_worse = is_worse
        best = max(best, point, key=lambda p: sign * p.score.value)


def round_ticks(low: float, high: float, smallest: float) -> list[float]:
    """Return evenly spaced round numbers that reach from `low` to `high`, or a little beyond."""
    rough = max((high - low) / _TICKS, smallest)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= rough)
    first = math.floor(low / gap)
    return [n * gap for n in range(first, max(math.ceil(high / gap), first + 1) + 1)]
