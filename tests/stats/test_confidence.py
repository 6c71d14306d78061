"""The reducers of confidence, and Youden's J."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from lm_eval_kprobe.stats.metrics import Metric, Outcome, estimate

OF_CONFIDENCE = ["calibration_error", "confidence_auc"]


def declared(reducer, *columns):
    """Return a metric of these columns, and outcomes that hold them. None is no value."""
    names = tuple(map(str, range(len(columns))))
    rows = (zip(names, row, strict=True) for row in zip(*columns, strict=True))
    outcomes = [
        Outcome(str(i), "", "", "", values={n: float(v) for n, v in row if v is not None})
        for i, row in enumerate(rows)
    ]
    return Metric("m", reducer, names, range=(0, 1)), outcomes


def reduce(reducer, *columns):
    return estimate(*declared(reducer, *columns))


def overconfident(rng, items=200):
    confidence = rng.uniform(0.3, 1, items)
    return confidence, rng.random(items) < confidence**2 / 2


def test_calibration_error_is_the_mean_gap_of_ten_equal_parts():
    rng = np.random.default_rng(0)
    confidence = rng.random(200)
    right = rng.random(200) < 0.5
    parts = np.split(np.argsort(confidence), 10)
    expected = np.mean([abs(confidence[part].mean() - right[part].mean()) for part in parts])
    assert reduce("calibration_error", confidence, right).value == pytest.approx(expected)


def test_equal_confidences_are_not_split_by_the_order_of_the_items():
    assert reduce("calibration_error", [0.5] * 20, [1] * 10 + [0] * 10).value == 0


def test_confidence_auc_pools_the_answers_of_all_wordings():
    rng = np.random.default_rng(0)
    (first, right), (second, also_right) = overconfident(rng), overconfident(rng)
    expected = roc_auc_score([*right, *also_right[1:]], [*first, *second[1:]])
    found = reduce("confidence_auc", first, right, [None, *second[1:]], [None, *also_right[1:]])
    assert (found.value, found.items) == (pytest.approx(expected), 200)


@pytest.mark.parametrize("reducer", OF_CONFIDENCE)
def test_a_repeated_wording_does_not_shrink_the_error(reducer):
    columns = overconfident(np.random.default_rng(0))
    once, thrice = reduce(reducer, *columns), reduce(reducer, *columns * 3)
    assert (thrice.value, thrice.stderr) == pytest.approx((once.value, once.stderr))


@pytest.mark.parametrize("reducer", OF_CONFIDENCE)
def test_the_error_is_the_spread_between_samples(reducer):
    rng = np.random.default_rng(0)
    found = [reduce(reducer, *overconfident(rng)) for _ in range(200)]
    spread = np.std([one.value for one in found])
    assert np.mean([one.stderr for one in found]) == pytest.approx(spread, rel=0.15)


def test_youden_s_j_uses_each_column_s_own_items():
    assert reduce("youden", [1, 1, 0, None], [None, 0.5, 1, 1]).value == pytest.approx(0.5)
    assert np.isnan(reduce("youden", [1, 0], [None, None]).value)
    first, second = np.random.default_rng(0).random((2, 30))
    whole, by_item = reduce("youden", first, second), reduce("mean", first + second - 1)
    assert (whole.value, whole.stderr) == pytest.approx((by_item.value, by_item.stderr))
