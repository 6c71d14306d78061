"""Finds and reads what `lm_eval --output_path DIR --log_samples` wrote."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import AliasPath, BaseModel, ConfigDict, Field, ValidationError

from lm_eval_kprobe.common import KprobeError, digest
from lm_eval_kprobe.data.parsing import InputFile, explain
from lm_eval_kprobe.results.format import FORMAT_VERSION, ModelRecord, TaskRecord
from lm_eval_kprobe.results.migration import migrated_outcome, migrated_record
from lm_eval_kprobe.stats.outcome import Outcome

# The time in a results file's name is all that ties it to its samples.
_TIMED_NAME = re.compile(r".*_(?P<time>\d{4}-\d\d-\d\dT[\d.-]+)\.json")
_HOW_TO_RUN = "lm_eval --tasks 'kprobe_*' --output_path DIR --log_samples"
_COPY_AGAIN = "The file is cut or altered: copy it again, or repeat the run."
_RUNS_LISTED = 10

ModelT = TypeVar("ModelT", bound=BaseModel)


class _Sample(BaseModel):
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
    launch: Launch = field(default_factory=Launch, kw_only=True)

    @property
    def date(self) -> str | None:
        name = _TIMED_NAME.fullmatch(self.file.name)
        return name["time"].partition("T")[0] if name else None

    @property
    def model(self) -> ModelRecord:
        return next(iter(self.tasks.values())).model

    def outcomes(self, task: str) -> list[Outcome]:
        """Return a task's outcomes by id, so that those of runs with one signature line up."""
        path, record = self._samples_file(task), self.tasks[task]
        with _reading(path), path.open("rb") as lines:
            outcomes = [
                _outcome(line, record.signature.probe, f"{path}, line {number}")
                for number, line in enumerate(lines, start=1)
                if not line.isspace()
            ]
        outcomes.sort(key=lambda outcome: outcome.id)
        if digest([outcome.id for outcome in outcomes]) != record.signature.items:
            raise KprobeError(
                f"{path} holds {len(outcomes):,} samples, which are not the {record.tested:,} "
                f"items that the run tested. {_COPY_AGAIN}"
            )
        return outcomes

    def _samples_file(self, task: str) -> Path:
        if not (name := _TIMED_NAME.fullmatch(self.file.name)):
            raise KprobeError(
                f"{self.file} was renamed, so its samples cannot be found. Give it back the name "
                "that lm_eval chose, results_TIME.json, with the time in the samples' names."
            )
        path = self.file.parent / f"samples_{task}_{name['time']}.jsonl"
        if not path.is_file():
            raise KprobeError(
                f"{path} is missing. Keep a run's samples beside its results file. If the run "
                "wrote none, repeat it with --log_samples."
            )
        return path


def read_run(path: Path) -> Run:
    """Read the run that a folder holds, or that a results file describes."""
    with _reading(path):
        file = _only_results_file(path) if path.is_dir() else path
    if file.suffix == ".jsonl":
        raise KprobeError(f"{file} is no results file. Name the run's folder, not its samples.")
    results = _results(file)
    tasks = {
        task: _record(_at(config, "metadata", "kprobe"), f"{file}, task {task!r}")
        for task, config in results["configs"].items()
        # Other tasks of the run can have a `metadata.kprobe` too: the options from --metadata.
        if _at(config, "output_type") == "kprobe"
    }
    if not tasks:
        raise KprobeError(f"{file} holds no kprobe task. Make a run with: {_HOW_TO_RUN}")
    launch = _validated(Launch, results.get("config") or {}, f"{file}, config")
    return Run(file, dict(sorted(tasks.items())), launch=launch)


def _only_results_file(folder: Path) -> Path:
    files = sorted(path for path in folder.rglob("*.json") if _TIMED_NAME.fullmatch(path.name))
    if not files:
        raise KprobeError(f"{folder} holds no results_TIME.json. Make one with: {_HOW_TO_RUN}")
    if len(files) > 1:
        listed = "".join(f"\n  {file}" for file in files[:_RUNS_LISTED])
        more = f"\n  and {len(files) - _RUNS_LISTED} more" if files[_RUNS_LISTED:] else ""
        raise KprobeError(
            f"{folder} holds {len(files)} runs. Name each run that you mean by its results file:"
            f"{listed}{more}"
        )
    return files[0]


def _results(file: Path) -> Any:
    with _reading(file):
        text = InputFile(str(file), file.read_bytes()).text
    foreign = f"{file} is not a results file of lm_eval. Make one with: {_HOW_TO_RUN}"
    try:
        results = json.loads(text)
    except json.JSONDecodeError as error:
        cut = f"{file}, line {error.lineno}: not valid JSON. {_COPY_AGAIN}"
        raise KprobeError(cut if text.lstrip()[:1] in "{" else foreign) from error
    if not isinstance(_at(results, "configs"), dict):
        raise KprobeError(foreign)
    return results


def _at(data: Any, *keys: str) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _record(fields: Any, place: str) -> TaskRecord:
    _check_version(_at(fields, "format_version"), place)
    record = _validated(TaskRecord, fields, place)
    return migrated_record(record) if record.format_version == 1 else record


def _validated(kind: type[ModelT], fields: Any, place: str) -> ModelT:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise KprobeError(f"{place}: field {explain(error)} {_COPY_AGAIN}") from error


def _outcome(line: bytes, probe: str, place: str) -> Outcome:
    try:
        sample = _Sample.model_validate_json(line)
    except ValidationError as error:
        problem = f"field {explain(error)}" if error.errors()[0]["loc"] else "not a whole sample."
        raise KprobeError(f"{place}: {problem} {_COPY_AGAIN}") from error
    _check_version(sample.version, place)
    try:
        return migrated_outcome(probe, sample.doc) if sample.version == 1 else sample.doc
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise KprobeError(f"{place}: not a sample of the probe {probe}. {_COPY_AGAIN}") from error


def _check_version(version: object, place: str) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise too_new(place, version, FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise KprobeError(f"{place}: there is no valid 'format_version'. {_COPY_AGAIN}")


def too_new(place: str, version: int, known: int) -> KprobeError:
    return KprobeError(
        f"{place}: format version {version} is newer than this release reads ({known}). "
        "Upgrade lm-eval-kprobe."
    )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KprobeError(
            f"Cannot read {path}: {error.strerror}. Name a run by its folder or its results file."
        ) from error
