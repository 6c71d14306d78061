"""The arguments that several commands share, and what they load."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.parsing import validated
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.options import FileOptions

if TYPE_CHECKING:
    from lm_eval_kprobe.harness.backend import KprobeLM
    from lm_eval_kprobe.running.plan import LoadedTask

ModelName = Annotated[
    str, typer.Option(help="The model's name on the Hugging Face Hub, or its folder.")
]
Task = Annotated[str, typer.Argument(help="A task's name, or the path of its YAML.")]
TaskOptions = Annotated[str, typer.Option(help='Options for the tasks, as JSON: {"k": 4}.')]
ModelArgs = Annotated[
    str, typer.Option(help="More arguments for the model, such as dtype=float32,device=cpu.")
]

ColumnsFlag = Annotated[
    str | None,
    typer.Option(help='Which of your columns fills which field, as JSON: {"subject": "Drug"}.'),
]
Separator = Annotated[
    str | None, typer.Option(help=r"What divides several values in one cell; \n is a line break.")
]
MaxBadRecords = Annotated[
    int | None,
    typer.Option(min=0, help="How many unreadable records may be left out. Default: none."),
]

Output = Annotated[Path, typer.Option("--output", "-o", help="A new file to write.")]
Tasks = Annotated[str, typer.Option(help="Only these tasks: names or globs, with commas between.")]


def load_lm(model: str, model_args: str, **defaults: object) -> "KprobeLM":
    """Load the model of `--model` and `--model-args`."""
    from lm_eval_kprobe.harness.loading import load_model, parse_model_args

    return load_model(model, **(defaults | parse_model_args(model_args)))


def open_named_model(model: str, model_args: str, task: "LoadedTask | None" = None) -> Model:
    """Load the model of `--model`, and wrap it as a `Model` with `task`'s options, if given."""
    from lm_eval_kprobe.harness.adapters import model_for, open_model

    lm = load_lm(model, model_args)
    return model_for(lm, task.definition.options) if task else open_model(lm)


def load_task(task: str, options: str) -> "LoadedTask":
    """Find a task, and read its data under the options of `--options`."""
    from lm_eval_kprobe.harness.catalog import find_task
    from lm_eval_kprobe.running.plan import LoadedTask

    return LoadedTask(find_task(task, parse_options(options)))


def parse_options(text: str) -> dict[str, Any]:
    """Parse the JSON object of `--options`."""
    try:
        return {**json.loads(text)}
    except (json.JSONDecodeError, TypeError) as error:
        raise KprobeError(f"""--options is not JSON ({error}). Try '{{"k": 4}}'.""") from error


def file_options(
    columns: str | None, separator: str | None, max_bad_records: int | None
) -> FileOptions:
    """Turn the flags that describe a file's layout into options."""
    separator = separator and separator.replace(r"\n", "\n")
    try:
        mapping = json.loads(columns) if columns else None
    except json.JSONDecodeError as error:
        example = '{"subject": "Drug"}'
        raise KprobeError(f"--columns is not JSON ({error}). Try '{example}'.") from error
    given = {"columns": mapping, "separator": separator, "max_bad_records": max_bad_records}
    return validated(FileOptions, given, "The option")


def write_out(text: str) -> None:
    """Write to standard output in UTF-8, whatever the locale."""
    try:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    except OSError as error:
        # Typer would answer a closed pipe with exit code 1, which means that a model is worse.
        raise KprobeError(f"Cannot write the output: {error.strerror}.") from error
