"""95% intervals that stay honest on few items, where a standard error can be zero by luck."""

import math
from collections.abc import Callable
from statistics import NormalDist

from lm_eval_kprobe.stats.metrics import Estimate
from lm_eval_kprobe.stats.significance import ALPHA

_BISECTIONS = 50


def critical_z(alpha: float = ALPHA) -> float:
    return NormalDist().inv_cdf(1 - alpha / 2)


def value_interval(estimate: Estimate) -> tuple[float, float]:
    """Return Wilson's interval, for as many independent items as would give this standard error."""
    value, stderr, z = estimate.value, estimate.stderr, critical_z()
    if not 0 <= value <= 1:
        return value - z * stderr, value + z * stderr
    spread = value * (1 - value)
    items = spread / stderr**2 if min(stderr, spread) > 1e-12 else estimate.items
    centre = value * items + z**2 / 2
    reach = z * math.sqrt(spread * items + z**2 / 4)
    return max(0.0, (centre - reach) / (items + z**2)), min(1.0, (centre + reach) / (items + z**2))


def difference_interval(difference: float, stderr: float, items: float) -> tuple[float, float]:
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
    observed, z = _item_variance(difference, difference, changed), critical_z()

    def is_plausible(truth: float) -> bool:
        addition = max(0.0, _item_variance(truth, difference, changed) - observed) / items
        return (truth - difference) ** 2 <= z**2 * (stderr**2 + addition)

    return _edge(is_plausible, difference, -1.0), _edge(is_plausible, difference, 1.0)


def _item_variance(truth: float, difference: float, changed: float) -> float:
    """Return the variance of one item's change, at the likeliest rate of loss given `truth`."""
    lost = (changed - difference) / 2
    linear, constant = (2 - difference) * truth - changed, -lost * truth * (1 - truth)
    likeliest_lost = (math.sqrt(max(0.0, linear**2 - 8 * constant)) - linear) / 4
    return 2 * likeliest_lost + truth * (1 - truth)


def _edge(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return outside
