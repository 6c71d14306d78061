"""Reads task YAMLs as the harness does."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from lm_eval_kprobe.common import KprobeError, shipped_folder, suggestion
from lm_eval_kprobe.running.definition import TaskDefinition, define_task, split_scopes


@cache
def _shipped() -> TaskManager:
    return TaskManager(include_defaults=False, include_path=shipped_folder("tasks"))


def tags_of(config: Mapping[str, Any]) -> list[str]:
    """Return a task's tags. The harness removes them from the configuration that it passes on."""
    source = Path(config["metadata"].get("config_source", ""))
    if source.is_file():
        config = load_yaml(source, resolve_func=False)
    tags = config.get("tag") or []
    return [tags] if isinstance(tags, str) else list(tags)


def check_scopes(run_options: object, other_names: set[str]) -> None:
    """Refuse options that are scoped to a name that is no task or tag."""
    known = {*_shipped().all_subtasks, *_shipped().all_tags, *other_names}
    for scope in split_scopes(run_options)[1]:
        if scope not in known:
            raise KprobeError(
                f"Options are scoped to {scope!r}, which is no task or tag. "
                f"{suggestion(scope, known)}"
            )


def find_task(task: str, run_options: Mapping[str, Any]) -> TaskDefinition:
    """Define a shipped task by its name, or the user's own by the path of its YAML."""
    if task in _shipped().all_subtasks:
        path = _shipped().task_index[task].yaml_path
    elif not (path := Path(task)).is_file():
        raise KprobeError(f"There is no task {task!r}. {suggestion(task, _shipped().all_subtasks)}")
    config = {"metadata": {}} | load_yaml(path, resolve_func=False)
    tags = tags_of(config)
    check_scopes(run_options, {config["task"], *tags})
    return define_task(config, tags, run_options)
