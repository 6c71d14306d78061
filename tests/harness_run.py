"""Runs the harness in this process, with only our tasks indexed."""

import pytest
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from support import ROOT

from lm_eval_kprobe.common import shipped_folder

# The published tasks without helper models, and with few enough statements for a masked model.
QUICK_OPTIONS = {
    "edits": str(ROOT / "lm_eval_kprobe" / "data" / "mini" / "edits.jsonl"),
    "k": 2,
    "selection": "random",
    "order": "random",
    "sentences": "grammar",
    "relations": ["P30", "P413"],
}


def harness(model, tasks, options=None, *, also=(), **arguments):
    manager = TaskManager(
        include_defaults=False,
        include_path=[shipped_folder("tasks"), *also],
        metadata={} if options is None else {"kprobe": options},
    )
    return simple_evaluate(
        model, tasks=manager.match_tasks(tasks), task_manager=manager, **arguments
    )


def record(results, task):
    return results["configs"][task]["metadata"]["kprobe"]


def docs(results, task):
    return [sample["doc"] for sample in results["samples"][task]]


def numbers(results):
    return {
        (task, name): value
        for task, row in results["results"].items()
        for name, value in row.items()
        if isinstance(value, float)
    }


def assert_same_numbers(first, second):
    assert numbers(first)
    # cka is a ratio and can be large, so its tolerance is relative.
    assert numbers(first) == pytest.approx(numbers(second), rel=1e-4, abs=1e-4, nan_ok=True)
