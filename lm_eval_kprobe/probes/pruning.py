"""Says which answers' scores can change what is reported. All others need only a bound.

A bound that lies below every reported score has the effect of the exact score: none. So a probe
judges a table with bounds in it as it judges a whole one.
"""

import numpy as np

from lm_eval_kprobe.models.queries import Bools, Floats

# Far above the rounding of a sum, so that an answer that might tie is always scored.
_MARGIN = 1e-4


def contenders(bounds: Floats, exact: Bools, best: int) -> Bools:
    """Mark, in each row, the answers that may be among the best few, or tie with them."""
    place = max(0, bounds.shape[-1] - best)
    cut = np.partition(np.where(exact, bounds, -np.inf), place)[..., place, None]
    # While too few are exact, go on with the likeliest.
    cut = np.where(cut == -np.inf, np.partition(bounds, place)[..., place, None], cut)
    return np.asarray(bounds >= cut - _MARGIN)


def rivals(bounds: Floats, answer: int) -> Bools:
    """Mark the answers that may stand before one whose score is exact, or tie with it."""
    return np.asarray(bounds >= bounds[..., answer, None] - _MARGIN)


def contenders_of_sum(bounds: Floats, exact: Bools, weights: Floats, best: int) -> Bools:
    """Mark what the best few need under a weighted sum of the first rows. No weight is negative."""
    rows, marked = slice(len(weights)), np.zeros_like(exact)
    marked[rows] = contenders(weights @ bounds[rows], np.asarray(exact[rows].all(axis=0)), best)
    return marked
