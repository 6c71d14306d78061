"""Makes the harness find our tasks and backend. Each step does nothing if it is not needed."""

import functools
import inspect
import sqlite3
from pathlib import Path
from typing import Any

from lm_eval_kprobe.common import print_errors_plainly, shipped_folder, unusable_cache


def register() -> None:
    """Do by hand what the import hook does. Call it before a `TaskManager` is built."""
    register_backend()
    register_tasks()


def register_backend() -> None:
    # The harness loads its own models only into an empty registry, so they must come first.
    import lm_eval.models  # noqa: F401
    from lm_eval.api.registry import model_registry

    if "kprobe" not in model_registry:
        model_registry.register("kprobe", target="lm_eval_kprobe.harness.backend:KprobeLM")
    _explain_unusable_caches()


def _explain_unusable_caches() -> None:
    """The harness opens the file of --use_cache before any code of ours runs."""
    from lm_eval.api.model import CachingLM

    original = CachingLM.__init__
    if getattr(original, "explains_errors", False):
        return

    @functools.wraps(original)
    def init(self: Any, lm: Any, cache_db: str) -> None:
        try:
            original(self, lm, cache_db)
        except (OSError, sqlite3.Error) as error:
            print_errors_plainly()
            raise unusable_cache(error, cache_db) from error

    init.explains_errors = True  # type: ignore[attr-defined]
    CachingLM.__init__ = init


def register_tasks() -> None:
    """Index our folder after the built-in tasks, and before the user's `include_path`."""
    from lm_eval.tasks import TaskManager

    original = TaskManager.__init__
    if getattr(original, "finds_kprobe", False):
        return
    signature = inspect.signature(original)
    folder = shipped_folder("tasks")

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        given = call.arguments.get("include_path") or []
        paths = list(given) if isinstance(given, list | tuple) else [given]
        is_given = any(Path(path).resolve() == folder for path in paths)
        if call.arguments.get("include_defaults", True) and not is_given:
            call.arguments["include_path"] = [folder, *paths]
        original(*call.args, **call.kwargs)

    init.finds_kprobe = True  # type: ignore[attr-defined]
    TaskManager.__init__ = init
