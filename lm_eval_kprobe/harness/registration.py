"""Makes the harness find our tasks and backend. Each step does nothing if it is not needed."""

import functools
import inspect
import sqlite3
from collections.abc import Callable, Iterable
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
    from lm_eval.tasks.manager import TaskIndex

    original = EvaluatorConfig.process_tasks

    def process_tasks(self: Any, *args: Any, **kwargs: Any) -> Any:
        manager = original(self, *args, **kwargs)
        for place, task in enumerate(self.tasks):
            # The harness cannot build a group that is given by its path, only one that it knows.
            if isinstance(task, dict) and "suite" in (task.get("metadata") or {}):
                manager.task_index[task["group"]] = TaskIndex.entry_from_config(task)
                self.tasks[place] = task["group"]
        if ours := [t for t in self.tasks if isinstance(t, str) and t.startswith("kprobe")]:
            from lm_eval_kprobe.harness.task import load_early

            load_early(manager.load(ours)["tasks"].values())
        return manager

    _replace_once(EvaluatorConfig, "process_tasks", process_tasks)


def _replace_once(owner: type, method: str, wrapper: Callable[..., Any]) -> None:
    if not hasattr(original := getattr(owner, method), "wrapped_by_kprobe"):
        vars(functools.update_wrapper(wrapper, original))["wrapped_by_kprobe"] = True
        is_static = isinstance(inspect.getattr_static(owner, method), staticmethod)
        setattr(owner, method, staticmethod(wrapper) if is_static else wrapper)
