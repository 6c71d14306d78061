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


def register() -> None:
    """Add our tasks and backend to the harness, where the import hook is turned off.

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
    _explain_errors(CachingLM, "__init__", (OSError, sqlite3.Error), _unusable_cache)
    _explain_errors(RemoteTokenizer, "_validate_server", (RuntimeError,), _no_remote_tokenizer)


def _explain_errors(
    owner: type,
    method: str,
    errors: tuple[type[Exception], ...],
    explained: Callable[..., KprobeError],
) -> None:
    """Make a method raise `explained(error, *its arguments)` in the place of its errors."""
    original = getattr(owner, method)

    def explaining(*args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except errors as error:
            print_errors_plainly()
            raise explained(error, *args, **kwargs) from error

    _replace_once(owner, method, explaining)


def _unusable_cache(error: Exception, _: object, lm: object, cache_db: str) -> KprobeError:
    return unusable_cache(error, cache_db)


def _no_remote_tokenizer(error: Exception, _: object) -> KprobeError:
    return KprobeError(
        f"The server does not offer its tokenizer ({first_line(error)}). Start it with `vllm serve "
        "--enable-tokenizer-info-endpoint`, or give tokenizer_backend=huggingface in --model_args."
    )


def register_tasks() -> None:
    """Add our tasks to the harness."""
    _include_our_folder()
    _index_our_folder_once()
    _load_before_the_model()
    _store_options_only_with_our_tasks()


def _include_our_folder() -> None:
    """Index our folder after the built-in tasks, and before the user's `include_path`."""
    from lm_eval.tasks import TaskManager

    original = TaskManager.__init__
    signature = inspect.signature(original)
    folder = shipped_folder("tasks")

    def init(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        given = call.arguments.get("include_path") or []
        paths = list(given) if isinstance(given, list | tuple) else [given]
        if call.arguments.get("include_defaults", True):
            call.arguments["include_path"] = [folder, *paths]
        original(*call.args, **call.kwargs)

    _replace_once(TaskManager, "__init__", init)


def _index_our_folder_once() -> None:
    """Skip repeats of our folder, which the user may name too: each task would warn."""
    from lm_eval.tasks.manager import TaskIndex

    original = TaskIndex.build
    folder = shipped_folder("tasks")

    def build(paths: Iterable[Path], **kwargs: Any) -> Any:
        paths = list(paths)
        ours = [place for place, path in enumerate(paths) if Path(path).resolve() == folder]
        return original([p for place, p in enumerate(paths) if place not in ours[:-1]], **kwargs)

    _replace_once(TaskIndex, "build", build)


def _load_before_the_model() -> None:
    """Read our tasks' data before the model is loaded, so that a failed download shows at once."""
    from lm_eval.config.evaluate_config import EvaluatorConfig

    original = EvaluatorConfig.process_tasks

    def process_tasks(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = (self.tasks if isinstance(self.tasks, str) else ",".join(self.tasks)).split(",")
        manager = original(self, *args, **kwargs)
        suites = _index_suites(given, manager.task_index)
        # The harness cannot build a group that is given by its path, only one that it knows.
        self.tasks = [
            task["group"] if isinstance(task, dict) and task.get("group") in suites else task
            for task in self.tasks
        ]
        names = [task for task in self.tasks if isinstance(task, str)]
        if ours := [name for name in names if name.startswith("kprobe") or name in suites]:
            from lm_eval_kprobe.harness.task import load_early

            load_early(manager.load(ours)["tasks"].values())
        return manager

    _replace_once(EvaluatorConfig, "process_tasks", process_tasks)


def _index_suites(given: Iterable[str], index: dict[str, Any]) -> list[str]:
    """Check the suites among some names and paths, add their YAMLs to `index`, and name them."""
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


def _store_options_only_with_our_tasks() -> None:
    """Leave our options, which may hold a judge's key, out of other tasks' stored metadata."""
    from lm_eval.api.task import Task

    original = Task.dump_config

    def dump_config(task: Task) -> Any:
        config = original(task)  # a copy, to which `ProbeTask` adds its record
        config.get("metadata", {}).pop("kprobe", None)
        return config

    _replace_once(Task, "dump_config", dump_config)


def _replace_once(owner: type, method: str, wrapper: Callable[..., Any]) -> None:
    """Put a wrapper in the place of a class's method, unless we have wrapped it already."""
    if not hasattr(original := getattr(owner, method), "wrapped_by_kprobe"):
        vars(functools.update_wrapper(wrapper, original))["wrapped_by_kprobe"] = True
        is_static = isinstance(inspect.getattr_static(owner, method), staticmethod)
        setattr(owner, method, staticmethod(wrapper) if is_static else wrapper)
