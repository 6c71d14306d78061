"""`kprobe new`: checks a user's file, and writes a task for it."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
import yaml

from lm_eval_kprobe.cli import arguments
from lm_eval_kprobe.cli.output import console, table
from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.cache import require_new, write_atomically
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import validated
from lm_eval_kprobe.data.prompt_sets import read_prompts
from lm_eval_kprobe.options import FileOptions
from lm_eval_kprobe.probes.base import Probe

FileKind = Literal["facts", "questions", "edits", "triples", "choices", "pairs"]

_PROBES: dict[FileKind, str] = {
    "facts": "lama",
    "questions": "qa",
    "edits": "counterfact_ike",
    "triples": "commonsense_pmi",
    "choices": "cats",
    "pairs": "dual",
}
_TASK_KINDS = {
    "lama": "Each fact is asked once, and the model's scores rank the candidate answers.",
    "lama_wordings": (
        "Each fact is asked under all of its relation's prompts. Nothing is fitted or held out. "
        "acc_mean is the mean accuracy over the prompts."
    ),
    "lama_ensemble": (
        "This is an ensemble: it weights the prompts on some of the facts, and tests only the "
        "others. To test all facts under all prompts, as after a fine-tune, add --all-wordings."
    ),
    "qa": "The model answers each question in words, and is graded right, wrong or declined.",
    "counterfact_ike": "Each edit is taught in the prompt (IKE), and then tested.",
    "commonsense_pmi": "Each triple is judged true or false by its pointwise mutual information.",
    "cats": "The model must find each right sentence likelier than its wrong ones.",
    "dual": "The model chooses between two sentences, and again between their duals.",
}
_EXAMPLES = 3


def new(
    kind: Annotated[FileKind, typer.Argument(help="The kind of data in the file.")],
    file: Annotated[Path, typer.Argument(help="A table or JSON file, or a folder of them.")],
    name: Annotated[str, typer.Option(help="The task's name. The task is written to NAME.yaml.")],
    prompts: Annotated[
        Path | None,
        typer.Option(help='For facts: a file of prompts, such as "[X] was born in [Y].".'),
    ] = None,
    all_wordings: Annotated[
        bool,
        typer.Option(
            "--all-wordings",
            help="For facts: ask every fact under every prompt. Without this flag, several "
            "prompts make an ensemble, which tests only half of the facts.",
        ),
    ] = False,
    columns: arguments.ColumnsFlag = None,
    separator: arguments.Separator = None,
    max_bad_records: arguments.MaxBadRecords = None,
    folder: Annotated[Path, typer.Option(help="The folder to write the task to.")] = Path(),
    options: arguments.TaskOptions = "{}",
) -> None:
    """Make a task from a file of your own, and show how the file was read."""
    from lm_eval_kprobe.running.definition import define_task
    from lm_eval_kprobe.running.plan import LoadedTask

    if not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII) or name.lower().startswith("kprobe"):
        raise KprobeError(
            f"{name!r} cannot name a task. Use letters, digits and _, and do not start with kprobe."
        )
    require_new(path := folder / f"{name}.yaml")
    flags = arguments.file_options(columns, separator, max_bad_records)
    chosen = {**arguments.parse_options(options), **flags.model_dump(exclude_defaults=True)}
    chosen[kind] = file
    if prompts:
        chosen["prompts"] = prompts
    if all_wordings and kind != "facts":
        raise KprobeError(f"--all-wordings is for facts, and not for {kind}. Remove it.")
    probe = "lama_wordings" if all_wordings else _PROBES[kind]
    if probe == "lama" and prompts and _some_relation_has_several_prompts(prompts, chosen):
        probe = "lama_ensemble"

    config: dict[str, Any] = {"probe": probe, "options": chosen, "metadata": {"version": 1}}
    definition = define_task({"task": name, **config}, tags=[], run_options={})
    task = LoadedTask(definition)
    # Absolute paths, so that the task runs from any folder.
    files = definition.own_files().items()
    config["options"] = chosen | {
        option: str(Path(p).expanduser().resolve()) for option, p in files
    }
    head = yaml.safe_dump({"task": name}) + "class: !function lm_eval_kprobe.ProbeTask\n"
    write_atomically(
        path, (head + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)).encode()
    )

    _print_task_preview(task.probe, _TASK_KINDS[probe])
    console.print(
        f"Wrote {path}. Run it with:\n  kprobe run MODEL --tasks {shlex.quote(str(path))}",
        soft_wrap=True,
    )


def _some_relation_has_several_prompts(prompts: Path, options: dict[str, Any]) -> bool:
    given = {option: options[option] for option in options.keys() & FileOptions.names()}
    layout = validated(FileOptions, given, "The option").layout()
    found = read_prompts(prompts, Inputs(), layout.for_prompts())
    return any(len(found.of(relation)) > 1 for relation in found.relations())


def _print_task_preview(probe: Probe[Any], task_kind: str) -> None:
    """Print a new task's size, sample items, description, metrics and dropped-record counts."""
    console.print(f"Understood {len(probe.items):,} items to test, such as:\n")
    rows = [(item.group, item.question, item.gold) for item in probe.items[:_EXAMPLES]]
    console.print(table(["Relation", "Question", "Gold"], rows))
    console.print(f"\n{task_kind}")
    console.print(f"Metrics: {', '.join(metric.name for metric in probe.metrics)}")
    for reason, count in probe.counts.items():
        if count:
            console.print(f"Counted: {reason} {count:,}")
