"""Loads models, and runs tasks."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, overload

import torch

from lm_eval_kprobe.api.records import RunOptions, records_as_files
from lm_eval_kprobe.common import KprobeError, first_line
from lm_eval_kprobe.harness.adapters import LM
from lm_eval_kprobe.harness.backend import KprobeLM
from lm_eval_kprobe.harness.catalog import TaskName, find_tasks, is_one_task
from lm_eval_kprobe.harness.runners import runner_for
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.local.network import evaluating
from lm_eval_kprobe.results.in_memory import Result, Results
from lm_eval_kprobe.running.plan import LoadedTask
from lm_eval_kprobe.running.runner import Runner


def load_model(pretrained: Any, *, device: str | None = None, **model_args: Any) -> LM:
    """Load a causal or a masked model, as `--model kprobe` does.

    `pretrained` is a name, a folder or a transformers model. The device is a GPU if there is one.
    `model_args` are those of the harness's `hf` backend, such as `dtype` or `batch_size`.
    """
    # The harness would take a model that is being trained out of that mode for good.
    is_module = isinstance(pretrained, torch.nn.Module)
    try:
        with evaluating(pretrained) if is_module else nullcontext():
            return KprobeLM(pretrained, device=device or "auto", **model_args)
    # transformers reports a bad name, argument or device, or a missing package, with any of these.
    except (AssertionError, AttributeError, ImportError, OSError, TypeError, ValueError) as error:
        name = getattr(pretrained, "name_or_path", pretrained)
        raise KprobeError(
            f"Could not load {name} ({first_line(error)}). "
            "Check the name or the folder, the model's arguments, and the network."
        ) from error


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
    group, a glob, or a list of those. `options` are what `--metadata` takes under "kprobe"; in
    place of a file they take a list of dicts or a DataFrame. Bad input raises `KprobeError`.
    """
    tasks: list[Any] = list(task) if isinstance(task, list | tuple | set) else [task]
    with records_as_files(options or {}) as (with_files, labels):
        definitions = find_tasks(tasks, with_files)
        used = {file for definition in definitions for file in definition.own_files().values()}
        for file in labels.keys() - used:
            raise KprobeError(f"None of these tasks takes {labels[file]}. Name one that does.")
        plans = [LoadedTask(definition).plan(limit=limit) for definition in definitions]
    runner = Runner(model) if isinstance(model, Model) else runner_for(as_lm(model))
    results = runner.run(plans)
    for files in (result.record.own_files for result in results):
        files.update({option: labels[file] for option, file in files.items() if file in labels})
    return results[0] if is_one_task(task) else Results(results)


def as_lm(model: Any) -> LM:
    return model if isinstance(model, LM) else load_model(model)
