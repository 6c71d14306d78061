"""Knowledge probes for lm-evaluation-harness. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from lm_eval_kprobe.common import KprobeError

if TYPE_CHECKING:
    from lm_eval_kprobe.api import evaluate, load_model
    from lm_eval_kprobe.harness.registration import register
    from lm_eval_kprobe.harness.task import ProbeTask
    from lm_eval_kprobe.running.runner import Result

__all__ = ["KprobeError", "ProbeTask", "Result", "evaluate", "load_model", "register"]

# Imported on first use, since most of these load torch.
_HOMES = {
    "ProbeTask": "harness.task",
    "Result": "running.runner",
    "evaluate": "api",
    "load_model": "api",
    "register": "harness.registration",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
