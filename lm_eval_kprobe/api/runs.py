"""Compares and reports runs, saved or not. Nothing here imports torch."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from lm_eval_kprobe.common import KprobeError, task_patterns
from lm_eval_kprobe.data.cache import write_atomically
from lm_eval_kprobe.results.compare.comparison import Comparison, compare_runs
from lm_eval_kprobe.results.compare.comparison_text import as_markdown
from lm_eval_kprobe.results.compare.policy import chosen_policy
from lm_eval_kprobe.results.compare.summary import summarised
from lm_eval_kprobe.results.report.page import DEFAULT_TITLE, report_page
from lm_eval_kprobe.results.result import Result, Results
from lm_eval_kprobe.results.store import Run, read_run

AnyRun = Result | Results | str | os.PathLike[str]
_EXAMPLES = 3


class ReadableComparison(Comparison):
    """A comparison that prints as Markdown, as under `kprobe compare --format markdown`."""

    __repr__ = _repr_markdown_ = as_markdown


def compare(
    baseline: AnyRun,
    candidate: AnyRun,
    *,
    tolerance: float | None = None,
    min_gain: float | None = None,
    policy: str | os.PathLike[str] | None = None,
    tasks: str | Sequence[str] = "*",
) -> Comparison:
    """Compare two runs item by item, and tell whether the candidate may replace the baseline.

    A run is what `evaluate` returned, or a folder. `tolerance` is how far a headline metric may
    drop, and `min_gain` how far it must rise; if some tasks ask about your own files, only those
    must gain. `policy` is a TOML file of finer rules, and `tasks` are names or globs that choose
    among the tasks. The result has the fields of the JSON of `kprobe compare`, such as `verdict`.
    """
    rules = chosen_policy(Path(policy).expanduser() if policy else None, tolerance, min_gain)
    runs = _as_run(baseline, "baseline"), _as_run(candidate, "candidate")
    comparison = compare_runs(*runs, rules, task_patterns(tasks), _EXAMPLES)
    return ReadableComparison(**vars(summarised(comparison)))


def report(
    runs: AnyRun | Sequence[AnyRun],
    output: str | os.PathLike[str] = "report.html",
    *,
    tasks: str | Sequence[str] = "*",
    title: str = DEFAULT_TITLE,
    labels: Mapping[str, str] | None = None,
) -> Path:
    """Write an HTML report on one or more runs to the file `output`, and return its path.

    `tasks` are names or globs that choose among the tasks, and `title` is the page's heading.
    `labels` maps a model's name, or a run's folder, to what the page calls that run.
    """
    listed = [runs] if isinstance(runs, Result | Results | str | os.PathLike) else runs
    found = [_as_run(run, f"run {number}") for number, run in enumerate(listed, start=1)]
    page = report_page(found, task_patterns(tasks), title, labels)
    write_atomically(path := Path(output).expanduser(), page.encode())
    return path


def _as_run(run: AnyRun, label: str) -> Run:
    """Turn a result, or the path of a stored run, into a `Run`. `label` names an unsaved one."""
    if isinstance(run, Result):
        run = Results([run])
    if isinstance(run, Results):
        return run.as_run(label)
    if not isinstance(run, str | os.PathLike):
        raise KprobeError(f"{run!r:.80} is no run. Give what `evaluate` returned, or a folder.")
    return read_run(Path(run).expanduser())
