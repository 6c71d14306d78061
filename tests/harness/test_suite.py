"""The whole suite on the published data, with tiny models."""

import math

import pytest
import tiny
from harness_run import harness, record
from support import ROOT

# No helper models, and few enough statements for a masked model.
OPTIONS = {
    "edits": str(ROOT / "lm_eval_kprobe" / "data" / "mini" / "edits.jsonl"),
    "k": 2,
    "selection": "random",
    "order": "random",
    "sentences": "grammar",
    "relations": ["P30", "P413"],
}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tasks"), [("gpt2", "kprobe_*"), ("bert", "kprobe")])
def test_all_24_tasks_run_by_glob_and_by_group(published, family, tasks):
    results = harness(tiny.lm(family), [tasks], OPTIONS, limit=2)
    assert len(results["configs"]) == 24
    for task in results["configs"]:
        stored = record(results, task)
        headlines = [metric["name"] for metric in stored["metrics"] if metric["headline"]]
        assert len(headlines) == (task != "kprobe_commonsense_opposites")
        assert all(math.isfinite(results["results"][task][f"{name},none"]) for name in headlines)
    if tasks == "kprobe":
        cats = [row["acc,none"] for task, row in results["results"].items() if "_cats_" in task]
        assert results["groups"]["kprobe::cats"]["acc,none"] == pytest.approx(sum(cats) / 8)
