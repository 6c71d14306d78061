"""Runs the harness in this process, with only our tasks indexed."""

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from lm_eval_kprobe.common import shipped_folder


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
