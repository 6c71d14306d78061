"""Confidence intervals that hold on few items too, where a standard error can be 0 by luck."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np

from lm_eval_kprobe.stats.metrics import Estimate, Metric, Outcome, estimate

ALPHA = 0.05
_BISECTIONS = 50
_NO_ERROR = 1e-12


def critical_z(alpha: float) -> float:
    """Return the two-sided critical z value for the significance level `alpha`: 1.96 for 0.05."""
    return NormalDist().inv_cdf(1 - alpha / 2)


def value_interval(estimate: Estimate, alpha: float = ALPHA) -> tuple[float, float]:
    """Return the confidence interval of a metric's value.

    A metric with two bounds gets Wilson's interval, for as many independent items as would give
    its standard error. Any other gets the normal interval, clipped to its range.
    """
    (lowest, highest), z = estimate.range, critical_z(alpha)
    if lowest is None or highest is None or not lowest <= estimate.value <= highest:
        ends = estimate.value + z * estimate.stderr * np.array([-1, 1])
        low, high = ends.clip(-math.inf if lowest is None else lowest, highest)
        return float(low), float(high)
    width = highest - lowest
    share = (estimate.value - lowest) / width
    low, high = _wilson_interval(share, estimate.stderr / width, estimate.items, z)
    return lowest + low * width, lowest + high * width


def is_above_chance(metrics: Sequence[Metric], outcomes: Sequence[Outcome]) -> bool | None:
    """Tell whether a task's score is significantly above guessing. None if chance is unknown."""
    metric = next((metric for metric in metrics if metric.skill_of), None)
    if metric is None or math.isnan((skill := estimate(metric, outcomes)).value):
        return None
    return value_interval(skill)[0] > 0


def _wilson_interval(share: float, stderr: float, counted: int, z: float) -> tuple[float, float]:
    """Return Wilson's interval, with the sample size that `stderr` implies, or else `counted`."""
    spread = share * (1 - share)
    items = spread / stderr**2 if min(stderr, spread) > _NO_ERROR else counted
    centre = share * items + z**2 / 2
    reach = z * math.sqrt(spread * items + z**2 / 4)
    return max(0.0, (centre - reach) / (items + z**2)), min(1.0, (centre + reach) / (items + z**2))


def difference_interval(
    difference: float, stderr: float, items: float, alpha: float
) -> tuple[float, float]:
    """Return a score interval for the mean of paired changes that lie between -1 and 1.

    A true difference far from the observed one would mean that items of a kind the sample missed
    are lost or gained, and those would add variance. So each difference is tested with the observed
    variance plus that addition, as in Tango's interval (1998) for paired proportions. With no
    change on n items, the interval is ±3.84 / (n + 3.84); on many items, it is ±1.96 errors.
    """
    if math.isnan(stderr):
        return math.nan, math.nan
    # The share of items that, each lost or gained whole, would give the observed variance.
    changed = min(1.0, max(abs(difference), difference**2 + items * stderr**2))
    observed, z = _item_variance(difference, difference, changed), critical_z(alpha)

    def is_plausible(truth: float) -> bool:
        """Tell whether a score test accepts `truth` as the true mean difference."""
        addition = max(0.0, _item_variance(truth, difference, changed) - observed) / items
        if stderr < _NO_ERROR:
            # Relations that are each lost or kept whole show no spread, yet may hold exceptions.
            exceptions = abs(truth - difference)
            addition = max(addition, exceptions * (1 - exceptions) / items)
        return (truth - difference) ** 2 <= z**2 * (stderr**2 + addition)

    return _bisect(is_plausible, difference, -1.0), _bisect(is_plausible, difference, 1.0)


def _item_variance(truth: float, difference: float, changed: float) -> float:
    """Return the variance of one paired difference if the true mean is `truth` (Tango 1998)."""
    lost = (changed - difference) / 2
    linear, constant = (2 - difference) * truth - changed, -lost * truth * (1 - truth)
    likeliest_lost = (math.sqrt(max(0.0, linear**2 - 8 * constant)) - linear) / 4
    return 2 * likeliest_lost + truth * (1 - truth)


def _bisect(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """Find the point between `inside` and `outside` at which `holds` stops being true."""
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return outside
