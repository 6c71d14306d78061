"""`kprobe check`: from two models to a verdict, on no more items than it takes."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from filelock import FileLock, Timeout

from lm_eval_kprobe.cli.arguments import TaskOptions, parse_options
from lm_eval_kprobe.cli.compare import Examples, Format, MinGain, PolicyFile, Tolerance, announce
from lm_eval_kprobe.common import KprobeError, digest, task_patterns
from lm_eval_kprobe.data.cache import cache_folder, make_writable_folder
from lm_eval_kprobe.results.compare.policy import chosen_policy
from lm_eval_kprobe.results.store import Run, read_run
from lm_eval_kprobe.stats.suite import shipped_suites

if TYPE_CHECKING:
    from lm_eval_kprobe.running.definition import TaskDefinition

_MODEL = "[BACKEND:]NAME[,KEY=VALUE...]"
_MODEL_FILES = ("config.json", "adapter_config.json")


def check(
    baseline: Annotated[str, typer.Argument(help=f"A model, as {_MODEL}, or a stored run.")],
    candidate: Annotated[str, typer.Argument(help="The model to check against it.")],
    tasks: Annotated[
        str | None,
        typer.Option(
            help="Suites, tasks, tags, globs or YAMLs. By default kprobe_*, or the stored run's."
        ),
    ] = None,
    options: TaskOptions = "{}",
    tolerance: Tolerance = None,
    min_gain: MinGain = None,
    policy: PolicyFile = None,
    model_args: Annotated[str, typer.Option(help="Arguments for both models: device=cpu.")] = "",
    seed: Annotated[int, typer.Option(help="Decides the order of the items.")] = 0,
    examples: Examples = 3,
    output_format: Format = "table",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A folder in which to leave both runs.")
    ] = None,
) -> None:
    """Tell whether a model may replace its baseline, scoring only as much as that takes.

    Exits with 0 (pass), 1 (fail), 2 (cannot be compared) or 3 (inconclusive).
    """
    rules, run_options = chosen_policy(policy, tolerance, min_gain), parse_options(options)
    stored = read_run(Path(baseline)) if _is_stored_run(baseline) else None
    if _is_stored_run(candidate):
        raise KprobeError(
            f"{candidate} is a run. Name a model, or use `kprobe compare` on two runs."
        )
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise KprobeError("A check is one process. To use several GPUs, add parallelize=True.")
    if output:
        _prepare_output(output, stored)

    # Backends print as they load, and standard output is the verdict's.
    with redirect_stdout(sys.stderr), ExitStack() as stores:
        from lm_eval_kprobe.harness.adapters import runner_for
        from lm_eval_kprobe.harness.catalog import shipped_tasks
        from lm_eval_kprobe.harness.loading import NamedModel
        from lm_eval_kprobe.running.check.staged import ModelSide, StagedCheck, StoredSide
        from lm_eval_kprobe.running.outcome_cache import open_store
        from lm_eval_kprobe.running.plan import LoadedTask

        shared = stores.enter_context(open_store())

        def side(role: str, text: str) -> ModelSide:
            """Check a model's files and choose its cache, without loading its weights."""
            model, store = NamedModel.parse(text, model_args), shared
            # A served candidate is known only by a few answers, so it could be taken for another
            # model and pass on that one's outcomes. So its cache ends with the check.
            if role == "candidate" and not model.is_local:
                own = stores.enter_context(_own_cache(digest([baseline, candidate, model_args])))
                store = stores.enter_context(open_store(own))
            return ModelSide(
                role, model.name, model.describe(), lambda: runner_for(model.load(), store)
            )

        try:
            before = StoredSide(stored) if stored else side("baseline", baseline)
        except KprobeError as error:
            if Path(baseline).parent.name and not os.path.lexists(baseline) and "=" not in baseline:
                raise KprobeError(f"{error} There is no such folder or run either.") from error
            raise
        after = side("candidate", candidate)
        definitions = _find_definitions(tasks, stored, run_options)
        known = [*shipped_tasks(), *(stored.tasks if stored else ())]
        rules = rules.for_tasks([definition.name for definition in definitions], known)
        staged = StagedCheck(before, after, list(map(LoadedTask, definitions)), rules, seed)
        comparison = staged.run(examples, output, test_chat=run_options.get("chat") is not False)
    announce(comparison, output_format)


def _find_definitions(
    tasks: str | None, stored: Run | None, options: dict[str, Any]
) -> list["TaskDefinition"]:
    """Return the tasks to check: those of --tasks, or else the stored run's, or else kprobe_*.

    A stored run's task keeps the suite that the run recorded, unless --tasks names a suite.
    """
    from lm_eval_kprobe.harness.catalog import find_tasks, shipped_tasks

    if not stored:
        return find_tasks(task_patterns(tasks or "kprobe_*"), options)
    if not tasks and (own := sorted(stored.tasks.keys() - shipped_tasks())):
        raise KprobeError(
            f"The baseline's run has the task {own[0]}, which does not come with the package. "
            "Pass its YAML, or its suite's, to --tasks."
        )
    names = task_patterns(tasks) if tasks else list(stored.tasks)
    definitions = []
    for task in find_tasks(names, options):
        is_named = task.suite and (task.suite.name in names or task.suite not in shipped_suites())
        record = None if is_named else stored.tasks.get(task.name)
        definitions.append(replace(task, suite=record.suite) if record else task)
    return definitions


def _is_stored_run(text: str) -> bool:
    """Tell whether an argument names a run's file or folder, and not a model."""
    path = Path(text)
    if not (os.path.lexists(text) and path.is_dir()):
        return path.suffix in (".json", ".jsonl") and "=" not in text
    is_model = any((path / name).exists() for name in _MODEL_FILES)
    return not is_model and any(path.rglob("*_????-??-??T*.json"))


def _prepare_output(output: Path, stored: Run | None) -> None:
    """Create the output folder. Raise if the check would write into the stored run's folder."""
    folders = [output / "baseline", output / "candidate"]
    if stored and any(stored.file.resolve().is_relative_to(f.resolve()) for f in folders):
        raise KprobeError(
            f"The check would add a run to {stored.file.parent}. Choose another --output."
        )
    make_writable_folder(output)


@contextmanager
def _own_cache(check_id: str) -> Iterator[Path]:
    """Yield the path of a private cache file for one check, locked while the check runs.

    The file is deleted when the check ends. After an error it stays, so that the check can resume.
    """
    for slot in count():
        path = cache_folder() / f"check-{check_id}-{slot}.db"
        try:
            lock = FileLock(path.with_suffix(".lock")).acquire(blocking=False)
        except Timeout:
            continue
        with lock:
            yield path
            path.unlink(missing_ok=True)
        return
