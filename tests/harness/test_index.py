"""The harness's table of groups, on the published data."""

import pytest
import tiny
from harness_run import QUICK_OPTIONS, harness
from lm_eval.utils import make_table

from lm_eval_kprobe.stats.suite import FAMILIES


@pytest.mark.slow
def test_the_suite_ends_with_the_families_and_the_index(published):
    options = QUICK_OPTIONS | {"relations": ["P30"], "test_facts": 6, "test_heads": 2}
    options |= {"kprobe_commonsense_opposites": {"test_heads": 1}}
    results = harness(tiny.lm("gpt2"), ["kprobe"], options, limit=40)
    skills = {name: row.get("skill,none") for name, row in results["results"].items()}
    for family, weights in FAMILIES.items():
        expected = sum(weight * max(0, skills[task]) for task, weight in weights.items())
        assert skills[f"kprobe::{family}"] == pytest.approx(expected)
    assert skills["kprobe"] == pytest.approx(sum(skills[f"kprobe::{f}"] for f in FAMILIES) / 4)
    assert results["groups"]["kprobe"]["skill_stderr,none"] > 0
    rows = [
        line.split("|")[1] for line in make_table(results, "groups").splitlines() if "skill" in line
    ]
    assert [row.strip(" -") for row in rows] == ["kprobe (the index)", *sorted(FAMILIES)]
