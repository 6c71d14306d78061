"""Makes the harness find our tasks and backend. Each step does nothing if it is not needed."""

import functools
import inspect
import sqlite3
from collections.abc import Iterable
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
    _include_our_folder()
    _index_our_folder_once()
    _load_before_the_model()


def _include_our_folder() -> None:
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
        if call.arguments.get("include_defaults", True):
            call.arguments["include_path"] = [folder, *paths]
        original(*call.args, **call.kwargs)

    init.finds_kprobe = True  # type: ignore[attr-defined]
    TaskManager.__init__ = init


def _index_our_folder_once() -> None:
    """The user may name it too, or the harness by our entry point. Each task would warn."""
    from lm_eval.tasks.manager import TaskIndex

    original = TaskIndex.build
    if getattr(original, "finds_kprobe", False):
        return
    folder = shipped_folder("tasks")

    @functools.wraps(original)
    def build(paths: Iterable[Path], **kwargs: Any) -> Any:
        paths = list(paths)
        ours = [place for place, path in enumerate(paths) if Path(path).resolve() == folder]
        return original([p for place, p in enumerate(paths) if place not in ours[:-1]], **kwargs)

    build.finds_kprobe = True  # type: ignore[attr-defined]
    TaskIndex.build = staticmethod(build)


def _load_before_the_model() -> None:
    """The command loads the model first, so a failed download would show only minutes later."""
    from lm_eval.config.evaluate_config import EvaluatorConfig

    original = EvaluatorConfig.process_tasks
    if getattr(original, "finds_kprobe", False):
        return

    @functools.wraps(original)
    def process_tasks(self: Any, *args: Any, **kwargs: Any) -> Any:
        manager = original(self, *args, **kwargs)
        if ours := [t for t in self.tasks if isinstance(t, str) and t.startswith("kprobe")]:
            from lm_eval_kprobe.harness.task import load_early

            load_early(manager.load(ours)["tasks"].values())
        return manager

    process_tasks.finds_kprobe = True  # type: ignore[attr-defined]
    EvaluatorConfig.process_tasks = process_tasks
