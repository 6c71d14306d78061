import math
from dataclasses import replace
from itertools import permutations, product
from statistics import fmean

import numpy as np
import pytest
import simulated_suite
from hypothesis import given
from hypothesis import strategies as st
from simulated_suite import FAMILIES, INDEX

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.intervals import value_interval
from lm_eval_kprobe.stats.metrics import (
    Metric,
    Outcome,
    chance_level,
    estimate,
    tabulate,
    with_skill,
)
from lm_eval_kprobe.stats.paired import paired_difference
from lm_eval_kprobe.stats.suite import (
    mean_interval,
    mean_skill,
    paired_p,
    shipped_suite_of,
    shows_skill,
    task_skill,
)

ACC, BLIND, *_, SKILL = with_skill(standard.LAMA)
COIN = with_skill([Metric("acc", headline=True, range=(0, 1), chance=0.5)])[-1]
FACTS = st.lists(
    st.tuples(st.sampled_from("PQR"), st.sampled_from("abc"), st.sampled_from([*"abcd", None]))
)


def facts(rows):
    return [
        Outcome(str(i), group, "", gold, said, {"acc": float(said == gold)})
        for i, (group, gold, said) in enumerate(rows)
    ]


def flips(rights, question=""):
    return [Outcome(str(i), "", question, "", values={"acc": r}) for i, r in enumerate(rights)]


def paired(metric, before, after):
    return paired_difference(metric.reducer, tabulate(metric, before), tabulate(metric, after))


@given(FACTS)
def test_blind_accuracy_and_skill_are_those_of_all_ordered_pairs(rows):
    outcomes = facts([*rows, ("P", "a", "b"), ("P", "b", "b")])
    relations = [own for r in "PQR" if len(own := [o for o in outcomes if o.group == r]) > 1]
    blind = fmean(fmean(a.prediction == b.gold for a, b in permutations(r, 2)) for r in relations)
    acc = fmean(fmean(o.values["acc"] for o in relation) for relation in relations)
    assert estimate(BLIND, outcomes).value == pytest.approx(blind)
    assert chance_level(ACC, outcomes) == pytest.approx(blind)
    assert estimate(SKILL, outcomes).value == pytest.approx((acc - blind) / (1 - blind))
    assert estimate(SKILL, outcomes).items == sum(map(len, relations))


@given(FACTS, st.sampled_from([standard.LAMA, standard.ENSEMBLE, standard.BEAR]))
def test_one_answer_for_each_relation_has_no_skill_at_all(rows, metrics):
    said = {"P": "a", "Q": "b", "R": None}
    outcomes = facts((r, gold, said[r]) for r, gold, _ in [*rows, "Pa.", "Pb."])
    assert estimate(with_skill(metrics)[-1], outcomes).value == 0


def test_skill_is_undefined_with_one_candidate_or_one_fact_per_relation():
    for rows in (["Paa"] * 5, ["Paa", "Qbb", "Rcc"], []):
        assert math.isnan(estimate(SKILL, facts(rows)).value)


def test_lists_of_answers_earn_the_share_of_another_item_s_golds():
    said, golds = ["ab", "cd", "a"], ["abc", "d", "be"]
    outcomes = [
        Outcome("", "R", "", "", None, {"hits10": 0}, answers={"hits10": [*s]}, golds=[*g])
        for s, g in zip(said, golds, strict=True)
    ]
    shares = [len({*said[i]} & {*golds[j]}) / len(golds[j]) for i, j in permutations(range(3), 2)]
    assert chance_level(standard.HITS[1], outcomes) == pytest.approx(fmean(shares))


@pytest.mark.parametrize("metric", [BLIND, SKILL], ids=lambda metric: metric.name)
def test_the_standard_error_is_the_spread_over_repeated_samples(metric):
    random = np.random.default_rng(0)
    found = [estimate(metric, *simulated_suite.facts(random, "", 100)) for _ in range(400)]
    claimed = math.sqrt(fmean(one.stderr**2 for one in found))
    assert claimed == pytest.approx(np.std([one.value for one in found]), rel=0.1)


@pytest.mark.parametrize("metric", [BLIND, SKILL], ids=lambda metric: metric.name)
def test_the_paired_test_agrees_with_swapping_and_recomputing(metric):
    groups, golds = "PPPPPQQQQQ", "aaabcaabbc"
    before, after = (
        facts(zip(groups, golds, s, strict=True)) for s in ("aabbcabbbc", "aaaaaaaaba")
    )
    moved = [i for i in range(10) if before[i] != after[i]]

    def difference(swaps):
        runs = [list(before), list(after)]
        for i, swap in zip(moved, swaps, strict=True):
            runs[swap][i], runs[1 - swap][i] = before[i], after[i]
        return estimate(metric, runs[1]).value - estimate(metric, runs[0]).value

    observed, *_ = differences = [difference(s) for s in product((0, 1), repeat=len(moved))]
    found = paired(metric, before, after)
    assert found.value == pytest.approx(observed)
    assert found.p == pytest.approx(np.mean(np.abs(differences) >= abs(observed) - 1e-9), abs=0.04)


def test_a_gain_by_guessing_the_commonest_answer_is_no_gain_in_skill():
    golds = "aaaaaaabcd" * 20
    before, after = (facts(("P", gold, said) for gold in golds) for said in "ba")
    assert paired(ACC, before, after).p < 1e-6
    assert (paired(SKILL, before, after).value, paired(SKILL, before, after).p) == (0, 1)


def test_against_a_fixed_chance_skill_is_the_headline_on_another_scale():
    before, after = flips([1] * 30 + [0] * 10), flips([1] * 21 + [0] * 19)
    plain, skill = paired(COIN.skill_of, before, after), paired(COIN, before, after)
    assert (skill.p, skill.low, skill.high) == pytest.approx(
        (plain.p, 2 * plain.low, 2 * plain.high)
    )
    ends = np.array(value_interval(estimate(COIN.skill_of, before)))
    assert value_interval(estimate(COIN, before)) == pytest.approx(2 * ends - 1)


def test_skill_follows_from_a_declaration_alone():
    errors = Metric("acc", higher_is_better=False, headline=True, range=(0, 10), chance=8)
    assert estimate(with_skill([errors])[-1], flips([1, 3])).value == pytest.approx(0.75)
    for lacking in (replace(errors, chance=None), replace(errors, range=(None, 10))):
        assert with_skill([lacking]) == [lacking]
    with pytest.raises(KprobeError, match="cannot have the chance 'blind'"):
        Metric("auc", "auc", chance="blind")


def test_only_a_metric_with_two_ends_gets_wilson_s_interval():
    outcomes = flips([0.1, 0.2, 0.1, 0.9])
    ratio = estimate(Metric("acc", range=(0, None)), outcomes)
    reach = 1.959964 * ratio.stderr
    assert value_interval(ratio) == pytest.approx((0, 0.325 + reach))
    free = value_interval(estimate(Metric("acc"), outcomes))
    assert free == pytest.approx((0.325 - reach, 0.325 + reach))
    assert value_interval(estimate(Metric("acc", range=(0, 1)), outcomes))[0] > 0.05


def test_each_family_has_a_quarter_of_the_index_and_cats_half_of_commonsense():
    assert [sum(INDEX[task] for task in family) for family in FAMILIES.values()] == pytest.approx(
        [0.25] * 4
    )
    assert sum(weight for task, weight in INDEX.items() if "cats" in task) == pytest.approx(1 / 8)


def test_a_run_that_lacks_a_part_has_its_whole_families_and_no_index():
    skills = simulated_suite.skills_of(simulated_suite.draw(np.random.default_rng(0), 20))
    summary = shipped_suite_of("kprobe_bear").summary
    assert list(summary(skills)) == [*FAMILIES, "index"]
    del skills["kprobe_bear"]
    assert list(summary(skills)) == ["commonsense", "robustness", "editing"]


def test_tasks_on_the_same_items_are_no_more_evidence_than_one():
    rights = [1] * 30 + [0] * 10
    one, same, other = (task_skill(COIN, flips(rights, question)) for question in "aab")
    shared, apart = (mean_skill({"x": 0.5, "y": 0.5}, {"x": one, "y": y}) for y in (same, other))
    assert shared.stderr == pytest.approx(one.estimate.stderr)
    assert apart.stderr == pytest.approx(one.estimate.stderr / math.sqrt(2))


def test_a_task_far_below_chance_adds_nothing_and_one_near_it_adds_doubt():
    good, near, bad, worse = (
        task_skill(COIN, flips([1] * n + [0] * (100 - n), str(n))) for n in (90, 48, 20, 0)
    )
    sure, unsure = (mean_skill({"x": 0.5, "y": 0.5}, {"x": good, "y": y}) for y in (bad, near))
    assert (sure.value, unsure.value) == pytest.approx((0.4, 0.4))
    assert sure.stderr == pytest.approx(good.estimate.stderr / 2)
    assert mean_interval(unsure)[1] > mean_interval(sure)[1] + 0.03
    assert mean_interval(mean_skill({"x": 1}, {"x": bad})) == pytest.approx((0, 0.037), abs=1e-3)
    assert paired_p({"x": 1}, {"x": bad}, {"x": worse}) == 1


def test_a_few_wrong_answers_do_not_prove_a_mean_skill_of_zero():
    skill = task_skill(SKILL, facts([("P", gold, "d") for gold in "abc"]))
    assert mean_interval(mean_skill({"x": 1}, {"x": skill})) == value_interval(skill.estimate)
    assert value_interval(skill.estimate)[1] > 0.5


def test_the_test_of_a_mean_skill_is_mcnemar_s_on_one_task():
    one, other = (task_skill(COIN, flips([1] * n + [0] * (50 - n))) for n in (40, 34))
    assert paired_p({"x": 1}, {"x": one}, {"x": other}) == pytest.approx(2 / 2**6)


def test_coin_tosses_in_many_tasks_seldom_show_skill_but_a_little_in_each_does():
    random = np.random.default_rng(0)

    def shows(rate):
        skills = {task: task_skill(COIN, flips(random.random(40) < rate, task)) for task in INDEX}
        return shows_skill(INDEX, skills)

    assert fmean(shows(0.5) for _ in range(100)) <= 0.05
    assert fmean(shows(0.62) for _ in range(20)) >= 0.9


def test_intervals_cover_the_truth():
    """A quick form of benchmarks/skill_coverage.py. One rate has a standard error of 1.1 points."""
    rates = simulated_suite.coverage(size=60, samples=400)
    assert 0.93 < fmean(rates[task] for task in INDEX) < 0.97
    assert all(0.915 < rate < 0.985 for rate in rates.values()), rates
