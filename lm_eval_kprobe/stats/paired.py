"""The difference between two runs on the same items, its permutation test and Holm's correction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from lm_eval_kprobe.stats.intervals import ALPHA, critical_z, difference_interval
from lm_eval_kprobe.stats.reducers import (
    REDUCERS,
    Floats,
    Labels,
    Linearised,
    Reducer,
    Table,
    item_chances,
    linearise,
)

_ROUNDING = 1e-9
_MOST_EXACT_SUMS = 2**16
_MOST_RESAMPLES = 20_000
_BATCH = 250
_ENOUGH_HITS = 400
_SIGNS_OF_BYTE = np.array(list(product((-1.0, 1.0), repeat=8)))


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
        """The candidate's value minus the baseline's."""
        return self.candidate - self.baseline

    def smallest_detectable(self, tests: int) -> float:
        """Estimate the smallest significant difference, Bonferroni-corrected for `tests`."""
        alpha = ALPHA / tests
        # Even with no noise it takes several items, since k losses in a row have p = 2 / 2^k.
        fewest_items = math.ceil(math.log2(2 / alpha))
        if fewest_items > self.paired or math.isnan(self.stderr):
            return math.nan
        return max(critical_z(alpha) * self.stderr, fewest_items * self.step)


def paired_difference(
    reducer: Reducer, baseline: Table, candidate: Table, alpha: float = ALPHA
) -> Difference:
    """Return candidate minus baseline on paired items, with its interval and permutation p."""
    unpaired = int((np.isnan(baseline.values) != np.isnan(candidate.values)).any(axis=1).sum())
    baseline, candidate = _shared_with(baseline, candidate), _shared_with(candidate, baseline)
    paired = len(baseline.values)
    before, after = linearise(reducer, baseline), linearise(reducer, candidate)
    if not before or not after:
        return Difference(paired, unpaired)

    value, weights = after.value - before.value, before.weights
    changes = after.terms - before.terms
    changes += value - np.average(changes, weights=weights)
    stderr = replace(before, terms=changes).stderr()
    span = max(_span(reducer, before), _span(reducer, after), float(np.abs(changes).max()))
    items = float(weights.sum() / (weights @ weights))
    low, high = difference_interval(value / span, stderr / span, items, alpha)

    swaps = weights * _swap_effects(reducer, baseline, candidate)
    if reducer == "harmonic":
        p = _harmonic_p(baseline.values, candidate.values)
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


def _span(reducer: Reducer, metric: Linearised) -> float:
    """Return the width of a metric's range, or a stand-in scale if the metric is unbounded."""
    lowest, highest = metric.range
    if lowest is not None and highest is not None:
        return highest - lowest
    # A ratio's changes grow with its level. Those of a mean, such as a log-probability, do not.
    return max(1.0, abs(metric.value)) if reducer in ("ratio", "geometric") else 1.0


def _harmonic_p(before: Floats, after: Floats) -> float:
    """Return the paired permutation test's p-value for the difference of two harmonic means."""
    centres = np.nanmean(before + after, axis=0) / 2
    halves = np.nan_to_num(after - before) / (2 * np.count_nonzero(~np.isnan(before), axis=0))

    def harmonic_mean_of_rows(means: Floats) -> Floats:
        return np.asarray(len(centres) / (1 / np.maximum(means, _ROUNDING**2)).sum(axis=1))

    def difference(sums: Floats) -> Floats:
        """Return the two runs' gap in harmonic mean, for each permutation's column `sums`."""
        return harmonic_mean_of_rows(centres + sums) - harmonic_mean_of_rows(centres - sums)

    (observed,) = difference(halves.sum(axis=0, keepdims=True))
    return _resampled_p(halves, difference, abs(observed) - _ROUNDING)


def _shared_with(table: Table, other: Table) -> Table:
    """Return `table` with its values blanked where `other` has none, and empty rows dropped."""
    table = replace(table, values=np.where(np.isnan(other.values), math.nan, table.values))
    return table.take(table.counted_rows())


def _swap_effects(reducer: Reducer, baseline: Table, candidate: Table) -> Floats:
    """Return each item's part in the candidate-minus-baseline difference, for permutation tests.

    The metric is approximated as a sum over items, on both runs pooled. A swap then only flips one
    item's sign, so the permutation test holds for F1 and ratios too, without recomputing them.
    """
    items = len(baseline.values)
    values = [baseline.values, candidate.values]
    if reducer == "auc":
        # Two models score on different scales. Only their ranks can be swapped.
        values = [np.column_stack([midranks(side[:, 0]), side[:, 1]]) for side in values]
    twice = baseline.take(np.tile(np.arange(items), 2))
    pooled = REDUCERS[reducer](replace(twice, values=np.concatenate(values)))
    assert pooled, "What is defined on each run is defined on both."
    # A harmonic score that is zero in both runs has no terms, and no swap would move it.
    effects = np.nan_to_num(pooled.terms[items:] - pooled.terms[:items])
    if baseline.chance is None:
        return effects
    # A swap leaves the gold answers in place, so an item takes its chance along with its answer.
    before, after = item_chances(baseline)[0], item_chances(candidate)[0]
    if baseline.best is None:
        return after - before
    room = baseline.best - np.average(np.concatenate([before, after]), weights=pooled.weights)
    shortfall = (baseline.best - pooled.value) / room
    return np.asarray((effects - shortfall * (after - before)) / room)


def midranks(values: Floats) -> Floats:
    """Rank from 1, the smallest first. Equal values get the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[places], dtype=np.float64)


def sign_flip_p(changes: Floats, observed: float) -> float:
    """Return the chance that the changes, each with a random sign, sum to ±`observed` or beyond.

    To flip a sign is to swap one item's outcomes between two runs. Where all changes are of one
    size, this is McNemar's exact test.
    """
    sizes = np.sort(np.abs(changes[changes != 0]))
    # A sum that ties with the observed one must count, however it was rounded.
    threshold = abs(observed) - _ROUNDING * sizes.sum()
    if not len(sizes) or threshold <= 0:
        return 1.0
    sizes, threshold = sizes / sizes[-1], threshold / sizes[-1]

    distinct, counts = np.unique(sizes.round(12), return_counts=True)
    if np.log(counts + 1).sum() <= math.log(_MOST_EXACT_SUMS):
        return _exact_p(distinct, counts, threshold)
    # Hoeffding's bound on the chance. Resampling could not show a smaller one.
    bound = 2 * math.exp(-(threshold**2) / (2 * sizes @ sizes))
    if bound < 1 / _MOST_RESAMPLES:
        return bound
    return _resampled_p(sizes[:, None], lambda sums: sums[:, 0], threshold)


def _exact_p(sizes: Floats, counts: Labels, threshold: float) -> float:
    """Return the exact sign-flip p-value, for `counts[i]` changes of the size `sizes[i]`."""
    sums, chances = np.zeros(1), np.ones(1)
    for size, count in zip(sizes, counts, strict=True):
        positive = np.arange(count + 1)
        log_factorials = np.log(np.maximum(positive, 1)).cumsum()
        log_ways = log_factorials[-1] - log_factorials - log_factorials[::-1]
        sums = np.add.outer(sums, size * (2 * positive - count)).ravel()
        chances = np.outer(chances, np.exp(log_ways - count * math.log(2))).ravel()
    return min(1.0, float(chances[np.abs(sums) >= threshold].sum()))


def _resampled_p(changes: Floats, statistic: Callable[[Floats], Floats], threshold: float) -> float:
    """Estimate by random sign flips how often |statistic(column sums)| reaches `threshold`.

    Signs are drawn per row, until the chance is plainly large (Besag and Clifford 1991).
    """
    # One random byte signs eight rows, whose 256 possible sums are worked out beforehand.
    padded = np.pad(changes, ((0, -len(changes) % 8), (0, 0)))
    partial_sums = _SIGNS_OF_BYTE @ padded.reshape(-1, 8, changes.shape[1])
    random = np.random.default_rng(0)  # Seeded, so that the same files get the same verdict.
    hits = drawn = 0
    while hits < _ENOUGH_HITS and drawn < _MOST_RESAMPLES:
        signs = random.integers(256, size=(len(partial_sums), _BATCH, 1), dtype=np.uint8)
        sums = np.take_along_axis(partial_sums, signs, axis=1).sum(axis=0)
        hits += int((np.abs(statistic(sums)) >= threshold).sum())
        drawn += _BATCH
    return (hits + 1) / (drawn + 1)


def holm(p_values: Sequence[float]) -> list[float]:
    """Return the p-values with Holm's correction applied. NaNs stay, and count as no test."""
    raw = np.array(p_values, dtype=np.float64)
    order = np.argsort(raw)[: np.count_nonzero(~np.isnan(raw))]
    adjusted = np.full(len(raw), math.nan)
    adjusted[order] = np.maximum.accumulate(raw[order] * np.arange(len(order), 0, -1))
    return [float(p) for p in np.minimum(adjusted, 1)]
