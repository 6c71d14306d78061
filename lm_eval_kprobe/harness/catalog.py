"""Reads task YAMLs as the harness does."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from yaml import YAMLError

from lm_eval_kprobe.common import KprobeError, shipped_folder, suggestion, warn_once
from lm_eval_kprobe.running.definition import (
    TaskDefinition,
    accepted_options,
    define_task,
    split_scopes,
)


@cache
def _shipped() -> TaskManager:
    return TaskManager(include_defaults=False, include_path=shipped_folder("tasks"))


def tags_of(config: Mapping[str, Any]) -> list[str]:
    """Return a task's tags. The harness removes them from the configuration that it passes on."""
    source = Path((config.get("metadata") or {}).get("config_source", ""))
    if source.is_file():
        config = load_yaml(source, resolve_func=False)
    tags = config.get("tag") or []
    return [tags] if isinstance(tags, str) else list(tags)


def check_options(run_options: object, tasks: Sequence[TaskDefinition]) -> None:
    """Make the checks that need to know all tasks of the run."""
    plain, scoped = split_scopes(run_options)
    running = {name for task in tasks for name in (task.name, *task.tags)}
    known = {*_shipped().all_subtasks, *_shipped().all_tags, *running}
    for scope in scoped:
        if scope not in known:
            raise KprobeError(
                f"Options are scoped to {scope!r}, which is no task or tag. "
                f"{suggestion(scope, known)}"
            )
    accepted = {option for task in tasks for option in accepted_options(task.probe, task.setup)}
    if unused := (plain.keys() - accepted) | (scoped.keys() - running):
        warn_once(f"These options apply to no task of this run: {', '.join(sorted(unused))}.")


def find_task(task: str, run_options: Mapping[str, Any]) -> TaskDefinition:
    """Define a shipped task by its name, or the user's own by the path of its YAML."""
    names = _shipped().all_subtasks
    if task in names:
        path = _shipped().task_index[task].yaml_path
    elif task in _shipped().all_tasks:
        members = sorted(_shipped().task_index[task].tags or names)
        raise KprobeError(f"{task} stands for several tasks. Name one, such as {members[0]}.")
    elif not (path := Path(task)).is_file():
        raise KprobeError(f"There is no task {task!r}. {suggestion(task, names)}")
    try:
        config = load_yaml(path, resolve_func=False)
    except (OSError, ValueError, YAMLError) as error:
        raise KprobeError(
            f"{path} is no task YAML ({error}). Name a task, or correct it."
        ) from error
    definition = define_task(config, tags_of(config), run_options)
    check_options(run_options, [definition])
    return definition
