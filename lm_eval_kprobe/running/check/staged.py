"""Asks a baseline and a candidate in stages, and stops each task when its verdict is settled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lm_eval_kprobe.common import KprobeError, digest, log
from lm_eval_kprobe.probes.base import Item
from lm_eval_kprobe.results.compare.comparison import (
    Comparison,
    Side,
    TaskPair,
    conclude,
    same_model_notes,
)
from lm_eval_kprobe.results.compare.evidence import (
    LOGP,
    LOGP_TOLERANCE,
    Evidence,
    TaskOutcomes,
    weigh_task,
    with_logp_gate,
)
from lm_eval_kprobe.results.compare.policy import Gateable, Policy, Rule, TaskRules, with_tolerance
from lm_eval_kprobe.results.compare.stages import (
    can_be_sampled,
    default_tolerance,
    items_to_fit_on,
    mixed_order,
    plan_stages,
    settle,
)
from lm_eval_kprobe.results.notes import data_notes
from lm_eval_kprobe.results.store import Result, Results
from lm_eval_kprobe.running.check.sides import SHARED_FIT, ModelSide, StagedPlan, StoredSide
from lm_eval_kprobe.running.plan import LoadedTask
from lm_eval_kprobe.stats.metrics import headline, with_skill
from lm_eval_kprobe.stats.sequential import Stage

ROLES = ("baseline", "candidate")


@dataclass(frozen=True)
class _StagedTask:
    plan: StagedPlan
    rules: TaskRules
    stages: list[Stage]


def _staged(
    task: LoadedTask, items: Sequence[Item[Any]], rules: TaskRules, seed: int
) -> _StagedTask:
    metrics, relations = task.probe.metrics, [item.group for item in items]
    lead = headline(metrics) or metrics[0]
    if lead.headline:
        tolerance = default_tolerance(task.definition.name, lead, relations)
        rules = with_tolerance(rules, lead.name, tolerance)
    gated = {name for (name, _), rule in rules.items() if rule != Rule()}
    if all(can_be_sampled(metric, lead) for metric in metrics if metric.name in gated):
        stages = plan_stages(rules, len(items))
    else:
        stages = [Stage(len(items), len(items))]
    to_fit_on = items_to_fit_on(stages[0].items, len(set(relations)))
    return _StagedTask(StagedPlan(task, mixed_order(items, lead, seed), to_fit_on), rules, stages)


class StagedCheck:
    """Building it refuses a bad policy or baseline, and loads no model."""

    def __init__(
        self,
        baseline: ModelSide | StoredSide,
        candidate: ModelSide,
        tasks: Sequence[LoadedTask],
        policy: Policy,
        seed: int,
    ) -> None:
        self._baseline, self._candidate = baseline, candidate
        named = {task.definition.name: task for task in tasks}
        items = {name: baseline.items(task) for name, task in named.items()}
        relations = {name: sorted({item.group for item in items[name]} - {""}) for name in named}
        rules = policy.rules(
            {
                name: Gateable(with_skill(task.probe.metrics), relations[name])
                for name, task in named.items()
            }
        )
        if isinstance(baseline, StoredSide) and not any(baseline.has(n, LOGP) for n in named):
            # Nothing would see a candidate that generates nothing. This rule cannot be met.
            for name in (name for name in named if (LOGP, None) in rules[name]):
                rules[name] = with_tolerance(rules[name], LOGP, LOGP_TOLERANCE)
        self._tasks = {n: _staged(named[n], items[n], rules[n], seed) for n in sorted(named)}
        self._stage = 0

    def run(self, examples: int, output: Path | None) -> Comparison:
        """Reach the verdict, and leave the two runs under `output`."""
        try:
            _, stages = settle(
                {name: task.stages for name, task in self._tasks.items()}, self._weigh
            )
        finally:
            self._baseline.unload()
            self._candidate.unload()
        results = [self._signed(side.results) for side in (self._baseline, self._candidate)]
        runs = [own.as_run(role) for own, role in zip(results, ROLES, strict=True)]
        sides = [
            Side(run.model.name, run.model.kind, str(own.save(output / role)) if output else "")
            for run, own, role in zip(runs, results, ROLES, strict=True)
        ]
        # That a check stops early is no --limit.
        records = {n: r.model_copy(update={"partial": False}) for n, r in runs[1].tasks.items()}
        notes = same_model_notes(*runs) + data_notes(replace(runs[1], tasks=records), list(stages))
        notes += [
            f"The stored baseline has only {stage.total:,} of the {whole:,} items of {name}."
            for name, stage in stages.items()
            if (whole := len(self._tasks[name].plan.task.probe.items)) > stage.total
        ]
        matches = (self._match(name, stage) for name, stage in stages.items())
        comparison = conclude(sides[0], sides[1], matches, examples, notes)
        if not any(finding.verdict for task in comparison.tasks for finding in task.findings):
            raise KprobeError(
                "No metric of these tasks is gated, so there is no verdict. Add a task with a "
                "headline metric, or a --policy."
            )
        return comparison

    def _weigh(self, stages: Mapping[str, Stage]) -> dict[str, list[Evidence]]:
        self._stage += 1
        listed = ", ".join(f"{name} {stage.items:,}" for name, stage in stages.items())
        log.info("Stage %d. Items so far, of each task without a verdict: %s", self._stage, listed)
        sizes = [(self._tasks[name].plan, stage.items) for name, stage in stages.items()]
        # Whichever model is in memory goes first, which spares one load a stage.
        candidate_first = self._candidate.is_loaded
        if candidate_first:
            self._candidate.score(sizes, self._baseline.results)
            if isinstance(self._baseline, ModelSide):
                self._candidate.unload()
        self._baseline.score(sizes)
        if not candidate_first:
            self._baseline.unload()
            self._candidate.score(sizes, self._baseline.results)
        return {name: self._evidence(self._match(name, stage)) for name, stage in stages.items()}

    def _evidence(self, match: TaskPair) -> list[Evidence]:
        gated = {target: rule for target, rule in match.rules.items() if rule != Rule()}
        return list(weigh_task(match.task, match.before, match.after, gated, match.stage))

    def _match(self, name: str, stage: Stage) -> TaskPair:
        before, after = (
            TaskOutcomes(result.record, sorted(result.outcomes, key=lambda outcome: outcome.id))
            for result in (self._baseline.results[name], self._candidate.results[name])
        )
        rules = with_logp_gate(self._tasks[name].rules, before, after)
        return TaskPair(name, before, after, rules, stage)

    def _signed(self, results: Mapping[str, Result]) -> Results:
        """Keep ensembles with a small or a borrowed fit from being ranked among ordinary runs."""
        signed = dict(results)
        for name, result in results.items():
            if self._tasks[name].plan.task.probe.shares_fit:
                record = result.record.model_copy(deep=True)
                record.signature.inputs[SHARED_FIT] = digest(
                    self._baseline.results[name].record.fits
                )
                signed[name] = replace(result, record=record)
        return Results(signed.values())
