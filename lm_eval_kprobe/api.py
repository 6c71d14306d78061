"""The tasks of the `lm_eval` command, from Python."""

from collections.abc import Mapping
from typing import Any

from lm_eval_kprobe.common import KprobeError, first_line
from lm_eval_kprobe.harness.adapters import LM, scorer_for
from lm_eval_kprobe.harness.backend import KprobeLM
from lm_eval_kprobe.harness.catalog import find_task
from lm_eval_kprobe.harness.respondent import as_respondent
from lm_eval_kprobe.running.plan import LoadedTask
from lm_eval_kprobe.running.runner import Result, run


def load_model(pretrained: Any, *, device: str | None = None, **model_args: Any) -> LM:
    """Load a causal or a masked model, as `--model kprobe` does.

    `pretrained` is a name, a folder or a transformers model. The device is a GPU if there is one.
    `model_args` are those of the harness's `hf` backend, such as `dtype` or `batch_size`.
    """
    try:
        return KprobeLM(pretrained, device=device or "auto", **model_args)
    # transformers and torch report a bad name, argument or device with any of these.
    except (AssertionError, AttributeError, OSError, TypeError, ValueError) as error:
        name = getattr(pretrained, "name_or_path", pretrained)
        raise KprobeError(
            f"Could not load {name} ({first_line(error)}). "
            "Check the name or the folder, the model's arguments, and the network."
        ) from error


def evaluate(
    model: str | LM,
    task: str,
    *,
    limit: int | None = None,
    options: Mapping[str, Any] | None = None,
) -> Result:
    """Run one task, given by its name or the path of its YAML.

    `model` is a name, a folder, what `load_model` returned, or any model of the harness.
    `options` are what `--metadata` takes under "kprobe". Bad input raises `KprobeError`.
    """
    definition = find_task(task, options or {})
    plan = LoadedTask(definition).plan(limit=limit)
    lm = model if isinstance(model, LM) else load_model(model)
    return run(plan, as_respondent(lm, scorer_for(lm, definition.options)))
