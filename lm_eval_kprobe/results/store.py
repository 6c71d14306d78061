"""Runs and their results: in memory, and in the files that `lm_eval --log_samples` writes."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import AliasPath, BaseModel, ConfigDict, Field, ValidationError

from lm_eval_kprobe.common import KprobeError, digest
from lm_eval_kprobe.data.cache import write_atomically
from lm_eval_kprobe.data.parsing import InputFile, explain
from lm_eval_kprobe.results.format import FORMAT_VERSION, ModelRecord, TaskRecord, sample_doc
from lm_eval_kprobe.results.migration import migrated_outcome, migrated_record
from lm_eval_kprobe.results.text import Grid, number
from lm_eval_kprobe.stats.metrics import Estimate, Outcome

# The time in a results file's name is all that ties it to its samples.
_TIMED_NAME = re.compile(r".*_(?P<time>\d{4}-\d\d-\d\dT[\d.-]+)\.json")
_HOW_TO_RUN = "lm_eval --tasks 'kprobe_*' --output_path DIR --log_samples"
_COPY_AGAIN = "The file is cut or altered: copy it again, or repeat the run."
_RUNS_LISTED = 10

ModelT = TypeVar("ModelT", bound=BaseModel)

Reported = dict[str, float | str]

if TYPE_CHECKING:
    from pandas import DataFrame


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


def as_reported(metrics: Mapping[str, Estimate]) -> Reported:
    """NAME_stderr follows NAME, which is how the harness's table wants it."""
    reported: Reported = {}
    for name, found in metrics.items():
        reported[name] = found.value
        reported[f"{name}_stderr"] = "N/A" if math.isnan(found.stderr) else found.stderr
    return reported


def write_run(
    folder: Path,
    tasks: Mapping[str, tuple[TaskRecord, Sequence[Outcome]]],
    table: Mapping[str, Reported],
) -> Path:
    """The results file comes last, so that a run that can be found is whole."""
    now = datetime.now()
    time = now.isoformat(timespec="microseconds").replace(":", "-")
    for task, (_, outcomes) in tasks.items():
        samples = ({"doc_id": n, "doc": sample_doc(outcome)} for n, outcome in enumerate(outcomes))
        lines = "".join(f"{json.dumps(sample)}\n" for sample in samples)
        write_atomically(folder / f"samples_{task}_{time}.jsonl", lines.encode())
    results = {
        "results": {task: {f"{k},none": v for k, v in row.items()} for task, row in table.items()},
        "configs": {
            task: {
                "task": task,
                "output_type": "kprobe",
                "metadata": {"kprobe": record.model_dump(mode="json")},
            }
            for task, (record, _) in tasks.items()
        },
        "date": now.timestamp(),
    }
    write_atomically(
        file := folder / f"results_{time}.json", json.dumps(results, indent=2).encode()
    )
    return file


@dataclass(frozen=True, repr=False)
class Result:
    """One task's result."""

    metrics: dict[str, Estimate]
    outcomes: list[Outcome]
    record: TaskRecord
    """The signature, counts and fits, as the results file holds them."""
    task: str = "task"

    def to_pandas(self) -> "DataFrame":
        """Return a row per item, with a column for each of its values and details."""
        return Results([self]).to_pandas()

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a run that the `kprobe` command reads. Return its results file."""
        return Results([self]).save(folder)

    def __repr__(self) -> str:
        return repr(Results([self]))

    def _repr_html_(self) -> str:
        return Results([self])._repr_html_()


class Results(Mapping[str, Result]):
    """One model's results, by task."""

    def __init__(self, results: Iterable[Result]) -> None:
        self._results: dict[str, Result] = {}
        for result in results:
            if self._results.setdefault(result.task, result) is not result:
                raise KprobeError(f"Two results are of {result.task}. Give each its own task YAML.")

    def __getitem__(self, task: str) -> Result:
        return self._results[task]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def to_pandas(self) -> "DataFrame":
        """Return a row per item, with a column for each of its values and details."""
        from pandas import DataFrame

        return DataFrame(_row(task, o) for task, result in self.items() for o in result.outcomes)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a run that the `kprobe` command reads. Return its results file."""
        tasks = {task: (result.record, result.outcomes) for task, result in self.items()}
        table = {task: as_reported(result.metrics) for task, result in self.items()}
        return write_run(Path(folder).expanduser(), tasks, table)

    def as_run(self, label: str) -> Run:
        """Return it as if it had been read from the file `label`."""
        records = {task: self[task].record for task in sorted(self)}
        return _UnsavedRun(Path(label), records, results=self)

    def __repr__(self) -> str:
        grid = self._grid()
        widths = [max(map(len, column)) for column in zip(grid.headers, *grid.rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)) for row in (grid.headers, *grid.rows))
        return "\n".join([self._model(), *map(str.rstrip, lines)])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        grid = self._grid()
        lines = [line("th", grid.headers), *(line("td", row) for row in grid.rows)]
        return f"<table><caption>{escape(self._model())}</caption>{''.join(lines)}</table>"

    def _model(self) -> str:
        return ", ".join(dict.fromkeys(result.record.model.name for result in self.values()))

    def _grid(self) -> Grid:
        rows = [
            ("" if place else task, name, number(e.value), number(e.stderr), f"{e.items:,}")
            for task, result in self.items()
            for place, (name, e) in enumerate(result.metrics.items())
        ]
        return Grid(("task", "metric", "value", "stderr", "items"), rows)


@dataclass(frozen=True, kw_only=True)
class _UnsavedRun(Run):
    results: Results

    def outcomes(self, task: str) -> list[Outcome]:
        return sorted(self.results[task].outcomes, key=lambda outcome: outcome.id)


def _row(task: str, outcome: Outcome) -> dict[str, Any]:
    own = {"task": task, **vars(outcome)}
    # The outcome's own fields come first, and win over a detail of the same name.
    more = own.pop("details") | own.pop("values")
    return own | {name: value for name, value in more.items() if name not in own}
