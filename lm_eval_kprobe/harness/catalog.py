"""Reads task YAMLs as the harness does."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from yaml import YAMLError

from lm_eval_kprobe.common import KprobeError, shipped_folder, suggestion
from lm_eval_kprobe.probes.registry import PROBES
from lm_eval_kprobe.running.definition import TaskDefinition, check_names, check_use, define_task

TaskName = str | os.PathLike[str] | type


@cache
def _shipped() -> TaskManager:
    return TaskManager(include_defaults=False, include_path=shipped_folder("tasks"))


def shipped_tasks() -> list[str]:
    return list(_shipped().all_subtasks)


def tags_of(config: Mapping[str, Any]) -> list[str]:
    """Return a task's tags. The harness removes them from the configuration that it passes on."""
    source = Path((config.get("metadata") or {}).get("config_source", ""))
    if source.is_file():
        config = load_yaml(source, resolve_func=False)
    tags = config.get("tag") or []
    return [tags] if isinstance(tags, str) else list(tags)


def check_options(run_options: object, tasks: Sequence[TaskDefinition]) -> None:
    """Make the checks that need to know all tasks of the run."""
    check_names(run_options)
    check_use(run_options, tasks, {*_shipped().all_subtasks, *_shipped().all_tags})


def is_one_task(task: object) -> bool:
    """Tell a task's name, YAML or probe from a tag, a group, a glob or a list."""
    if not isinstance(task, str):
        return isinstance(task, type | os.PathLike)
    return task in _shipped().all_subtasks or Path(task).is_file() or ":" in task


def find_tasks(tasks: Sequence[TaskName], run_options: Mapping[str, Any]) -> list[TaskDefinition]:
    """Define each task that the names, tags, groups, globs, YAMLs and probes stand for, once."""
    sources = dict.fromkeys(source for task in tasks for source in _sources(task))
    found = [define_task(c, tags_of(c), run_options) for c in map(_config, sources)]
    if not found:
        raise KprobeError("No task is named. Name one, such as kprobex_mini.")
    name, uses = Counter(task.name for task in found).most_common(1)[0]
    if uses > 1:
        raise KprobeError(f"{uses} of the tasks are called {name}. Rename one in its YAML.")
    check_options(run_options, found)
    return found


def find_task(task: str, run_options: Mapping[str, Any]) -> TaskDefinition:
    """Define a shipped task by its name, or the user's own by the path of its YAML."""
    if not is_one_task(task):
        first = _config(_sources(task)[0])["task"]
        raise KprobeError(f"{task} stands for several tasks. Name one, such as {first}.")
    return find_tasks([task], run_options)[0]


def _sources(task: Any) -> list[Path | type]:
    """Return the YAMLs, or the probe, behind one entry of a list of tasks or of a group."""
    index = _shipped().task_index
    if isinstance(task, type):
        return [task]
    if isinstance(task, Mapping):
        members = task["task"] if isinstance(task["task"], list) else [task["task"]]
    elif not isinstance(task, str | os.PathLike):
        raise KprobeError(f"{task!r} is no task. Give a name, a YAML's path or a Probe's class.")
    elif task in _shipped().all_subtasks:
        return [index[task].yaml_path]
    elif task in index:
        members = sorted(index[task].tags) if task in _shipped().all_tags else [index[task].cfg]
    elif Path(task).is_file():
        return [Path(task).resolve()]
    elif ":" in str(task) and Path(task).suffix != ".yaml":
        return [PROBES[str(task)]]
    elif not (members := _shipped().match_tasks([str(task)])):
        raise KprobeError(f"There is no task {str(task)!r}. {suggestion(str(task), index)}")
    return [source for member in members for source in _sources(member)]


def _config(source: Path | type) -> dict[str, Any]:
    if isinstance(source, type):
        return {"task": source.__name__, "probe": PROBES.add(source)}
    try:
        config: dict[str, Any] = load_yaml(source, resolve_func=False)
    except (OSError, ValueError, YAMLError) as error:
        raise KprobeError(
            f"{source} is no task YAML ({error}). Name a task, or correct it."
        ) from error
    return config | {"metadata": {**(config.get("metadata") or {}), "config_source": str(source)}}
