"""What a publisher must say of each run: when, with what, on whose data, and how to repeat it."""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from more_itertools import map_reduce

from lm_eval_kprobe.data.sources import Source, sources
from lm_eval_kprobe.results.format import TaskRecord
from lm_eval_kprobe.results.names import task_of
from lm_eval_kprobe.results.report.entries import Entry

# The page is for publishing, and the harness records a server's address and key with the rest.
_PRIVATE = re.compile(r"key|auth|secret|passw|header|url|^((hf|api|access)_)?token$", re.IGNORECASE)


@dataclass(frozen=True)
class Provenance:
    """How a run was made. A field that the run did not record is empty."""

    date: str
    version: str
    backend: str
    dtype: str
    items: int
    commands: list[str]


def provenance(entry: Entry) -> Provenance:
    """Describe how an entry was measured, with the commands that repeat it."""
    records = entry.records.values()
    settings = [record.model.settings for record in records]
    alike = map_reduce(
        entry.records,
        lambda task: json.dumps(
            [_limit_and_options(entry, task), task.removeprefix(task_of(task))], sort_keys=True
        ),
    )
    return Provenance(
        date=entry.run.date or "",
        version=_distinct(record.kprobe_version for record in records),
        backend=entry.run.launch.model or _distinct(s.get("backend", "") for s in settings),
        dtype=_distinct(s.get("dtype", "") for s in settings),
        items=sum(record.tested for record in records),
        commands=[_command(entry, tasks) for tasks in alike.values()],
    )


def data_sources(entries: Sequence[Entry]) -> list[Source]:
    """Return the published data that any of the runs used."""
    used = {name for e in entries for r in e.records.values() for name in r.signature.inputs}
    return [source for name, source in sources().items() if name in used]


def _distinct(values: Iterable[str]) -> str:
    return ", ".join(sorted(set(values) - {""}))


def _limit_and_options(entry: Entry, task: str) -> tuple[float | None, dict[str, Any] | None]:
    record = entry.records[task]
    return entry.run.launch.limit or record.limit, record.run_options


def _command(entry: Entry, tasks: Sequence[str]) -> str:
    """Write the `lm_eval` command that runs these tasks again, with nothing private in it."""
    launch, (limit, options) = entry.run.launch, _limit_and_options(entry, tasks[0])
    records = {task: entry.records[task] for task in tasks}
    backend, arguments = launch.model, launch.model_args
    if not backend or not arguments:  # The model was an object in Python.
        dtype = entry.model.settings.get("dtype", "auto")
        backend, arguments = "kprobe", {"pretrained": entry.model.name, "dtype": dtype}
    words = ["lm_eval", "--model", backend, "--model_args", _model_args(arguments)]
    whole = [r.suite for r in records.values() if r.suite and set(r.suite.tasks) == set(tasks)]
    words += ["--tasks", whole[0].name if whole else ",".join(map(task_of, tasks))]
    if limit:
        words += ["--limit", f"{limit:.10g}"]
    if options is None:
        options = {task_of(task): r.signature.options | r.own_files for task, r in records.items()}
    if options:
        words += ["--metadata", json.dumps({"kprobe": _without_folders(options, records.values())})]
    command = shlex.join([*words, "--output_path", "runs", "--log_samples"])
    is_chosen = not limit and any(record.partial for record in records.values())
    return f"{command}  # on some of the items: see the samples" if is_chosen else command


def _model_args(arguments: dict[str, Any] | str) -> str:
    """Write the value of --model_args, with keys and addresses hidden."""
    if isinstance(arguments, str):
        arguments = dict(pair.partition("=")[::2] for pair in arguments.split(","))
    shown = {key: "..." if _PRIVATE.search(key) else value for key, value in arguments.items()}
    if any(isinstance(value, dict | list) or "," in str(value) for value in shown.values()):
        return json.dumps(shown)
    return ",".join(f"{key}={value}" for key, value in shown.items())


def _without_folders(options: dict[str, Any], records: Iterable[TaskRecord]) -> dict[str, Any]:
    """Cut the paths of the user's files, among the options, down to their names."""
    file_options = {option for record in records for option in record.own_files}

    def shown(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: shown(key, inner) for key, inner in value.items()}
        return PurePath(value).name if value and name in file_options else value

    return {name: shown(name, value) for name, value in options.items()}
