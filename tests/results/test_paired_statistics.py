import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score, roc_auc_score

from lm_eval_kprobe.stats.intervals import value_interval
from lm_eval_kprobe.stats.metrics import Estimate
from lm_eval_kprobe.stats.paired import holm, midranks, paired_difference, sign_flip_p
from lm_eval_kprobe.stats.reducers import REDUCERS, Table


def table(*columns, groups=None):
    groups = np.zeros(len(columns[0]), dtype=np.intp) if groups is None else np.array(groups)
    return Table(np.column_stack(columns).astype(float), groups, groups)


def binary(lost, gained, total):
    before, after = np.zeros((2, total))
    before[:lost] = after[lost : lost + gained] = 1
    return paired_difference("mean", table(before), table(after))


def scipy_permutation_p(statistic, before, after, resamples=np.inf):
    return stats.permutation_test(
        (before, after),
        statistic,
        permutation_type="samples",
        n_resamples=resamples,
        random_state=1,
    ).pvalue


def two_models(reducer, items, random, shift=0.0):
    """Draw tables for two models that agree on most items, and are equal but for `shift`."""
    label, groups = np.arange(items) % 2, np.arange(items) * 3 // items
    shared = random.normal(size=(3, items))
    tables = []
    for loss in (0.0, shift):
        skill = shared + 0.6 * random.normal(size=shared.shape) - loss
        score = skill[0] * (2 * label - 1) + label - 0.5
        # The weaker model is also too sure of itself, and for worse reasons.
        sureness = skill[0] + (1 + 4 * loss) * skill[1] + 1 + 4 * loss
        confidence = stats.norm.cdf(sureness), skill[0] > 0
        columns = {
            "auc": (score, label),
            "f1": (score > 0, label),
            "harmonic": skill > [[-1], [0], [0.5]],
            "youden": skill[:2] > [[0], [0.5]],
            "calibration_error": confidence,
            "confidence_auc": confidence,
            "geometric": (0.5 * skill[0] + 2,),
            "ratio": (stats.norm.cdf(skill[0]), stats.norm.cdf(shared[1])),
        }.get(reducer, (skill[0] > groups - 1,))
        tables.append(table(*columns, groups=groups))
    return tables


@pytest.mark.parametrize(("lost", "gained"), [(1, 0), (6, 0), (3, 3), (9, 21), (2200, 2000)])
def test_right_or_wrong_items_get_mcnemar_s_exact_test(lost, gained):
    expected = stats.binomtest(lost, lost + gained).pvalue
    assert binary(lost, gained, 5000).p == pytest.approx(expected, rel=1e-6)


def test_a_mean_over_relations_gets_scipy_s_exact_permutation_test():
    random = np.random.default_rng(0)
    groups = np.array([0] * 3 + [1] * 9)
    for _ in range(5):
        before, after = random.integers(11, size=(2, 12)) / 10
        found = paired_difference("group_mean", *(table(v, groups=groups) for v in (before, after)))
        weights = 1 / np.bincount(groups)[groups]
        expected = scipy_permutation_p(
            lambda x, y, axis, w=weights: ((y - x) * w).sum(axis), before, after
        )
        assert found.p == pytest.approx(expected)


def test_many_items_agree_with_scipy_s_resampling_and_its_t_test():
    random = np.random.default_rng(3)
    before = random.uniform(size=1500)
    after = np.clip(before + random.normal(-0.013, 0.3, size=1500), 0, 1)
    found = paired_difference("mean", table(before), table(after))
    t_test = stats.ttest_rel(after, before)
    resampled = scipy_permutation_p(lambda x, y, axis: (y - x).mean(axis), before, after, 4000)
    assert 0.02 < t_test.pvalue < 0.3
    # Each within about three Monte Carlo errors.
    assert found.p == pytest.approx(resampled, rel=0.3)
    assert found.p == pytest.approx(t_test.pvalue, rel=0.15)
    assert found.stderr == pytest.approx(stats.sem(after - before))
    assert (found.low, found.high) == pytest.approx(t_test.confidence_interval(), abs=0.0015)


def test_a_large_effect_gets_a_small_p_that_is_not_too_small():
    changes = np.repeat([1.0, 2.0, 3.0], 60)
    assert 2 / 2**180 <= sign_flip_p(changes, changes.sum()) < 1e-20


@pytest.mark.parametrize(
    "reducer", ["f1", "harmonic", "auc", "youden", "calibration_error", "confidence_auc"]
)
def test_nonlinear_metrics_agree_with_swapping_and_recomputing(reducer):
    before, after = two_models(reducer, 300, np.random.default_rng(4), shift=0.1)
    both = np.concatenate([before.values, after.values])

    def difference(*rows):
        first, second = (REDUCERS[reducer](replace(before, values=both[r])).value for r in rows)
        return second - first

    expected = scipy_permutation_p(difference, np.arange(300), np.arange(300, 600), 1500)
    assert expected < 0.5
    assert paired_difference(reducer, before, after).p == pytest.approx(expected, 0.3, 0.01)


@pytest.mark.parametrize(("reducer", "reference"), [("auc", roc_auc_score), ("f1", f1_score)])
def test_values_are_scikit_learn_s(reducer, reference):
    tables = two_models(reducer, 200, np.random.default_rng(0), 0.3)
    found = paired_difference(reducer, *tables)
    expected = [reference(side.values[:, 1], side.values[:, 0]) for side in tables]
    assert [found.baseline, found.candidate] == pytest.approx(expected)


def test_auc_ignores_the_scale_of_a_model_s_scores():
    before, after = two_models("auc", 200, np.random.default_rng(0), 0.3)
    rescaled = table(after.values[:, 0] * 50 - 900, after.values[:, 1], groups=after.groups)
    assert paired_difference("auc", before, rescaled) == paired_difference("auc", before, after)


@pytest.mark.parametrize("reducer", REDUCERS)
def test_equal_models_are_rarely_told_apart_and_their_interval_holds_zero(reducer):
    random = np.random.default_rng(0)
    found = [paired_difference(reducer, *two_models(reducer, 150, random)) for _ in range(250)]
    # Three standard errors of 250 trials around 5% and 95%.
    assert np.mean([d.p <= 0.05 for d in found]) < 0.092
    assert 0.908 < np.mean([d.low <= 0 <= d.high for d in found]) < 0.992


@pytest.mark.parametrize("reducer", REDUCERS)
def test_identical_outcomes_on_few_items_rule_out_no_drop(reducer):
    same, _ = two_models(reducer, 8, np.random.default_rng(1))
    found = paired_difference(reducer, same, same)
    assert (found.value, found.p) == (0, 1)
    assert found.low < -0.25 * found.baseline


def test_one_relation_lost_whole_and_one_kept_whole_still_leave_doubt():
    groups = np.arange(40) % 2
    found = paired_difference(
        "mean", table(np.ones(40), groups=groups), table(groups, groups=groups)
    )
    unchanged = binary(0, 0, 40)
    assert (found.low, found.high) == pytest.approx((unchanged.low - 0.5, unchanged.high - 0.5))


@pytest.mark.parametrize("reducer", ["f1", "harmonic"])
def test_one_changed_item_is_no_evidence(reducer):
    label = np.arange(40) % 2
    before = table(label, label)
    after = table(np.where(np.arange(40) == 1, 0, label), label)
    found = paired_difference(reducer, before, after)
    assert found.value < 0
    assert found.p == 1


@pytest.mark.parametrize("items", [40, 100, 1000])
def test_a_pure_loss_of_up_to_ten_points_is_seldom_ruled_out_wrongly(items):
    """The exact chance that the interval misses the true drop on the side that passes a model."""
    lows = np.array([binary(lost, 0, items).low for lost in range(41)])
    for expected_losses in (0.5, 1, 2, 3, 3.9):
        drop = expected_losses / items
        assert stats.binom.pmf(np.flatnonzero(lows > -drop), items, drop).sum() < 0.025


@pytest.mark.parametrize("lost", [0, 1, 7])
def test_the_far_end_for_pure_losses_is_wilson_s(lost):
    wilson = stats.binomtest(lost, 500).proportion_ci(method="wilson")
    assert -binary(lost, 0, 500).low == pytest.approx(wilson.high, rel=0.002)


@pytest.mark.parametrize("right", [0, 3, 16])
def test_a_share_gets_wilson_s_interval(right):
    share = right / 16
    found = value_interval(Estimate(share, math.sqrt(share * (1 - share) / 16), 16, (0, 1)))
    assert found == pytest.approx(stats.binomtest(right, 16).proportion_ci(method="wilson"))


def test_a_harmonic_score_that_falls_to_zero_is_significant():
    ones = np.ones(30)
    found = paired_difference("harmonic", table(ones, ones), table(0 * ones, ones))
    assert found.value == -1
    assert found.p < 1e-4  # no resample is as extreme


def test_values_that_one_run_lacks_are_left_out_of_both_and_counted():
    before = table([1, 1, 1, math.nan, math.nan], [1, 0, 0.5, math.nan, math.nan])
    after = table([1, 0, 0.5, 0, math.nan], [1, math.nan, 0.5, 0, math.nan])
    found = paired_difference("harmonic", before, after)
    assert (found.paired, found.unpaired) == (3, 2)
    assert found.baseline == pytest.approx(stats.hmean([1, 0.75]))
    assert found.candidate == pytest.approx(stats.hmean([0.5, 0.75]))


@pytest.mark.parametrize("tests", [1, 23])
def test_with_no_noise_the_smallest_detectable_drop_is_the_first_significant_one(tests):
    lost = round(binary(0, 0, 200).smallest_detectable(tests) * 200)
    assert binary(lost, 0, 200).p * tests <= 0.05 < binary(lost - 1, 0, 200).p * tests
    assert math.isnan(binary(0, 0, 4).smallest_detectable(tests))


def test_with_noise_it_is_near_the_first_significant_one():
    shift = binary(200, 200, 4000).smallest_detectable(23) * 4000 / 2
    larger, smaller = round(1.1 * shift), round(0.9 * shift)
    assert binary(200 + larger, 200 - larger, 4000).p * 23 <= 0.05
    assert binary(200 + smaller, 200 - smaller, 4000).p * 23 > 0.05


def test_where_items_change_by_degrees_less_than_whole_items_can_be_shown():
    found = paired_difference("mean", table(np.ones(16)), table(np.linspace(0.8, 0.95, 16)))
    assert found.p * 7 <= 0.05
    assert found.smallest_detectable(7) < -found.value


def test_holm_steps_down_and_skips_undefined_tests():
    adjusted = holm([0.04, math.nan, 0.01, 0.03, 0.9])
    assert adjusted == pytest.approx([0.09, math.nan, 0.04, 0.09, 0.9], nan_ok=True)
    assert holm([0.6, 0.7]) == [1, 1]
    assert holm([]) == []


def test_midranks_are_scipy_s():
    values = np.array([3.0, 1, 3, 2, 3, 1])
    assert midranks(values).tolist() == stats.rankdata(values).tolist()


def test_over_editing_is_caught_though_two_parts_of_the_score_rise():
    random, groups = np.random.default_rng(0), np.zeros(500, dtype=int)
    before, after = (
        table(*(random.random((3, 500)) < np.array(rates)[:, None]), groups=groups)
        for rates in ([0.25, 0.25, 0.8], [1, 1, 0.05])
    )
    found = paired_difference("harmonic", before, after)
    assert (found.high < 0, found.p < 0.001) == (True, True)
