"""Draws checkpoints of one training as curves, and finds the steps where a score fell."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lm_eval_kprobe.results.compare.evidence import LOGP, LOGP_TOLERANCE
from lm_eval_kprobe.results.report.entries import BoardKey, Entry, Score
from lm_eval_kprobe.stats.metrics import Metric, Outcome, tabulate
from lm_eval_kprobe.stats.paired import paired_difference
from lm_eval_kprobe.stats.reducers import Table
from lm_eval_kprobe.stats.significance import ALPHA

_TICKS = 4


@dataclass(frozen=True)
class Point:
    """One checkpoint's score, with its items' values for paired tests."""

    step: int
    score: Score
    table: Table


@dataclass(frozen=True)
class Loss:
    """The first of a row of checkpoints that are significantly worse than an earlier one."""

    point: Point
    best_before: Point


@dataclass(frozen=True)
class Curve:
    """One metric of one task, over the steps of a training."""

    task: str
    metric: Metric
    points: list[Point]
    losses: list[Loss]

    @property
    def step_ticks(self) -> list[float]:
        return round_ticks(self.points[0].step, self.points[-1].step, smallest=1)

    @property
    def value_ticks(self) -> list[float]:
        ends = [(p.score.low, p.score.value, p.score.high) for p in self.points]
        known = [value for three in ends for value in three if not math.isnan(value)]
        return round_ticks(min(known), max(known), smallest=0.01)


class Trainings:
    """Collects each checkpoint's scores while the runs are read."""

    def __init__(self) -> None:
        self._points: dict[tuple[str, BoardKey], dict[tuple[str, str], list[Point]]]
        self._points = defaultdict(lambda: defaultdict(list))
        self._metrics: dict[tuple[str, str], Metric] = {}

    def add(self, entry: Entry, task: str, lead: Metric, outcomes: Sequence[Outcome]) -> None:
        """Add the points of the headline metric and of `logp`, if the entry is a checkpoint."""
        record = entry.records[task]
        if (place := entry.training) is None:
            return
        for metric in (lead, *(m for m in record.metrics if m.name == LOGP != lead.name)):
            if not math.isnan((score := entry.scores[task][metric.name]).value):
                point = Point(place.step, score, tabulate(metric, outcomes))
                self._points[place.run, entry.board_key][task, metric.name].append(point)
                self._metrics[task, metric.name] = metric

    def curves(self) -> list[tuple[str, list[Curve]]]:
        """Return each training that has several steps, with its curves."""
        trainings = []
        for (name, board_key), by_metric in self._points.items():
            drawn = {
                key: sorted(points, key=lambda point: point.step)
                for key, points in by_metric.items()
                if len({point.step for point in points}) > 1
            }
            # The best checkpoint is picked by its score, so every pair counts as a test.
            tests = sum(math.comb(len(points), 2) for points in drawn.values())
            curves = [
                Curve(key[0], metric, points, list(_losses(metric, points, ALPHA / tests)))
                for key, points in drawn.items()
                for metric in [self._metrics[key]]
            ]
            if curves:
                trainings.append((f"{name} (as chat)" if board_key.chat else name, curves))
        return trainings


def _losses(metric: Metric, points: Sequence[Point], alpha: float) -> Iterator[Loss]:
    """Yield each step at which the metric falls significantly below its best value so far."""
    sign = 1 if metric.higher_is_better else -1
    # Any step of training moves `logp` significantly, so it must also fall as far as a gate asks.
    least = LOGP_TOLERANCE if metric.name == LOGP else 0
    best, was_worse = points[0], False
    for point in points[1:]:
        change = paired_difference(metric.reducer, best.table, point.table, alpha)
        is_worse = -sign * change.value > least and (change.high < 0 or change.low > 0)
        if is_worse and not was_worse:
            yield Loss(point, best)
        was_worse = is_worse
        best = max(best, point, key=lambda p: sign * p.score.value)


def round_ticks(low: float, high: float, smallest: float) -> list[float]:
    """Return evenly spaced round numbers that reach from `low` to `high`, or a little beyond."""
    rough = max((high - low) / _TICKS, smallest)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= rough)
    first = math.floor(low / gap)
    return [n * gap for n in range(first, max(math.ceil(high / gap), first + 1) + 1)]
