"""The whole suite on the published data, with tiny models."""

import math

import pytest
import tiny
from harness_run import QUICK_OPTIONS, harness, record
from lm_eval.utils import make_table

from lm_eval_kprobe.stats.suite import shipped_suite_of

pytestmark = pytest.mark.slow


def assert_all_24_tasks_ran(results):
    assert len(results["configs"]) == 24
    for task in results["configs"]:
        stored = record(results, task)
        headlines = [metric["name"] for metric in stored["metrics"] if metric["headline"]]
        assert all(m["description"] and m["range"] != [None, None] for m in stored["metrics"])
        assert ("skill,none" in results["results"][task]) == bool(headlines)
        assert len(headlines) == (task != "kprobe_commonsense_opposites")
        assert all(math.isfinite(results["results"][task][f"{name},none"]) for name in headlines)


def test_a_masked_model_runs_all_tasks_by_glob(published):
    assert_all_24_tasks_ran(harness(tiny.lm("bert"), ["kprobe_*"], QUICK_OPTIONS, limit=2))


def test_a_causal_model_runs_the_suite_which_ends_with_the_families_and_the_index(published):
    options = QUICK_OPTIONS | {"relations": ["P30"], "test_facts": 6, "test_heads": 2}
    options |= {"kprobe_commonsense_opposites": {"test_heads": 1}}
    results = harness(tiny.lm("gpt2"), ["kprobe"], options, limit=40)
    assert_all_24_tasks_ran(results)

    families = shipped_suite_of("kprobe_bear").families
    skills = {name: row.get("skill,none") for name, row in results["results"].items()}
    for family, weights in families.items():
        expected = sum(weight * max(0, skills[task]) for task, weight in weights.items())
        assert skills[f"kprobe::{family}"] == pytest.approx(expected)
    assert skills["kprobe"] == pytest.approx(sum(skills[f"kprobe::{f}"] for f in families) / 4)

    groups = results["groups"]
    assert groups["kprobe"]["skill_stderr,none"] > 0
    duals = [max(0, skill) for task, skill in skills.items() if "_dual_" in task]
    assert groups["kprobe::robustness"]["skill,none"] == pytest.approx(sum(duals) / 4)
    cats = [row["acc,none"] for task, row in results["results"].items() if "_cats_" in task]
    assert groups["kprobe::cats"]["acc,none"] == pytest.approx(sum(cats) / 8)
    rows = [
        line.split("|")[1] for line in make_table(results, "groups").splitlines() if "skill" in line
    ]
    assert [row.strip(" -") for row in rows] == ["kprobe (the index)", *sorted(families)]
