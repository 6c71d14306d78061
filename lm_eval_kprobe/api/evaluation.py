"""Runs tasks on a model."""

from collections.abc import Sequence
from typing import Any, overload

from lm_eval_kprobe.api.records import RunOptions, records_as_files
from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.harness.adapters import runner_for
from lm_eval_kprobe.harness.catalog import TaskName, find_tasks, import_plugins, is_one_task
from lm_eval_kprobe.harness.loading import as_lm
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.results.result import Result, Results
from lm_eval_kprobe.running.plan import LoadedTask, Plan
from lm_eval_kprobe.running.runner import Runner


@overload
def evaluate(
    model: Any,
    task: list[Any] | tuple[Any, ...],
    *,
    limit: int | None = None,
    options: RunOptions = None,
) -> Results: ...
@overload
def evaluate(
    model: Any, task: TaskName, *, limit: int | None = None, options: RunOptions = None
) -> Any: ...
def evaluate(
    model: Any,
    task: TaskName | Sequence[TaskName],
    *,
    limit: int | None = None,
    options: RunOptions = None,
) -> Result | Results:
    """Run one task and return its `Result`, or several and return their `Results`.

    `model` is a name, a folder, a transformers model, what `load_model` returned, any model of the
    harness, or an edited model. `task` is a name, a YAML's path, a `Probe`'s class, a tag, a
    suite, a glob, or a list of those. `limit` is the most items to test of each task. `options`
    are what `--metadata` takes under "kprobe"; in place of a file they take a list of dicts or a
    DataFrame. Bad input raises `KprobeError`.
    """
    plans, labels = load_plans(task, limit, options)
    runner = Runner(model) if isinstance(model, Model) else runner_for(as_lm(model))
    results = run_plans(runner, plans, labels)
    return results[0] if is_one_task(task) else Results(results)


def load_plans(
    task: TaskName | Sequence[TaskName], limit: int | None, options: RunOptions
) -> tuple[list[Plan], dict[str, str]]:
    """Load the tasks' data and choose their items. Also label any temporary input files."""
    tasks: list[Any] = list(task) if isinstance(task, list | tuple | set) else [task]
    import_plugins(tasks, (options or {}).get("editor"))
    with records_as_files(options or {}) as (with_files, labels):
        definitions = find_tasks(tasks, with_files)
        used = {file for definition in definitions for file in definition.own_files().values()}
        for file in labels.keys() - used:
            raise KprobeError(f"None of these tasks takes {labels[file]}. Name one that does.")
        return [LoadedTask(definition).plan(limit=limit) for definition in definitions], labels


def run_plans(runner: Runner, plans: Sequence[Plan], labels: dict[str, str]) -> list[Result]:
    """Run the plans, and record each temporary input file under its label instead of its path."""
    results = runner.run(plans)
    for files in (result.record.own_files for result in results):
        files.update({option: labels[file] for option, file in files.items() if file in labels})
    return results
