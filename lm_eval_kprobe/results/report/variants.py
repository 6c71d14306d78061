"""Lets a report hold one model's runs of one task under several ways of editing."""

from collections.abc import Sequence

from more_itertools import map_reduce

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.results.names import variant
from lm_eval_kprobe.results.store import Run
from lm_eval_kprobe.stats.metrics import Outcome


def with_variants(runs: Sequence[Run]) -> Sequence[Run]:
    """If a model has several variants of a task, make each a task, and join each model's runs."""
    by_model = map_reduce(runs, lambda run: (run.model.name, run.model.fingerprint)).values()
    varied = {
        task
        for own in by_model
        for task in {task for run in own for task in run.tasks}
        if len({variant(r.tasks[task]) for r in own if task in r.tasks}) > 1
    }
    return [_joined(own, varied) for own in by_model] if varied else runs


def _joined(runs: Sequence[Run], varied: set[str]) -> Run:
    """Join one model's runs, and add the variant to the name of each task in `varied`."""
    sources: dict[str, tuple[Run, str]] = {}
    for run in runs:
        for task, record in run.tasks.items():
            name = f"{task} ({variant(record)})" if task in varied and variant(record) else task
            earlier, _ = sources.setdefault(name, (run, task))
            if earlier.tasks[task].signature != record.signature:
                raise KprobeError(
                    f"{earlier.file} and {run.file} both hold {name} for one model, with other "
                    "options or items. Leave one out."
                )
            if len(record.metrics) > len(earlier.tasks[task].metrics):  # it has more measures
                sources[name] = run, task
    tasks = {name: run.tasks[task] for name, (run, task) in sorted(sources.items())}
    launch = runs[0].launch.model_copy(update={"limit": None})  # each task's record has its own

    def outcomes(name: str) -> list[Outcome]:
        run, task = sources[name]
        return run.outcomes(task)

    return Run(runs[0].file, tasks, launch=launch, outcome_source=outcomes)
