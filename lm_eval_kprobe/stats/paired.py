"""The difference between two runs in one metric, on the items that both scored."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lm_eval_kprobe.stats.intervals import critical_z, difference_interval
from lm_eval_kprobe.stats.reducers import REDUCERS, Floats, Labels, Reducer, Table
from lm_eval_kprobe.stats.significance import ALPHA, resampled_p, sign_flip_p

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Difference:
    """The candidate minus the baseline. A number is NaN where the items do not define it."""

    paired: int
    unpaired: int
    """Items with a value that only one of the runs has. Such values are left out."""
    baseline: float = math.nan
    candidate: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    stderr: float = math.nan
    step: float = math.nan
    """How far a changed item moves the metric, on average. If none changed, one lost whole."""

    @property
    def value(self) -> float:
        return self.candidate - self.baseline

    def smallest_detectable(self, tests: int) -> float:
        """Estimate the smallest difference that would be significant as one of so many tests."""
        alpha = ALPHA / tests
        # Even with no noise it takes several items, since k losses in a row have p = 2 / 2^k.
        fewest_items = math.ceil(math.log2(2 / alpha))
        if fewest_items > self.paired or math.isnan(self.stderr):
            return math.nan
        return max(critical_z(alpha) * self.stderr, fewest_items * self.step)


def paired_difference(reducer: Reducer, baseline: Table, candidate: Table) -> Difference:
    """Compare two tables that have the same items in the same order."""
    unpaired = int((np.isnan(baseline.values) != np.isnan(candidate.values)).any(axis=1).sum())
    baseline, candidate = _shared(baseline, candidate), _shared(candidate, baseline)
    paired, reduce = len(baseline.values), REDUCERS[reducer]
    if not paired or not (before := reduce(baseline)) or not (after := reduce(candidate)):
        return Difference(paired, unpaired)

    value, weights = after.value - before.value, before.weights
    changes = after.terms - before.terms
    changes += value - np.average(changes, weights=weights)
    stderr = replace(before, terms=changes).stderr()
    # The most that one item can change: 1 for a share. Other metrics have to show their scale.
    span = max(1.0, abs(before.value), abs(after.value), float(np.abs(changes).max()))
    items = float(weights.sum() / (weights @ weights))
    low, high = difference_interval(value / span, stderr / span, items)

    swaps = weights * _swap_effects(reducer, baseline, candidate)
    if reducer == "harmonic":
        p = _harmonic_p(baseline.values, candidate.values, value)
    else:
        # For a mean, the effects sum to the difference. Elsewhere, claim only what both bear out.
        p = sign_flip_p(swaps, float(np.clip(swaps.sum(), min(value, 0), max(value, 0))))
    return Difference(
        paired,
        unpaired,
        before.value,
        after.value,
        low=low * span,
        high=high * span,
        p=p,
        stderr=stderr,
        step=float(np.abs(swaps[swaps != 0]).mean()) if swaps.any() else span / items,
    )


def _harmonic_p(before: Floats, after: Floats, observed: float) -> float:
    """Recompute the score under each swap: where its parts trade off, no straight line will do."""
    centres = np.nanmean(before + after, axis=0) / 2
    halves = np.nan_to_num(after - before) / (2 * np.count_nonzero(~np.isnan(before), axis=0))

    def score(means: Floats) -> Floats:
        return np.asarray(len(centres) / (1 / np.maximum(means, _ROUNDING**2)).sum(axis=1))

    return resampled_p(
        halves,
        lambda sums: score(centres + sums) - score(centres - sums),
        abs(observed) - _ROUNDING,
    )


def _shared(table: Table, other: Table) -> Table:
    """Keep the values that `other` has too, and the items that are left with any."""
    values = np.where(np.isnan(other.values), math.nan, table.values)
    return _rows(replace(table, values=values), np.flatnonzero(~np.isnan(values).all(axis=1)))


def _rows(table: Table, rows: Labels) -> Table:
    return Table(table.values[rows], table.groups[rows], table.golds[rows])


def _swap_effects(reducer: Reducer, baseline: Table, candidate: Table) -> Floats:
    """Return each item's change, with the metric linearised on both runs pooled.

    Swapping an item's outcomes leaves the pool as it is and only flips that item's sign. So the
    permutation test holds for F1 and ratios too, with no need to recompute them.
    """
    items = len(baseline.values)
    values = [baseline.values, candidate.values]
    if reducer == "auc":
        # Two models score on different scales. Only their ranks can be swapped.
        values = [np.column_stack([midranks(side[:, 0]), side[:, 1]]) for side in values]
    twice = _rows(baseline, np.tile(np.arange(items), 2))
    pooled = REDUCERS[reducer](replace(twice, values=np.concatenate(values)))
    assert pooled, "What is defined on each run is defined on both."
    # A harmonic score that is zero in both runs has no terms, and no swap would move it.
    return np.nan_to_num(pooled.terms[items:] - pooled.terms[:items])


def midranks(values: Floats) -> Floats:
    """Rank from 1, the smallest first. Equal values get the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[places], dtype=np.float64)
