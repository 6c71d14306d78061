"""Knowledge probes for lm-evaluation-harness. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from lm_eval_kprobe.common import KprobeError

if TYPE_CHECKING:
    from lm_eval_kprobe.api.callback import KprobeCallback
    from lm_eval_kprobe.api.editing import edit
    from lm_eval_kprobe.api.evaluation import evaluate, load_model
    from lm_eval_kprobe.api.runs import compare, report
    from lm_eval_kprobe.data.inputs import Inputs
    from lm_eval_kprobe.editors.base import Edit, Editor
    from lm_eval_kprobe.harness.registration import register
    from lm_eval_kprobe.harness.task import ProbeTask
    from lm_eval_kprobe.models.base import Model
    from lm_eval_kprobe.models.edited import EditedModel
    from lm_eval_kprobe.models.queries import Gap, Sentence
    from lm_eval_kprobe.options import Options
    from lm_eval_kprobe.probes.base import Fit, Item, Probe
    from lm_eval_kprobe.results.in_memory import Result, Results
    from lm_eval_kprobe.stats.metrics import Metric
    from lm_eval_kprobe.stats.outcome import Outcome

__all__ = [
    "Edit",
    "EditedModel",
    "Editor",
    "Fit",
    "Gap",
    "Inputs",
    "Item",
    "KprobeCallback",
    "KprobeError",
    "Metric",
    "Model",
    "Options",
    "Outcome",
    "Probe",
    "ProbeTask",
    "Result",
    "Results",
    "Sentence",
    "compare",
    "edit",
    "evaluate",
    "load_model",
    "register",
    "report",
]

# Imported on first use, since many of these load torch.
_HOMES = {
    "KprobeCallback": "api.callback",
    "edit": "api.editing",
    "evaluate": "api.evaluation",
    "load_model": "api.evaluation",
    "compare": "api.runs",
    "report": "api.runs",
    "Inputs": "data.inputs",
    "Edit": "editors.base",
    "Editor": "editors.base",
    "register": "harness.registration",
    "ProbeTask": "harness.task",
    "Model": "models.base",
    "EditedModel": "models.edited",
    "Gap": "models.queries",
    "Sentence": "models.queries",
    "Options": "options",
    "Fit": "probes.base",
    "Item": "probes.base",
    "Probe": "probes.base",
    "Result": "results.in_memory",
    "Results": "results.in_memory",
    "Metric": "stats.metrics",
    "Outcome": "stats.outcome",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
