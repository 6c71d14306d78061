"""The staged check's logic, without models."""

from collections import Counter

import numpy as np
import pytest
from stored_runs import facts
from support import ROOT

from lm_eval_kprobe.results.compare.evidence import weigh
from lm_eval_kprobe.results.compare.policy import Rule
from lm_eval_kprobe.running.check.stages import (
    can_be_sampled,
    default_tolerance,
    mixed_order,
    plan_stages,
    settle,
)
from lm_eval_kprobe.stats.metrics import Metric, Outcome

BY_RELATION = Metric("acc", "group_mean", headline=True, range=(0, 1))
BY_ITEM = Metric("acc", headline=True, range=(0, 1))
UNEVEN = [Outcome(str(i), "large" if i < 900 else "small", "", "") for i in range(1000)]


def staged(rule, unscored=(), **candidates):
    """Check tasks of 4,000 facts, of which the baseline knows half, and the candidate so many."""
    before = mixed_order(facts(2000, 4000), BY_RELATION, seed=0)
    after = {
        t: mixed_order(facts(n, 4000, unscored=unscored), BY_RELATION, seed=0)
        for t, n in candidates.items()
    }
    asked = []

    def weigh_tasks(stages):
        asked.append({task: stage.items for task, stage in stages.items()})
        return {
            task: [
                weigh(BY_RELATION, rule, before[: stage.items], after[task][: stage.items], stage)
            ]
            for task, stage in stages.items()
        }

    plans = dict.fromkeys(candidates, plan_stages({("acc", None): rule}, 4000))
    return settle(plans, weigh_tasks)[0], asked


def test_each_task_stops_when_its_own_verdict_is_settled():
    verdict, asked = staged(Rule(tolerance=0.02), same=2000, ruined=0, slightly=1950)
    assert verdict == "fail"
    assert asked[0] == {"same": 400, "ruined": 400, "slightly": 400}
    assert asked[1:] == [{"slightly": items} for items in (800, 1600, 4000)][: len(asked) - 1]
    assert len(asked) > 1


def test_a_task_that_its_items_cannot_decide_is_scored_whole_and_does_not_pass():
    verdict, asked = staged(Rule(tolerance=0.0005), same=2000)
    assert (verdict, asked) == ("inconclusive", [{"same": 4000}])


def test_a_task_that_can_never_pass_is_not_scored_to_the_end():
    verdict, asked = staged(Rule(tolerance=0.02), unscored=range(400), t=2000)
    assert (verdict, asked) == ("inconclusive", [{"t": 400}])


@pytest.mark.parametrize(
    ("floor", "verdict", "items"),
    [(0.3, "pass", 400), (0.7, "fail", 400), (0.5, "pass", 4000), (0.501, "fail", 4000)],
)
def test_a_floor_is_settled_early_only_when_the_sample_is_clear_of_it(floor, verdict, items):
    found, asked = staged(Rule(tolerance=0.02, floor=floor), t=2000)
    assert (found, asked[-1]["t"]) == (verdict, items)


@pytest.mark.parametrize(("metric", "small"), [(BY_RELATION, 50), (BY_ITEM, 10)])
def test_the_first_items_hold_the_relations_as_the_metric_weighs_them(metric, small):
    assert Counter(o.group for o in mixed_order(UNEVEN, metric, seed=0)[:100])["small"] == small


def test_a_sample_that_weighs_relations_alike_does_not_stand_for_a_mean_over_items():
    assert not can_be_sampled(BY_ITEM, lead=BY_RELATION)
    assert can_be_sampled(BY_RELATION, lead=BY_ITEM)


def test_the_order_depends_on_the_seed_and_not_on_the_file():
    order = mixed_order(UNEVEN, BY_ITEM, seed=0)
    assert order == mixed_order(UNEVEN[::-1], BY_ITEM, seed=0) != mixed_order(UNEVEN, BY_ITEM, 1)


@pytest.mark.parametrize(
    ("usual", "relations", "tolerance"),
    [
        (0.02, [""] * 34039, 0.02),
        (0.02, [""] * 1000, 0.05),
        (0.03, [""] * 34039, 0.03),
        (0.03, ["large"] * 34039 + ["small"] * 25, 0.14),
        (0.03, [""] * 4, 0.2),
    ],
)
def test_the_default_tolerance_widens_on_few_items_up_to_a_limit(usual, relations, tolerance):
    assert default_tolerance(usual, BY_RELATION, relations) == tolerance


def test_the_simulated_suite_is_checked_rightly_and_cheaply(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from check_simulation import equal_models, false_passes, simulated_tasks, with_headlines

    tasks, random = simulated_tasks(), np.random.default_rng(0)
    verdicts, costs, _ = equal_models(tasks, 20, random)
    assert np.mean(verdicts == "pass") > 0.8
    assert np.mean(costs) < 0.1
    assert np.mean([false_passes(task, 4, random) for task in with_headlines(tasks).values()]) < 0.1
