"""Reads a stored run: the results file and the samples that `lm_eval --log_samples` writes."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from more_itertools import unique_everseen
from pydantic import AliasPath, BaseModel, ConfigDict, Field, ValidationError

from lm_eval_kprobe.common import KprobeError, digest
from lm_eval_kprobe.data.parsing import InputFile, explain, reading, validated
from lm_eval_kprobe.results.format import FORMAT_VERSION, ModelRecord, TaskRecord
from lm_eval_kprobe.results.migration import migrated_outcome, migrated_record
from lm_eval_kprobe.results.regrading import has_old_verdicts, regrade
from lm_eval_kprobe.results.text import join_first
from lm_eval_kprobe.stats.metrics import Outcome
from lm_eval_kprobe.stats.suite import Suite

# The time in a results file's name is all that ties it to its samples.
_TIMED_NAME = re.compile(r".*_(?P<time>\d{4}-\d\d-\d\dT[\d.-]+)\.json")
_HOW_TO_RUN = "lm_eval --tasks 'kprobe_*' --output_path DIR --log_samples"
_COPY_AGAIN = "The file is cut or altered: copy it again, or repeat the run."
_NAME_A_RUN = "Name a run by its folder or its results file."
_RUNS_LISTED = 10


class _Sample(BaseModel):
    """The part of a logged sample that we read: its outcome and its format version."""

    model_config = ConfigDict(allow_inf_nan=False)

    doc: Outcome
    version: int = Field(validation_alias=AliasPath("doc", "format_version"))


class Launch(BaseModel):
    """What the harness noted of how a run was started. Runs from Python have less, or nothing."""

    model_config = ConfigDict(protected_namespaces=())

    model: str | None = None
    """The backend's name."""
    model_args: dict[str, Any] | str | None = None
    model_num_parameters: int | None = None
    limit: float | None = None


@dataclass(frozen=True)
class Run:
    """One results file. Samples are read a task at a time, which bounds the memory in use."""

    file: Path
    tasks: dict[str, TaskRecord]
    read_outcomes: Callable[[str], list[Outcome]] = field(compare=False, repr=False)
    launch: Launch = field(default_factory=Launch)

    @property
    def suites(self) -> list[Suite]:
        """The suites that the tasks belong to."""
        suites = (record.suite for record in self.tasks.values() if record.suite)
        return list(unique_everseen(suites, key=Suite.model_dump_json))

    @property
    def date(self) -> str | None:
        """The day on which the run was saved, from its file's name."""
        name = _TIMED_NAME.fullmatch(self.file.name)
        return name["time"].partition("T")[0] if name else None

    @property
    def model(self) -> ModelRecord:
        """The model that answered the first task."""
        return next(iter(self.tasks.values())).model

    def outcomes(self, task: str) -> list[Outcome]:
        """Return a task's outcomes sorted by id, so that those of comparable runs line up."""
        return sorted(self.read_outcomes(task), key=lambda outcome: outcome.id)


def read_run(path: Path) -> Run:
    """Load a run from its results file or folder, and upgrade it to the current format."""
    with reading(path, _NAME_A_RUN):
        file = _only_results_file(path) if path.is_dir() else path
    if file.suffix == ".jsonl":
        raise KprobeError(f"{file} is no results file. Name the run's folder, not its samples.")
    results = _read_results_file(file)
    regraded: dict[str, list[Outcome]] = {}
    tasks = {}
    for task, config in sorted(results["configs"].items()):
        # Other tasks of the run can have a `metadata.kprobe` too: the options from --metadata.
        if _nested_value(config, "output_type") == "kprobe":
            fields, place = _nested_value(config, "metadata", "kprobe"), f"{file}, task {task!r}"
            _check_version(version := _nested_value(fields, "format_version"), place)
            record = validated(TaskRecord, fields, f"{place}: field", _COPY_AGAIN)
            tasks[task] = migrated_record(task, record)
            if has_old_verdicts(record, version):
                regraded[task] = _regraded(file, task, record)
    if not tasks:
        raise KprobeError(f"{file} holds no kprobe task. Make a run with: {_HOW_TO_RUN}")
    launch = validated(Launch, results.get("config") or {}, f"{file}, config: field", _COPY_AGAIN)
    return Run(file, tasks, lambda t: regraded.get(t) or _read_samples(file, t, tasks[t]), launch)


def _read_samples(file: Path, task: str, record: TaskRecord) -> list[Outcome]:
    """Read a task's outcomes, sorted by id, from the samples that lie beside a results file."""
    if not (name := _TIMED_NAME.fullmatch(file.name)):
        raise KprobeError(
            f"{file} was renamed, so its samples cannot be found. Give it back the name that "
            "lm_eval chose, results_TIME.json, with the time in the samples' names."
        )
    if not (path := file.parent / f"samples_{task}_{name['time']}.jsonl").is_file():
        raise KprobeError(
            f"{path} is missing. Keep a run's samples beside its results file. If the run wrote "
            "none, repeat it with --log_samples."
        )
    with reading(path, _NAME_A_RUN), path.open("rb") as lines:
        outcomes = [
            _parse_sample(line, record.signature.probe, f"{path}, line {number}")
            for number, line in enumerate(lines, start=1)
            if not line.isspace()
        ]
    outcomes.sort(key=lambda outcome: outcome.id)
    if digest([outcome.id for outcome in outcomes]) != record.signature.items:
        raise KprobeError(
            f"{path} holds {len(outcomes):,} samples, which are not the {record.tested:,} items "
            f"that the run tested. {_COPY_AGAIN}"
        )
    return outcomes


def _regraded(file: Path, task: str, record: TaskRecord) -> list[Outcome]:
    """Return an old task's outcomes regraded, updating `record`. [] if samples cannot be read."""
    try:
        stored = _read_samples(file, task, record)
    except KprobeError:
        return []  # whoever asks for these samples gets the same error
    try:
        return regrade(record, stored)
    except (LookupError, TypeError, ValueError) as error:
        raise KprobeError(f"{file}: {task} has unreadable samples. {_COPY_AGAIN}") from error


def _only_results_file(folder: Path) -> Path:
    """Find the results file in or under a folder. Raise an error unless there is exactly one."""
    files = sorted(path for path in folder.rglob("*.json") if _TIMED_NAME.fullmatch(path.name))
    if not files:
        raise KprobeError(f"{folder} holds no results_TIME.json. Make one with: {_HOW_TO_RUN}")
    if len(files) > 1:
        listed = join_first(list(map(str, files)), _RUNS_LISTED, "\n  ")
        raise KprobeError(
            f"{folder} holds {len(files)} runs. Name each run that you mean by its results file:"
            f"\n  {listed}"
        )
    return files[0]


def _read_results_file(file: Path) -> Any:
    """Parse a results file's JSON. Raise an error if it is damaged, or not from lm_eval."""
    with reading(file, _NAME_A_RUN):
        text = InputFile(str(file), file.read_bytes()).text
    foreign = f"{file} is not a results file of lm_eval. Make one with: {_HOW_TO_RUN}"
    try:
        results = json.loads(text)
    except json.JSONDecodeError as error:
        cut = f"{file}, line {error.lineno}: not valid JSON. {_COPY_AGAIN}"
        raise KprobeError(cut if text.lstrip()[:1] in "{" else foreign) from error
    if not isinstance(_nested_value(results, "configs"), dict):
        raise KprobeError(foreign)
    return results


def _nested_value(data: Any, *keys: str) -> Any:
    """Return `data[key1][key2]...`, or None if a key is missing."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _parse_sample(line: bytes, probe: str, place: str) -> Outcome:
    """Parse one line of a samples file into an outcome, in today's format."""
    try:
        sample = _Sample.model_validate_json(line)
    except ValidationError as error:
        problem = f"field {explain(error)}" if error.errors()[0]["loc"] else "not a whole sample."
        raise KprobeError(f"{place}: {problem} {_COPY_AGAIN}") from error
    _check_version(sample.version, place)
    try:
        return migrated_outcome(probe, sample.doc, sample.version)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise KprobeError(f"{place}: not a sample of the probe {probe}. {_COPY_AGAIN}") from error


def _check_version(version: object, place: str) -> None:
    """Raise an error unless this release can read the format version that `place` has."""
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise too_new(place, version, FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise KprobeError(f"{place}: there is no valid 'format_version'. {_COPY_AGAIN}")


def too_new(place: str, version: int, known: int) -> KprobeError:
    """Return the error for a file that a later release wrote."""
    return KprobeError(
        f"{place}: format version {version} is newer than this release reads ({known}). "
        "Upgrade lm-eval-kprobe."
    )
