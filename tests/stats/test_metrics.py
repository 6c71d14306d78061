import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import f1_score, roc_auc_score

from lm_eval_kprobe.stats.metrics import Metric, Outcome, estimate


def reduce(reducer, *columns, groups=None, golds=None):
    names = tuple("abc"[: len(columns)])
    outcomes = [
        Outcome(
            str(i),
            str(groups[i]) if groups is not None else "",
            "",
            str(golds[i]) if golds is not None else "",
            values={n: float(v) for n, v in zip(names, row, strict=True) if v is not None},
        )
        for i, row in enumerate(zip(*columns, strict=True))
    ]
    return estimate(Metric("m", reducer, names), outcomes)


@given(st.lists(st.floats(-10, 10), min_size=2))
def test_the_mean_has_the_textbook_standard_error(values):
    result = reduce("mean", values)
    expected = (np.mean(values), np.std(values, ddof=1) / math.sqrt(len(values)))
    assert (result.value, result.stderr) == pytest.approx(expected, abs=1e-9)


def test_relations_of_2_and_200_facts_weigh_alike_in_the_mean_and_its_error():
    small, large = [1, 0], [1] * 150 + [0] * 50
    result = reduce("group_mean", small + large, groups=["s"] * 2 + ["l"] * 200)
    assert result.value == pytest.approx((0.5 + 0.75) / 2)
    assert result.stderr == pytest.approx(math.hypot(stats.sem(small), stats.sem(large)) / 2)


def test_relations_of_one_fact_do_not_make_the_error_zero():
    values = [1, 0, 0, 1, 1]
    assert reduce("group_mean", values, groups="abcde").stderr == pytest.approx(stats.sem(values))


def test_macro_accuracy_gives_little_for_guessing_the_commonest_object():
    result = reduce("gold_mean", [1] * 8 + [0, 0, 1], groups="r" * 10 + "s", golds="x" * 8 + "yzx")
    assert result.value == pytest.approx((1 / 3 + 1) / 2)


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans())))
def test_auc_and_f1_agree_with_scikit_learn(pairs):
    scores, labels = zip(*pairs, (1, True), (3, False), strict=True)
    predicted = [score > 2 for score in scores]
    assert reduce("auc", scores, labels).value == pytest.approx(roc_auc_score(labels, scores))
    assert reduce("f1", predicted, labels).value == pytest.approx(f1_score(labels, predicted))


def test_the_harmonic_mean_uses_each_column_s_own_items():
    result = reduce("harmonic", [1, 1], [0.5, None], [0.2, 0.4])
    assert result.value == pytest.approx(stats.hmean([1, 0.5, 0.3]))


def test_what_the_items_do_not_define_is_nan_and_not_zero():
    assert math.isnan(reduce("mean", [1]).stderr)
    assert math.isnan(reduce("mean", [None]).value)
    assert math.isnan(reduce("auc", [1, 2], [1, 1]).value)
    assert math.isnan(reduce("f1", [None, None], [1, 0]).value)
    assert math.isnan(reduce("harmonic", [1, 1], [None, None]).value)


N = 120
LABELS = np.arange(N) % 2
GROUPS = np.repeat([0, 1, 2], [12, 36, 72])
GOLDS = np.arange(N) % 3
SAMPLERS = {
    "group_mean": lambda rng: [rng.random(N) < 0.2 + 0.3 * GROUPS],
    "gold_mean": lambda rng: [rng.random(N) < 0.2 + 0.3 * GOLDS],
    "harmonic": lambda rng: (rng.random(N) + rng.random((3, N))) * [[0.5], [0.4], [0.2]],
    "geometric": lambda rng: [rng.normal(1, 1, N)],
    "ratio": lambda rng: rng.random(N) + rng.random((2, N)),
    "auc": lambda rng: [rng.normal(LABELS, 1), LABELS],
    "f1": lambda rng: [rng.normal(LABELS, 1) > 0.5, LABELS],
}


@pytest.mark.parametrize("reducer", SAMPLERS)
def test_the_standard_error_is_the_spread_over_repeated_samples(reducer):
    rng = np.random.default_rng(0)
    results = [
        reduce(reducer, *SAMPLERS[reducer](rng), groups=GROUPS, golds=GOLDS) for _ in range(400)
    ]
    claimed = math.sqrt(np.mean([result.stderr**2 for result in results]))
    assert claimed == pytest.approx(np.std([result.value for result in results]), rel=0.1)
