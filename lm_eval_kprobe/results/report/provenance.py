"""What a publisher must say of each run: when, with what, on whose data, and how to repeat it."""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from more_itertools import map_reduce, unique_everseen

from lm_eval_kprobe.data.sources import sources
from lm_eval_kprobe.models.source import without_secrets
from lm_eval_kprobe.results.format import TaskRecord
from lm_eval_kprobe.results.names import task_of
from lm_eval_kprobe.results.report.entries import Entry
from lm_eval_kprobe.stats.suite import shipped_suites

_ABSOLUTE_PATH = re.compile(r"(~|[A-Za-z]:)?[/\\]\S+")
_ARGUMENT = re.compile(r"(\w+)=([^,]*)")
_OUTPUT_FLAGS = ("--output_path", "runs", "--log_samples")
_SHIPPED_PREFIXES = ("kprobe_", "kprobex_")


@dataclass(frozen=True)
class Provenance:
    """How a run was made. A field that the run did not record is empty."""

    model: str
    parameters: int | None
    date: str
    version: str
    backend: str
    dtype: str
    items: int
    partial: bool
    commands: list[str]
    """They give the run's scores again."""
    note: str
    """What the commands need, or why there are none."""


@dataclass(frozen=True)
class Licence:
    """The terms of some data that the runs were tested on."""

    data: str
    credit: str
    licence: str
    commercial: bool | None
    """Whether the stated licence allows commercial use. None if no licence is known."""

    @property
    def commercial_use(self) -> str:
        """Whether commercial use is "allowed", "not allowed" or "unknown", as that text."""
        return {True: "allowed", False: "not allowed", None: "unknown"}[self.commercial]


def provenance(entry: Entry) -> Provenance:
    """Describe how an entry was measured, with the commands that repeat it."""
    records, source = entry.records.values(), entry.model.source
    settings = [record.model.settings for record in records]
    backend = entry.run.launch.model or (source and source.backend)
    commands, note = _commands(entry)
    return Provenance(
        model=entry.name,
        parameters=entry.parameters,
        date=entry.run.date or "",
        version=_distinct(record.kprobe_version for record in records),
        backend=backend or _distinct(s.get("backend", "") for s in settings),
        dtype=_distinct(s.get("dtype", "") for s in settings),
        items=sum(record.tested for record in records),
        partial=any(record.partial for record in records),
        commands=commands,
        note=note,
    )


def licences(entries: Sequence[Entry]) -> list[Licence]:
    """List the published data that any of the runs used, and then the user's own files."""
    records = [record for entry in entries for record in entry.records.values()]
    used = {name for record in records for name in record.signature.inputs}
    files = (name for record in records for name in record.own_file_names())
    published = [source for name, source in sources().items() if name in used]
    return [
        *(Licence(s.content, s.credit, s.licence, s.commercial) for s in published),
        *(Licence(name, "Your own file", "not recorded", None) for name in unique_everseen(files)),
    ]


def _distinct(values: Iterable[str]) -> str:
    """Join the different values with commas, without the empty one."""
    return ", ".join(sorted(set(values) - {""}))


def _commands(entry: Entry) -> tuple[list[str], str]:
    """Return the lm_eval commands that would reproduce a run, and a note on using them."""
    records, launch = entry.records, entry.run.launch
    if not (model := _model_flags(entry)):
        return [], (
            "No command repeats this run: its model was an object in Python, such as a checkpoint "
            "during training, or the run does not record how the model was loaded."
        )
    if any(r.partial and not (launch.limit or r.limit) for r in records.values()):
        return [], "No command repeats this run: its items were chosen one by one. See its samples."

    def limit_and_options_as_json(task: str) -> str:
        limit, variant = launch.limit or records[task].limit, task.removeprefix(task_of(task))
        return json.dumps([limit, variant, records[task].run_options], sort_keys=True)

    commands = [
        shlex.join(["lm_eval", *model, *_task_flags(entry, tasks), *_OUTPUT_FLAGS])
        for tasks in map_reduce(records, limit_and_options_as_json).values()
    ]
    notes = []
    text = " ".join(commands)
    if any(r.own_files for r in records.values()) or re.search(r"--include_path|\.yaml ", text):
        notes.append("Run it in the folder that holds your own data, task and suite files.")
    if re.search(r'[="]\.\.\.', text):
        notes.append('Each "..." stands for a key or an address, which you must fill in.')
    return commands, " ".join(notes)


def _model_flags(entry: Entry) -> list[str]:
    """Return the flags that load the model again, without secrets. Empty if they are not known."""
    backend, given = entry.run.launch.model, entry.run.launch.model_args
    if source := entry.model.source:
        backend, given = source.backend, source.arguments
    if not backend or not given:
        return []
    if isinstance(given, str):
        given = dict(pair.partition("=")[::2] for pair in given.split(","))
    shown = without_secrets(given)
    pairs = ",".join(f"{key}={value}" for key, value in shown.items())
    needs_json = any(isinstance(v, dict | list) or "," in str(v) for v in shown.values())
    return ["--model", backend, "--model_args", json.dumps(shown) if needs_json else pairs]


def _task_flags(entry: Entry, tasks: Sequence[str]) -> list[str]:
    """Return the flags that choose these tasks, with their limit and options."""
    records = {task_of(task): entry.records[task] for task in tasks}
    first = entry.records[tasks[0]]
    if (suite := first.suite) and set(suite.tasks) == records.keys():
        is_shipped = any(known.name == suite.name for known in shipped_suites())
        flags = ["--tasks", suite.name if is_shipped else f"{suite.name}.yaml"]
    else:
        flags = ["--tasks", ",".join(records)]
        if not all(task.startswith(_SHIPPED_PREFIXES) for task in records):
            flags += ["--include_path", "."]
    if limit := entry.run.launch.limit or first.limit:
        flags += ["--limit", f"{limit:.10g}"]
    options = first.run_options
    if options is None:
        options = {task: r.signature.options | r.own_files for task, r in records.items()}
    if options := _publishable(options, records, entry.run.tasks):
        flags += ["--metadata", json.dumps({"kprobe": without_secrets(options)})]
    return flags


def _publishable(
    options: dict[str, Any], shown: dict[str, TaskRecord], whole_run: dict[str, TaskRecord]
) -> dict[str, Any]:
    """Return a run's options as a published command may show them, for the tasks in `shown`.

    The options of other tasks are dropped, paths lose their folders, and API keys are hidden.
    """

    def task_and_option_names_in(records: dict[str, TaskRecord]) -> set[str]:
        options = (name for r in records.values() for name in (*r.signature.options, *r.own_files))
        return {*map(task_of, records), *options}

    foreign = task_and_option_names_in(whole_run) - task_and_option_names_in(shown)
    file_options = {option for record in whole_run.values() for option in record.own_files}
    kept = {}
    for name, value in options.items():
        if isinstance(value, str) and (name in file_options or _ABSOLUTE_PATH.fullmatch(value)):
            value = PurePath(value).name
        elif isinstance(value, str):  # A helper model is written as BACKEND:NAME=VALUE,...
            value = _ARGUMENT.sub(lambda m: f"{m[1]}={without_secrets({m[1]: m[2]})[m[1]]}", value)
        elif isinstance(value, dict) and name not in task_and_option_names_in(shown) - shown.keys():
            value = _publishable(value, shown, whole_run)  # the options of a task or a tag
        if name not in foreign and value != {}:
            kept[name] = value
    return kept
