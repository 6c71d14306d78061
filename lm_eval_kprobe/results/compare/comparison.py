"""Compares a candidate's run with a baseline's, item by item."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Self

from lm_eval_kprobe.common import KprobeError, suggestion
from lm_eval_kprobe.results.compare import explanation
from lm_eval_kprobe.results.compare.evidence import TaskOutcomes, TaskPair, metrics_of, weigh_task
from lm_eval_kprobe.results.compare.explanation import Causes, Changes, MakeupChange, makeup_changes
from lm_eval_kprobe.results.compare.gate import Finding, Verdict, judge, overall
from lm_eval_kprobe.results.compare.policy import Gateable, Policy
from lm_eval_kprobe.results.matching import matching_tasks, require_equal_signatures
from lm_eval_kprobe.results.names import about_task
from lm_eval_kprobe.results.notes import data_notes
from lm_eval_kprobe.results.store import Run
from lm_eval_kprobe.stats.metrics import headline
from lm_eval_kprobe.stats.sequential import Stage


@dataclass(frozen=True)
class Side:
    """Names the baseline or the candidate, and its results file."""

    model: str
    kind: str
    file: str

    @classmethod
    def of(cls, run: Run, name: str = "") -> Self:
        """Record a run's model name (or `name`), model kind and file, to label it in the output."""
        return cls(name or run.model.name, run.model.kind, str(run.file))


@dataclass(frozen=True)
class TaskComparison:
    """One task's findings, and what changed among its items."""

    task: str
    title: str
    """The task's plain name."""
    items_scored: int
    items_total: int
    """More than were scored, where a staged check could stop early."""
    metrics: list[Finding]
    gated_relations: list[Finding]
    changes: Changes
    causes: Causes

    @property
    def findings(self) -> list[Finding]:
        """The findings on the whole task, and then those on single relations."""
        return [*self.metrics, *self.gated_relations]


@dataclass(frozen=True)
class ChatCheck:
    """Whether the candidate still holds a conversation, as its baseline does."""

    verdict: Verdict | None
    """None if that could not be tested, and nothing suggests a fault."""
    reason: str


@dataclass(frozen=True)
class Comparison:
    """The verdict on a candidate, with its evidence. The fields are those of the JSON output."""

    verdict: Verdict
    summary: list[str] = field(default_factory=list, kw_only=True)
    """The verdict and its reasons in plain words, a line each."""
    baseline: Side
    candidate: Side
    notes: list[str]
    tasks: list[TaskComparison]
    differences: list[MakeupChange] = field(default_factory=list)
    chat: ChatCheck | None = None
    """Set by `check`, if the baseline is a chat model."""
    pair: list[str] | None = None
    """The two tasks, if tasks were compared and not models."""

    @property
    def models_line(self) -> str:
        """A line of text that names the candidate model and the baseline model."""
        return f"Candidate: {self.candidate.model}. Baseline: {self.baseline.model}."

    @property
    def gated_findings(self) -> list[tuple[TaskComparison, Finding]]:
        """The findings that count for the verdict, each with its task."""
        return [(task, f) for task in self.tasks for f in task.findings if f.verdict]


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
    require_equal_signatures(runs := [baseline, candidate], tasks)
    gateable = {
        task: Gateable(
            metrics=metrics_of(record, candidate.tasks.get(task, record)),
            relations=record.groups,
            has_own_files=task in tasks and bool(record.own_files),
        )
        for task, record in baseline.tasks.items()
    }
    rules = policy.rules(gateable)

    def load_pair(task: str) -> TaskPair:
        before, after = (TaskOutcomes(r.tasks[task], r.outcomes(task)) for r in runs)
        whole = Stage(len(before.outcomes), len(before.outcomes))
        return TaskPair(task, before, after, rules[task], whole).with_logp_gate()

    notes = same_model_notes(baseline, candidate)
    if left_out := sorted((baseline.tasks | candidate.tasks).keys() - set(tasks)):
        notes.append(f"Not compared: {', '.join(left_out)}.")
    notes += data_notes(candidate, tasks)
    found = conclude(Side.of(baseline), Side.of(candidate), map(load_pair, tasks), examples, notes)
    return replace(found, differences=makeup_changes(baseline.model.makeup, candidate.model.makeup))


def compare_tasks(
    baseline: Run, candidate: Run, policy: Policy, pair: Sequence[str], examples: int
) -> Comparison:
    """Compare two tasks that ask the same questions, such as two editors on the same cases."""
    if len(pair) != 2:
        raise KprobeError("--pair takes two tasks with a comma between, the baseline's first.")
    sides = list(zip((baseline, candidate), pair, strict=True))
    for run, task in sides:
        if task not in run.tasks:
            raise KprobeError(f"{run.file} has no task {task!r}. {suggestion(task, run.tasks)}")
    first, second = pair
    before, after = (TaskOutcomes(run.tasks[task], run.outcomes(task)) for run, task in sides)
    if len({tuple((o.id, o.question) for o in s.outcomes) for s in (before, after)}) > 1:
        raise KprobeError(
            f"{first} ({len(before.outcomes):,} items) and {second} ({len(after.outcomes):,}) did "
            "not ask the same questions. Run both on the same data, with the same --limit."
        )
    shared = {m.name: m for m in before.record.metrics if after.record.metric(m.name)}
    rules = policy.rules({second: Gateable(shared, before.record.groups)})[second]
    notes = data_notes(candidate, [second])
    if [o.gold for o in before.outcomes] != [o.gold for o in after.outcomes]:
        notes.append("The two tasks take different answers for the right ones.")
    old, new = (Side.of(run, f"{run.model.name} on {task}") for run, task in sides)
    whole = Stage(len(before.outcomes), len(before.outcomes))
    found = conclude(old, new, [TaskPair(second, before, after, rules, whole)], examples, notes)
    return replace(found, pair=list(pair))


def conclude(
    baseline: Side, candidate: Side, pairs: Iterable[TaskPair], examples: int, notes: Sequence[str]
) -> Comparison:
    """Build the comparison: each task's findings and explanation, and the overall verdict.

    If `pairs` is lazy, only one task's outcomes are in memory at a time.
    """
    evidence, caveats, tasks = {}, {}, []
    for pair in pairs:
        evidence[pair.task] = own = list(weigh_task(pair))
        caveats[pair.task] = list(explanation.task_caveats(pair, own))
        metric = headline([found.metric for found in own]) or own[0].metric
        changes, causes = explanation.explain_task(metric, pair, examples)
        title, scored, total = _title(pair), pair.stage.items, pair.stage.total
        tasks.append(TaskComparison(pair.task, title, scored, total, [], [], changes, causes))
    findings = judge(evidence)  # of all tasks together, for Holm's correction
    for task in tasks:
        task.metrics.extend(f for f in findings[task.task] if f.relation is None)
        task.gated_relations.extend(f for f in findings[task.task] if f.relation is not None)
    verdict = overall(chain(*findings.values()))
    notes = [*explanation.merge_caveats(caveats), *notes]
    return Comparison(verdict, baseline, candidate, notes, tasks)


def _title(pair: TaskPair) -> str:
    """Return a task's plain name. If a shipped task ran on the user's files, it names them too."""
    record = pair.after.record
    if not pair.task.startswith("kprobe"):
        record = record.model_copy(update={"own_files": {}})
    return about_task(pair.task, record, pair.after.outcomes[0]).title


def same_model_notes(baseline: Run, candidate: Run) -> list[str]:
    """Return a warning if both runs seem to come from one model."""
    if baseline.tasks == candidate.tasks:
        return ["The baseline and the candidate are the same run."]
    old, new = baseline.model, candidate.model
    is_alike = old.fingerprint and old.fingerprint == new.fingerprint
    if is_alike and not makeup_changes(old.makeup, new.makeup):
        return ["The baseline and the candidate have one fingerprint: they seem to be one model."]
    return []
