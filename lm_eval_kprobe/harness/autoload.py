"""Registers the plugin when, and only when, lm_eval is imported.

The wheel installs this file as a top-level module, which a .pth file imports whenever Python
starts. So it imports only what the interpreter has loaded already. KPROBE_AUTOLOAD=0 turns it off.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_STEPS = {"lm_eval.models": "register_backend", "lm_eval.tasks": "register_tasks"}


class _Watcher:
    """A finder that finds nothing itself, but follows up the import of two modules."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        """Return a spec that registers the plugin after import, for lm_eval.models and .tasks."""
        if name not in _STEPS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def import_then_register_plugin(module: "ModuleType") -> None:
            execute(module)
            _register(_STEPS[name])

        spec.loader.exec_module = import_then_register_plugin  # type: ignore[method-assign]
        return spec


def _register(step: str) -> None:
    """Call the function `step` of registration.py, and print any error in place of raising it."""
    try:
        from lm_eval_kprobe.harness import registration

        getattr(registration, step)()
    except Exception as error:  # noqa: BLE001 (a broken plugin must not break the harness)
        print(
            f"lm-eval-kprobe could not register itself: {error!r}. "
            "Reinstall it, or set KPROBE_AUTOLOAD=0.",
            file=sys.stderr,
        )


if os.environ.get("KPROBE_AUTOLOAD") != "0":
    sys.meta_path.insert(0, _Watcher())
