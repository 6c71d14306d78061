"""The whole suite on the published data, with tiny models."""

import math

import pytest
import tiny
from harness_run import QUICK_OPTIONS, harness, record


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tasks"), [("gpt2", "kprobe_*"), ("bert", "kprobe")])
def test_all_24_tasks_run_by_glob_and_by_group(published, family, tasks):
    results = harness(tiny.lm(family), [tasks], QUICK_OPTIONS, limit=2)
    assert len(results["configs"]) == 24
    for task in results["configs"]:
        stored = record(results, task)
        headlines = [metric["name"] for metric in stored["metrics"] if metric["headline"]]
        assert all(m["description"] and m["range"] != [None, None] for m in stored["metrics"])
        assert ("skill,none" in results["results"][task]) == bool(headlines)
        assert len(headlines) == (task != "kprobe_commonsense_opposites")
        assert all(math.isfinite(results["results"][task][f"{name},none"]) for name in headlines)
    if tasks == "kprobe":
        cats = [row["acc,none"] for task, row in results["results"].items() if "_cats_" in task]
        assert results["groups"]["kprobe::cats"]["acc,none"] == pytest.approx(sum(cats) / 8)
        # Two facts of two relations cannot be dealt to other subjects.
        assert math.isnan(results["groups"]["kprobe"]["skill,none"])
        duals = [row["skill,none"] for task, row in results["results"].items() if "_dual_" in task]
        robustness = results["groups"]["kprobe::robustness"]["skill,none"]
        assert robustness == pytest.approx(sum(max(0, skill) for skill in duals) / 4)
