"""Results as Python returns them: readable in a notebook, and ready to be saved or compared."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.results.format import TaskRecord
from lm_eval_kprobe.results.runs import Run
from lm_eval_kprobe.results.saving import as_reported, write_run
from lm_eval_kprobe.results.text import Grid, number
from lm_eval_kprobe.stats.metrics import Estimate
from lm_eval_kprobe.stats.outcome import Outcome

if TYPE_CHECKING:
    from pandas import DataFrame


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
