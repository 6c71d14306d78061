"""Finds tasks and suites by name, and reads their YAMLs as the harness does."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from yaml import YAMLError

from lm_eval_kprobe.common import KprobeError, shipped_folder, suggestion
from lm_eval_kprobe.plugins import importable
from lm_eval_kprobe.probes.registry import PROBES
from lm_eval_kprobe.running.definition import TaskDefinition, check_names, check_use, define_task
from lm_eval_kprobe.stats.suite import Suite, is_suite, shipped_suites

TaskName = str | os.PathLike[str] | type


@cache
def _shipped_index() -> TaskManager:
    """Return lm-eval's index of the task YAMLs that come with this package."""
    return TaskManager(include_defaults=False, include_path=shipped_folder("tasks"))


def shipped_tasks() -> list[str]:
    """Return the names of the tasks that come with the package."""
    return list(_shipped_index().all_subtasks)


def tags_of(config: Mapping[str, Any]) -> list[str]:
    """Return a task's tags, from its YAML file if there is one, or else from `config`."""
    source = Path((config.get("metadata") or {}).get("config_source", ""))
    if source.is_file():
        config = load_yaml(source, resolve_func=False)
    tags = config.get("tag") or []
    return [tags] if isinstance(tags, str) else list(tags)


def check_options(run_options: object, tasks: Sequence[TaskDefinition]) -> None:
    """Refuse, or warn of, options that would have no effect on these tasks."""
    check_names(run_options, tasks)
    check_use(run_options, tasks, {*_shipped_index().all_subtasks, *_shipped_index().all_tags})


def is_one_task(task: object) -> bool:
    """Tell whether `task` names one task, and not a tag, group, suite, glob or list."""
    if not isinstance(task, str | os.PathLike):
        return isinstance(task, type)
    if task not in _shipped_index().task_index and Path(task).is_file():
        return not _is_group(_read_task_config(Path(task)))
    return task in _shipped_index().all_subtasks or ":" in str(task)


def import_plugins(tasks: Sequence[TaskName], editor: object = None) -> None:
    """Import the tasks' probes and the editor, so that their options are known."""
    for source, _ in (found for task in tasks for found in _sources(task)):
        with importable(source.parent if isinstance(source, Path) else Path()):
            if isinstance(probe := _read_task_config(source).get("probe"), str):
                PROBES[probe].options_for({"editor": editor} if editor else {})


def find_tasks(tasks: Sequence[TaskName], run_options: Mapping[str, Any]) -> list[TaskDefinition]:
    """Return the definitions of the named tasks, with tags, suites and globs expanded."""
    suites: dict[Path | type, Suite | None] = {}
    for source, suite in (found for task in tasks for found in _sources(task)):
        if (other := suites.get(source)) and suite and suite != other:
            raise KprobeError(f"The suites {other.name} and {suite.name} share a task. Name one.")
        suites[source] = suite or other
    found = []
    for source, suite in suites.items():
        definition = define_task(config := _read_task_config(source), tags_of(config), run_options)
        found.append(replace(definition, suite=suite or definition.suite))
    if not found:
        raise KprobeError("No task is named. Name one, such as kprobex_mini.")
    name, uses = Counter(task.name for task in found).most_common(1)[0]
    if uses > 1:
        raise KprobeError(f"{uses} of the tasks are called {name}. Rename one in its YAML.")
    check_options(run_options, found)
    return found


def find_task(task: str, run_options: Mapping[str, Any]) -> TaskDefinition:
    """Return the definition of one task, by name or YAML path. Refuse a name for several."""
    if not is_one_task(task):
        first = _read_task_config(_sources(task)[0][0])["task"]
        raise KprobeError(f"{task} stands for several tasks. Name one, such as {first}.")
    return find_tasks([task], run_options)[0]


def _sources(task: Any) -> list[tuple[Path | type, Suite | None]]:
    """Return the YAMLs or the probe behind one entry of a list of tasks, each with its suite."""
    index = _shipped_index().task_index
    if isinstance(task, type):
        return [(task, None)]
    if not isinstance(task, str | os.PathLike):
        raise KprobeError(f"{task!r} is no task. Give a name, a YAML's path or a Probe's class.")
    if task in _shipped_index().all_tags:
        members = sorted(index[task].tags)
    elif task in index or Path(task).is_file():
        file = index[task].yaml_path if task in index else Path(task).resolve()
        if not _is_group(_read_task_config(file)):
            return [(file, None)]
        suite, files = read_suite(file)
        return [(member, suite) for member in files]
    elif ":" in str(task) and Path(task).suffix != ".yaml":
        return [(PROBES[str(task)], None)]
    elif not (members := _shipped_index().match_tasks([str(task)])):
        raise KprobeError(f"There is no task {str(task)!r}. {suggestion(str(task), index)}")
    return [source for member in members for source in _sources(member)]


def read_suite(file: Path) -> tuple[Suite, list[Path]]:
    """Read and check a suite's YAML. Return the suite, and the YAMLs of its tasks."""
    suite = Suite.from_yaml(_read_task_config(file))
    is_taken = suite.name.startswith(("kprobe_", "kprobex_")) or suite.name in suite.tasks
    if suite.name in _shipped_index().task_index:
        is_taken |= suite not in shipped_suites()
    if is_taken:
        raise KprobeError(
            f"{file} calls its suite {suite.name}. Choose a name that no task or shipped suite "
            "has, and that does not begin with kprobe_ or kprobex_."
        )
    return suite, [_member_file(task, file) for task in suite.tasks]


def _is_group(config: Mapping[str, Any]) -> bool:
    """Tell whether a YAML is meant as a suite, even if it is not a valid one."""
    return "group" in config or isinstance(config.get("task"), list) or is_suite(config)


def _member_file(task: str, suite: Path) -> Path:
    """Find the YAML of a suite's task: a shipped one, or TASK.yaml beside the suite's."""
    if task in shipped_tasks():
        return Path(_shipped_index().task_index[task].yaml_path)
    if task in _shipped_index().all_tags:
        raise KprobeError(f"{suite} lists the tag {task}. List each of its tasks instead.")
    if not (own := suite.with_name(f"{task}.yaml")).is_file():
        raise KprobeError(
            f"{suite} lists {task!r}, which is no shipped task, and there is no {own.name} beside "
            f"it. {suggestion(task, shipped_tasks())}"
        )
    if (named := _read_task_config(own).get("task")) != task:
        raise KprobeError(f"{own} calls its task {named!r}. For {suite.name}, call it {task!r}.")
    return own


def _read_task_config(source: Path | type) -> dict[str, Any]:
    """Read a task's or suite's YAML, or register a probe's class and return a config for it."""
    if isinstance(source, type):
        return {"task": source.__name__, "probe": PROBES.add(source)}
    try:
        config: dict[str, Any] = load_yaml(source, resolve_func=False)
        metadata = {**(config.get("metadata") or {}), "config_source": str(source)}
    except (OSError, TypeError, ValueError, YAMLError) as error:
        raise KprobeError(
            f"{source} is no task YAML ({error}). Correct it, and save it as UTF-8."
        ) from error
    return config | {"metadata": metadata}
