"""Compares a candidate's run with a baseline's, item by item."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from lm_eval_kprobe.common import KprobeError, suggestion
from lm_eval_kprobe.results.compare.evidence import (
    TaskOutcomes,
    metrics_of,
    weigh_task,
    with_logp_gate,
)
from lm_eval_kprobe.results.compare.explanation import (
    Causes,
    Changes,
    find_causes,
    find_changes,
    merged,
    scored_pairs,
    task_caveats,
)
from lm_eval_kprobe.results.compare.gate import Finding, Verdict, judge, overall
from lm_eval_kprobe.results.compare.policy import Gateable, Policy, TaskRules
from lm_eval_kprobe.results.matching import matching_tasks, require_equal_signatures
from lm_eval_kprobe.results.notes import data_notes
from lm_eval_kprobe.results.store import Run
from lm_eval_kprobe.stats.metrics import headline
from lm_eval_kprobe.stats.sequential import Stage


@dataclass(frozen=True)
class Side:
    model: str
    kind: str
    file: str


@dataclass(frozen=True)
class TaskComparison:
    task: str
    items_scored: int
    items_total: int
    """More than were scored, where a staged check could stop early."""
    metrics: list[Finding]
    gated_relations: list[Finding]
    changes: Changes
    causes: Causes

    @property
    def findings(self) -> list[Finding]:
        return [*self.metrics, *self.gated_relations]


@dataclass(frozen=True)
class Comparison:
    """The fields, here and below, are those of the JSON output."""

    verdict: Verdict
    baseline: Side
    candidate: Side
    notes: list[str]
    tasks: list[TaskComparison]


@dataclass(frozen=True)
class TaskPair:
    """One task's two sides, and what is asked of them."""

    task: str
    before: TaskOutcomes
    after: TaskOutcomes
    rules: TaskRules
    stage: Stage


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
    rules = policy.rules(
        {
            task: Gateable(metrics_of(record, candidate.tasks.get(task, record)), record.groups)
            for task, record in baseline.tasks.items()
        }
    )

    def match(task: str) -> TaskPair:
        before, after = _answered(baseline, task), _answered(candidate, task)
        return TaskPair(
            task, before, after, with_logp_gate(rules[task], before, after), _once(before)
        )

    notes = same_model_notes(baseline, candidate)
    if left_out := sorted((baseline.tasks | candidate.tasks).keys() - set(tasks)):
        notes.append(f"Not compared: {', '.join(left_out)}.")
    notes += data_notes(candidate, tasks)
    return conclude(side(baseline), side(candidate), map(match, tasks), examples, notes)


def compare_tasks(
    baseline: Run, candidate: Run, policy: Policy, pair: Sequence[str], examples: int
) -> Comparison:
    """Compare two tasks that ask the same questions, such as two editors on the same cases."""
    if len(pair) != 2:
        raise KprobeError("--pair takes two tasks with a comma between, the baseline's first.")
    for run, task in zip((baseline, candidate), pair, strict=True):
        if task not in run.tasks:
            raise KprobeError(f"{run.file} has no task {task!r}. {suggestion(task, run.tasks)}")
    first, second = pair
    before, after = _answered(baseline, first), _answered(candidate, second)
    if len({tuple((o.id, o.question) for o in s.outcomes) for s in (before, after)}) > 1:
        raise KprobeError(
            f"{first} ({len(before.outcomes):,} items) and {second} ({len(after.outcomes):,}) did "
            "not ask the same questions. Run both on the same data, with the same --limit."
        )
    shared = [metric for metric in before.record.metrics if after.has(metric.name)]
    rules = policy.rules({second: Gateable(shared, before.record.groups)})[second]
    notes = data_notes(candidate, [second])
    if [o.gold for o in before.outcomes] != [o.gold for o in after.outcomes]:
        notes.append("The two tasks take different answers for the right ones.")
    sides = [
        replace(side(run), model=f"{run.model.name} on {task}")
        for run, task in zip((baseline, candidate), pair, strict=True)
    ]
    match = TaskPair(second, before, after, rules, _once(before))
    return conclude(sides[0], sides[1], [match], examples, notes)


def conclude(
    baseline: Side,
    candidate: Side,
    matches: Iterable[TaskPair],
    examples: int,
    notes: Sequence[str],
) -> Comparison:
    """Judge and explain all tasks. Only one task's outcomes are needed at a time."""
    evidence, caveats, unjudged = {}, {}, []
    for match in matches:
        task, before, after, stage = match.task, match.before, match.after, match.stage
        evidence[task] = list(weigh_task(task, before, after, match.rules, stage))
        caveats[task] = list(task_caveats(before, after, evidence[task]))
        metrics = [found.metric for found in evidence[task]]
        metric = headline(metrics) or metrics[0]
        pairs = scored_pairs(metric, before.outcomes, after.outcomes)
        changes = find_changes(metric, pairs, examples)
        causes = find_causes(metric, pairs, changes.relations)
        unjudged.append(TaskComparison(task, stage.items, stage.total, [], [], changes, causes))
    findings = judge(list(chain(*evidence.values())))
    in_turn = iter(findings)
    compared = [_judged(task, list(islice(in_turn, len(evidence[task.task])))) for task in unjudged]
    return Comparison(overall(findings), baseline, candidate, [*merged(caveats), *notes], compared)


def side(run: Run) -> Side:
    return Side(run.model.name, run.model.kind, str(run.file))


def same_model_notes(baseline: Run, candidate: Run) -> list[str]:
    if baseline.tasks == candidate.tasks:
        return ["The baseline and the candidate are the same run."]
    if baseline.model.fingerprint and baseline.model.fingerprint == candidate.model.fingerprint:
        return ["The baseline and the candidate have one fingerprint: they seem to be one model."]
    return []


def _answered(run: Run, task: str) -> TaskOutcomes:
    return TaskOutcomes(run.tasks[task], run.outcomes(task))


def _once(answered: TaskOutcomes) -> Stage:
    return Stage(len(answered.outcomes), len(answered.outcomes))


def _judged(task: TaskComparison, findings: Sequence[Finding]) -> TaskComparison:
    return replace(
        task,
        metrics=[finding for finding in findings if finding.relation is None],
        gated_relations=[finding for finding in findings if finding.relation is not None],
    )
