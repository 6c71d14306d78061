"""`Result` and `Results`: what `evaluate` returns, and how that is shown and saved."""

import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.cache import write_atomically
from lm_eval_kprobe.results.format import TaskRecord, sample_doc
from lm_eval_kprobe.results.store import Run
from lm_eval_kprobe.results.text import Grid, number
from lm_eval_kprobe.stats.metrics import Estimate, Outcome
from lm_eval_kprobe.stats.suite import Skill, skills_by_task, task_of_member

if TYPE_CHECKING:
    from pandas import DataFrame


def as_reported(metrics: Mapping[str, Estimate]) -> dict[str, float | str]:
    """Return each metric's value under NAME, followed by its error under NAME_stderr."""
    reported: dict[str, float | str] = {}
    for name, found in metrics.items():
        reported[name] = found.value
        reported[f"{name}_stderr"] = "N/A" if math.isnan(found.stderr) else found.stderr
    return reported


def table_row(metrics: Mapping[str, Estimate]) -> dict[str, float | str]:
    """Return values and standard errors under lm-eval's keys: "NAME,none", "NAME_stderr,none"."""
    return {f"{name},none": cell for name, cell in as_reported(metrics).items()}


@dataclass(frozen=True, repr=False)
class Result:
    """One task's result: its metrics by name, each item's outcome, and how it was measured."""

    metrics: dict[str, Estimate]
    outcomes: list[Outcome]
    record: TaskRecord
    """The signature, counts and fits, as the results file holds them."""
    task: str = "task"

    def to_pandas(self) -> "DataFrame":
        """Return a row per item, with a column for each of its values and details."""
        return Results([self]).to_pandas()

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the run into `folder`, for the `kprobe` command to read. Return its file."""
        return Results([self]).save(folder)

    def __repr__(self) -> str:
        return repr(Results([self]))

    def _repr_html_(self) -> str:
        return Results([self])._repr_html_()


class Results(Mapping[str, Result]):
    """One model's results: a mapping from each task's name to its `Result`."""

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

        return DataFrame(
            _dataframe_row(task, o) for task, result in self.items() for o in result.outcomes
        )

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the run into `folder`, for the `kprobe` command to read. Return its file."""
        folder, now = Path(folder).expanduser(), datetime.now()
        time = now.isoformat(timespec="microseconds").replace(":", "-")
        configs = {}
        for task, result in self.items():
            samples = ({"doc_id": n, "doc": sample_doc(o)} for n, o in enumerate(result.outcomes))
            lines = "".join(f"{json.dumps(sample)}\n" for sample in samples)
            write_atomically(folder / f"samples_{task}_{time}.jsonl", lines.encode())
            metadata = {"kprobe": result.record.model_dump(mode="json")}
            configs[task] = {"task": task, "output_type": "kprobe", "metadata": metadata}
        table = {task: table_row(result.metrics) for task, result in self.items()}
        text = json.dumps({"results": table, "configs": configs, "date": now.timestamp()}, indent=2)
        # The results file comes last, so that a run that can be found is whole.
        write_atomically(file := folder / f"results_{time}.json", text.encode())
        return file

    def as_run(self, label: str) -> Run:
        """Wrap the results as a `Run` in memory, with `label` as its file name."""
        records = {task: self[task].record for task in sorted(self)}
        return Run(Path(label), records, lambda task: self[task].outcomes)

    def skills(self, members: Collection[str]) -> dict[str, Skill]:
        """Return the chance-corrected score of each "TASK" or "TASK/METRIC" that has one."""
        tasks = self.keys() & map(task_of_member, members)
        return skills_by_task(
            {t: (self[t].record.metrics, self[t].outcomes) for t in tasks}, members
        )

    @property
    def summaries(self) -> dict[str, dict[str, Estimate]]:
        """By suite, the score of each complete task family, and "index" if all are complete."""
        found = {s.name: s.summary(self.skills(s.index)) for s in self.as_run("").suites}
        return {suite: summary for suite, summary in found.items() if summary}

    @property
    def index(self) -> Estimate | None:
        """The suite's overall score, from 0 (chance) to 1. None if any task lacks a score."""
        return self._only_summary().get("index")

    @property
    def families(self) -> dict[str, Estimate]:
        """The score, from 0 (chance) to 1, of each task family whose tasks all have one."""
        return {name: mean for name, mean in self._only_summary().items() if name != "index"}

    def _only_summary(self) -> dict[str, Estimate]:
        """Return the suite's overall and task-family scores. Raise if there are several suites."""
        if len(found := self.summaries) > 1:
            raise KprobeError(f"These results are of {' and '.join(found)}. Use `summaries`.")
        return next(iter(found.values()), {})

    def __repr__(self) -> str:
        return f"{self._model_names()}\n{self._table('plain')}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self._model_names())}</p>{self._table('html')}"

    def _model_names(self) -> str:
        return ", ".join(dict.fromkeys(result.record.model.name for result in self.values()))

    def _table(self, style: str) -> str:
        """Tabulate all metrics and families, in one of tabulate's formats, such as "html"."""
        parts = {task: result.metrics for task, result in self.items()} | self.summaries
        rows = [
            ("" if place else part, name, number(e.value), number(e.stderr), f"{e.items:,}")
            for part, metrics in parts.items()
            for place, (name, e) in enumerate(metrics.items())
        ]
        return Grid(("task", "metric", "value", "stderr", "items"), rows).tabulated(style)


def _dataframe_row(task: str, outcome: Outcome) -> dict[str, Any]:
    """Flatten an outcome into one row, with a column for each of its values and details."""
    own = {"task": task, **vars(outcome)}
    # The outcome's own fields come first, and win over a detail of the same name.
    more = own.pop("details") | own.pop("values")
    return own | {name: value for name, value in more.items() if name not in own}
