"""The arguments with which commands name a model or a task, and what they load."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.base import Model

if TYPE_CHECKING:
    from lm_eval_kprobe.harness.adapters import LM
    from lm_eval_kprobe.running.plan import LoadedTask

MODEL_HELP = "A causal or masked model: its name on the Hub, or its folder."

ModelName = Annotated[str, typer.Option(help=MODEL_HELP)]
Task = Annotated[str, typer.Argument(help="A task's name, or the path of its YAML.")]
TaskOptions = Annotated[str, typer.Option(help='Task options as JSON: {"k": 4}.')]
ModelArgs = Annotated[
    str, typer.Option(help="More arguments, as for lm_eval: dtype=float32,device=cpu.")
]


def load_lm(model: str, model_args: str, **defaults: object) -> "LM":
    from lm_eval_kprobe.api.evaluation import load_model
    from lm_eval_kprobe.harness.adapters import parse_model_args

    return load_model(model, **(defaults | parse_model_args(model_args)))


def open_named_model(model: str, model_args: str, task: "LoadedTask | None" = None) -> Model:
    """Load a model, to be asked as the task's options say."""
    from lm_eval_kprobe.harness.adapters import model_for, open_model

    lm = load_lm(model, model_args)
    return model_for(lm, task.definition.options) if task else open_model(lm)


def load_task(task: str, options: str) -> "LoadedTask":
    from lm_eval_kprobe.harness.catalog import find_task
    from lm_eval_kprobe.running.plan import LoadedTask

    return LoadedTask(find_task(task, parse_options(options)))


def parse_options(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (json.JSONDecodeError, TypeError) as error:
        raise KprobeError(f"""--options is not JSON ({error}). Try '{{"k": 4}}'.""") from error
