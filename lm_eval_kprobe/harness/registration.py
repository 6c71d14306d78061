"""Makes the harness find our tasks and backend. Each step does nothing if it is not needed."""

import functools
import inspect
import sqlite3
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm_eval_kprobe.common import (
    KprobeError,
    first_line,
    print_errors_plainly,
    shipped_folder,
    unusable_cache,
)

Function = Callable[..., Any]


def register() -> None:
    """Add our tasks and backend to the harness by hand, for when the import hook is off.

    Call it before a `TaskManager` is built.
    """
    register_backend()
    register_tasks()


def register_backend() -> None:
    """Add `--model kprobe` to the harness."""
    # The harness loads its own models only into an empty registry, so they must come first.
    import lm_eval.models  # noqa: F401
    from lm_eval.api.model import CachingLM
    from lm_eval.api.registry import model_registry
    from lm_eval.utils import RemoteTokenizer

    if "kprobe" not in model_registry:
        model_registry.register("kprobe", target="lm_eval_kprobe.harness.backend:KprobeLM")
    # The harness does these two things before any code of ours runs.
    _wrap(CachingLM, "__init__", _explain_unusable_cache)
    _wrap(RemoteTokenizer, "_validate_server", _explain_missing_tokenizer)


def register_tasks() -> None:
    """Add our tasks to the harness."""
    from lm_eval.api.task import Task
    from lm_eval.config.evaluate_config import EvaluatorConfig
    from lm_eval.tasks.manager import TaskIndex, TaskManager

    _wrap(TaskManager, "__init__", _include_our_folder)
    _wrap(TaskIndex, "build", _index_our_folder_once)
    _wrap(EvaluatorConfig, "process_tasks", _load_before_the_model)
    _wrap(Task, "dump_config", _dump_config_without_our_options)


def _wrap(owner: type, name: str, wrapper: Function) -> None:
    """Make a class's method call `wrapper(original, *arguments)`, unless we have wrapped it."""
    if hasattr(original := getattr(owner, name), "wrapped_by_kprobe"):
        return

    @functools.wraps(original)
    def call_through_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(call_through_wrapper)["wrapped_by_kprobe"] = True
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(call_through_wrapper) if is_static else call_through_wrapper)


def _explain_unusable_cache(original: Function, caching: object, lm: object, cache_db: str) -> None:
    """Open the file of `--use_cache`, or raise an error that says how to fix it."""
    try:
        original(caching, lm, cache_db)
    except (OSError, sqlite3.Error) as error:
        print_errors_plainly()
        raise unusable_cache(error, cache_db) from error


def _explain_missing_tokenizer(original: Function, tokenizer: object) -> None:
    """Check that a server offers its tokenizer, or raise an error that says how to get one."""
    try:
        original(tokenizer)
    except RuntimeError as error:
        print_errors_plainly()
        raise KprobeError(
            f"The server does not offer its tokenizer ({first_line(error)}). Start it with "
            "`vllm serve --enable-tokenizer-info-endpoint`, or give tokenizer_backend=huggingface "
            "in --model_args."
        ) from error


def _include_our_folder(original: Function, *args: Any, **kwargs: Any) -> None:
    """Run `TaskManager.__init__` with our task folder added, unless built-in tasks are off."""
    call = inspect.signature(original).bind(*args, **kwargs)
    given = call.arguments.get("include_path") or []
    paths = list(given) if isinstance(given, list | tuple) else [given]
    if call.arguments.get("include_defaults", True):
        call.arguments["include_path"] = [shipped_folder("tasks"), *paths]
    original(*call.args, **call.kwargs)


def _index_our_folder_once(original: Function, paths: Iterable[Path], **kwargs: Any) -> Any:
    """Run `TaskIndex.build` on `paths`, keeping only the last mention of our task folder."""
    paths, folder = list(paths), shipped_folder("tasks")
    ours = [place for place, path in enumerate(paths) if Path(path).resolve() == folder]
    return original([p for place, p in enumerate(paths) if place not in ours[:-1]], **kwargs)


def _load_before_the_model(original: Function, config: Any, *args: Any, **kwargs: Any) -> Any:
    """Run lm-eval's `process_tasks`, and load our tasks' data now, so bad input fails early."""
    given = (config.tasks if isinstance(config.tasks, str) else ",".join(config.tasks)).split(",")
    manager = original(config, *args, **kwargs)
    suites = _index_suites(given, manager.task_index)
    # The harness cannot build a group that is given by its path, only one that it knows.
    config.tasks = [
        task["group"] if isinstance(task, dict) and task.get("group") in suites else task
        for task in config.tasks
    ]
    names = [task for task in config.tasks if isinstance(task, str)]
    if ours := [name for name in names if name.startswith("kprobe") or name in suites]:
        from lm_eval_kprobe.harness.task import load_early

        load_early(manager.load(ours)["tasks"].values())
    return manager


def _index_suites(given: Iterable[str], index: dict[str, Any]) -> list[str]:
    """Add the suite YAMLs named in --tasks to lm-eval's task index, and return their names."""
    from lm_eval.tasks._yaml_loader import load_yaml
    from lm_eval.tasks.manager import TaskIndex

    names = []
    for name in given:
        file = index[name].yaml_path if name in index else Path(name)
        if not (file and file.is_file()):
            continue
        metadata = (config := load_yaml(file, resolve_func=False)).get("metadata")
        if isinstance(metadata, dict) and "suite" in metadata and "group" in config:
            from lm_eval_kprobe.harness.catalog import read_suite

            print_errors_plainly()
            suite, files = read_suite(file.resolve())
            for task, path in [(suite.name, file), *zip(suite.tasks, files, strict=True)]:
                index[task] = replace(TaskIndex.entry_from_path(path), name=task)
            names.append(suite.name)
    return names


def _dump_config_without_our_options(original: Function, task: object) -> Any:
    """Return a task's dumped config without `metadata.kprobe`, which may hold an API key."""
    config = original(task)  # a copy, to which `ProbeTask` adds its record
    config.get("metadata", {}).pop("kprobe", None)
    return config
