import math
from itertools import pairwise

import numpy as np
import pytest

from lm_eval_kprobe.stats.intervals import critical_z
from lm_eval_kprobe.stats.sequential import boundaries, doubling_stages


def test_boundaries_are_those_published_for_the_pocock_type_of_spending():
    spent = np.diff([0.05 * math.log(1 + (math.e - 1) * stage / 5) for stage in range(6)])
    found = boundaries([10, 20, 30, 40, 50], spent)
    assert found == pytest.approx([2.438, 2.427, 2.410, 2.397, 2.386], abs=0.001)


@pytest.mark.parametrize(
    ("first", "total", "sizes"),
    [(100, 1000, [100, 200, 400, 1000]), (100, 150, [100, 150]), (100, 149, [149]), (32, 1, [1])],
)
def test_stages_double_up_to_all_items(first, total, sizes):
    assert [stage.items for stage in doubling_stages(first, total)] == sizes


def test_a_single_stage_is_the_ordinary_interval():
    (stage,) = doubling_stages(100, 80)
    assert stage.alpha == pytest.approx(0.05)


def test_all_stages_together_miss_the_truth_one_time_in_twenty():
    stages = doubling_stages(400, 34039)
    sizes = np.array([stage.items for stage in stages])
    steps = np.sqrt([after - before for before, after in pairwise([0, *sizes])])
    walks = (np.random.default_rng(0).normal(size=(200_000, len(stages))) * steps).cumsum(axis=1)
    missed = np.abs(walks) > [critical_z(stage.alpha) for stage in stages] * np.sqrt(sizes)
    assert missed.any(axis=1).mean() == pytest.approx(0.05, abs=0.002)
