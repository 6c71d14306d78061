"""Plans tests of a growing sample in stages, with the error rate of a single test.

Each stage has an interval at a stricter level, so that all of them hold together with 95%: the
repeated confidence intervals of Jennison and Turnbull (1989). Each stage may spend an equal share
of the 5%, as in Slud and Wei (1982).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lm_eval_kprobe.stats.intervals import ALPHA

_GRID_POINTS = 400
_BISECTIONS = 30
_LARGEST_Z = 10.0
_erfc = np.vectorize(math.erfc)


@dataclass(frozen=True)
class Stage:
    """One stage of a sequential test, which analyses the first `items` items."""

    items: int
    total: int
    """The items of the last stage."""
    alpha: float = ALPHA
    """The chance that this stage's interval, taken alone, misses the truth."""
    planned: int = 1
    """How many stages there are in all."""


def doubling_stages(first: int, total: int) -> list[Stage]:
    """Plan stages that double from `first` items to `total`. A short last step is merged."""
    sizes = []
    while 1.5 * first <= total:
        sizes.append(first)
        first *= 2
    sizes.append(total)
    bounds = boundaries(sizes, [ALPHA / len(sizes)] * len(sizes))
    return [
        Stage(size, total, math.erfc(z / math.sqrt(2)), len(sizes))
        for size, z in zip(sizes, bounds, strict=True)
    ]


def boundaries(sizes: Sequence[int], spent: Sequence[float]) -> list[float]:
    """Return a sequential test's critical z per stage, where stage i may err with `spent[i]`.

    The sum of the items is a random walk. Its distribution among the walks that have not stopped
    is carried from stage to stage on a grid (Armitage, McPherson and Rowe 1969).
    """
    sums, chances, seen, bounds = np.zeros(1), np.ones(1), 0, []
    for size, allowed in zip(sizes, spent, strict=True):
        step, scale = math.sqrt(2 * (size - seen)), math.sqrt(size)
        low, z = 0.0, _LARGEST_Z
        for _ in range(_BISECTIONS):
            middle = (low + z) / 2
            crossing = chances @ _erfc((middle * scale - sums) / step)  # either way, by symmetry
            low, z = (middle, z) if crossing > allowed else (low, middle)
        bounds.append(z)
        width = 2 * z * scale / _GRID_POINTS
        grid = (np.arange(_GRID_POINTS) + 0.5) * width - z * scale
        density = np.exp(-((np.subtract.outer(grid, sums) / step) ** 2)) / step / math.sqrt(math.pi)
        sums, chances, seen = grid, width * density @ chances, size
    return bounds
