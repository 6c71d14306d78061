"""The paired permutation test, and Holm's correction for multiple tests."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from lm_eval_kprobe.stats.reducers import Floats, Labels

ALPHA = 0.05

_MOST_EXACT_SUMS = 2**16
_MOST_RESAMPLES = 20_000
_BATCH = 250
_ENOUGH_HITS = 400
_SIGNS_OF_BYTE = np.array(list(product((-1.0, 1.0), repeat=8)))


def sign_flip_p(changes: Floats, observed: float) -> float:
    """Return the chance that the changes, each with a random sign, sum to ±`observed` or beyond.

    To flip a sign is to swap one item's outcomes between two runs. Where all changes are of one
    size, this is McNemar's exact test.
    """
    sizes = np.sort(np.abs(changes[changes != 0]))
    # A sum that ties with the observed one must count, however it was rounded.
    threshold = abs(observed) - 1e-9 * sizes.sum()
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
    return resampled_p(sizes[:, None], lambda sums: sums[:, 0], threshold)


def _exact_p(sizes: Floats, counts: Labels, threshold: float) -> float:
    """Compute the sign-flip p exactly. Among changes of one size, the signs are binomial."""
    sums, chances = np.zeros(1), np.ones(1)
    for size, count in zip(sizes, counts, strict=True):
        positive = np.arange(count + 1)
        log_factorials = np.log(np.maximum(positive, 1)).cumsum()
        log_ways = log_factorials[-1] - log_factorials - log_factorials[::-1]
        sums = np.add.outer(sums, size * (2 * positive - count)).ravel()
        chances = np.outer(chances, np.exp(log_ways - count * math.log(2))).ravel()
    return min(1.0, float(chances[np.abs(sums) >= threshold].sum()))


def resampled_p(changes: Floats, statistic: Callable[[Floats], Floats], threshold: float) -> float:
    """Return the chance that a statistic of the signed column sums reaches ±`threshold`.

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
    """Apply Holm's correction for multiple tests. A NaN does not count as a test."""
    raw = np.array(p_values, dtype=np.float64)
    order = np.argsort(raw)[: np.count_nonzero(~np.isnan(raw))]
    adjusted = np.full(len(raw), math.nan)
    adjusted[order] = np.maximum.accumulate(raw[order] * np.arange(len(order), 0, -1))
    return [float(p) for p in np.minimum(adjusted, 1)]
