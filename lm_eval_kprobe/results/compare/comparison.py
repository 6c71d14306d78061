"""Compares a candidate's run with a baseline's, item by item."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.results.compare.changes import Changes, find_changes, headline
from lm_eval_kprobe.results.compare.gate import Evidence, Finding, Verdict, judge, overall
from lm_eval_kprobe.results.compare.policy import Policy, Rule
from lm_eval_kprobe.results.matching import matching_tasks, require_equal_signatures
from lm_eval_kprobe.results.notes import data_notes
from lm_eval_kprobe.results.runs import Run
from lm_eval_kprobe.stats.metrics import Metric, estimate, tabulate
from lm_eval_kprobe.stats.outcome import Outcome
from lm_eval_kprobe.stats.paired import paired_difference


@dataclass(frozen=True)
class Side:
    model: str
    kind: str
    file: str


@dataclass(frozen=True)
class TaskComparison:
    task: str
    metrics: list[Finding]
    changes: Changes


@dataclass(frozen=True)
class Comparison:
    """The fields, here and below, are those of the JSON output."""

    verdict: Verdict
    baseline: Side
    candidate: Side
    notes: list[str]
    tasks: list[TaskComparison]


def compare_runs(
    baseline: Run, candidate: Run, policy: Policy, patterns: Sequence[str], examples: int
) -> Comparison:
    """Compare those tasks of the baseline that match the patterns."""
    tasks = matching_tasks(patterns, baseline.tasks, "--tasks")
    if lacking := [task for task in tasks if task not in candidate.tasks]:
        raise KprobeError(
            f"The candidate lacks tasks that the baseline has: {', '.join(lacking)}. "
            "Run them too, or choose the tasks to compare with --tasks."
        )
    require_equal_signatures([baseline, candidate], tasks)
    metrics = {task: baseline.tasks[task].metrics for task in tasks}
    rules = policy.rules({task: record.metrics for task, record in baseline.tasks.items()})

    evidence, changes = [], {}
    for task, declared in metrics.items():
        before, after = baseline.outcomes(task), candidate.outcomes(task)
        evidence += [_weigh(task, m, rules[task, m.name], before, after) for m in declared]
        changes[task] = find_changes(headline(declared) or declared[0], before, after, examples)
    findings = judge(evidence)
    in_turn = iter(findings)
    compared = [
        TaskComparison(task, list(islice(in_turn, len(metrics[task]))), changes[task])
        for task in tasks
    ]
    notes = _notes(baseline, candidate, compared) + data_notes(candidate, tasks)
    return Comparison(overall(findings), _side(baseline), _side(candidate), notes, compared)


def _side(run: Run) -> Side:
    return Side(run.model.name, run.model.kind, str(run.file))


def _weigh(
    task: str, metric: Metric, rule: Rule, before: Sequence[Outcome], after: Sequence[Outcome]
) -> Evidence:
    tables = tabulate(metric, before), tabulate(metric, after)
    difference = paired_difference(metric.reducer, *tables)
    own_value = estimate(metric, after).value if difference.unpaired else difference.candidate
    unscored = (np.isnan(tables[1].values) & ~np.isnan(tables[0].values)).any(axis=1)
    evidence = Evidence(metric, rule, difference, own_value, int(unscored.sum()))
    # To have scored none of a task's items is to lack the task.
    if evidence.is_tested and difference.unpaired and math.isnan(difference.value):
        raise KprobeError(
            f"{task} cannot be compared: too few items have {metric.name} in both runs. The "
            "'counts' in the results files say why. Choose the other tasks with --tasks."
        )
    return evidence


def _notes(baseline: Run, candidate: Run, compared: Sequence[TaskComparison]) -> list[str]:
    notes = []
    if baseline.model.kind != candidate.model.kind:
        notes.append("One model is masked and one is causal, so they saw different context.")
    if left_out := sorted((baseline.tasks | candidate.tasks).keys() - {c.task for c in compared}):
        notes.append(f"Not compared: {', '.join(left_out)}.")
    for task in compared:
        if unpaired := [f"{f.metric} {f.unpaired:,}" for f in task.metrics if f.unpaired]:
            notes.append(
                f"{task.task}: items that only one run scored are left out ({', '.join(unpaired)})."
            )
        notes += [
            f"{task.task}: these items do not define {finding.metric}, so it was not tested."
            for finding in task.metrics
            if finding.headline and math.isnan(finding.difference)
        ]
    return notes
