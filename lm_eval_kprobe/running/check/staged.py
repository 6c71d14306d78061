"""Asks a baseline and a candidate in stages, and stops each task when its verdict is settled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lm_eval_kprobe.common import KprobeError, digest, log
from lm_eval_kprobe.probes.base import Item
from lm_eval_kprobe.results.compare.comparison import Comparison, Side, conclude, same_model_notes
from lm_eval_kprobe.results.compare.evidence import (
    LOGP,
    LOGP_TOLERANCE,
    Evidence,
    TaskOutcomes,
    TaskPair,
    weigh_task,
    with_logp_gate,
)
from lm_eval_kprobe.results.compare.policy import Gateable, Policy, Rule, TaskRules, with_tolerance
from lm_eval_kprobe.results.compare.stages import (
    USUAL_TOLERANCE,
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

_ROLES = ("baseline", "candidate")


@dataclass(frozen=True)
class _StagedTask:
    plan: StagedPlan
    rules: TaskRules
    stages: list[Stage]


def _plan_task(
    task: LoadedTask, items: Sequence[Item[Any]], rules: TaskRules, seed: int
) -> _StagedTask:
    """Give a task its default tolerance, the order of its items and its stages."""
    metrics, relations = task.probe.metrics, [item.group for item in items]
    lead = headline(metrics) or metrics[0]
    if lead.headline:
        tolerances = suite.tolerances if (suite := task.definition.suite) else {}
        usual = tolerances.get(task.definition.name, USUAL_TOLERANCE)
        rules = with_tolerance(rules, lead.name, default_tolerance(usual, lead, relations))
    gated = {name for (name, _), rule in rules.items() if rule != Rule()}
    if all(can_be_sampled(metric, lead) for metric in metrics if metric.name in gated):
        stages = plan_stages(rules, len(items))
    else:
        stages = [Stage(len(items), len(items))]
    to_fit_on = items_to_fit_on(stages[0].items, len(set(relations)))
    return _StagedTask(StagedPlan(task, mixed_order(items, lead, seed), to_fit_on), rules, stages)


def _gated_evidence(pair: TaskPair) -> list[Evidence]:
    gated = {target: rule for target, rule in pair.rules.items() if rule != Rule()}
    return list(weigh_task(replace(pair, rules=gated)))


class StagedCheck:
    """Checks a candidate against a baseline. Building it validates the input, but loads nothing."""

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
        items = {name: baseline.available_items(task) for name, task in named.items()}
        relations = {name: sorted({item.group for item in items[name]} - {""}) for name in named}
        gateable = {n: Gateable(with_skill(named[n].probe.metrics), relations[n]) for n in named}
        rules = policy.rules(gateable)
        if isinstance(baseline, StoredSide) and not any(
            baseline.has_metric(n, LOGP) for n in named
        ):
            # Nothing would see a candidate that generates nothing. This rule cannot be met.
            for name in (name for name in named if (LOGP, None) in rules[name]):
                rules[name] = with_tolerance(rules[name], LOGP, LOGP_TOLERANCE)
        self._tasks = {n: _plan_task(named[n], items[n], rules[n], seed) for n in sorted(named)}
        self._stage = 0

    def run(self, examples: int, output: Path | None) -> Comparison:
        """Reach the verdict, and leave the two runs under `output`."""
        try:
            plans = {name: task.stages for name, task in self._tasks.items()}
            _, stages = settle(plans, self._score_stage)
        finally:
            self._baseline.unload()
            self._candidate.unload()
        results = [
            self._mark_shared_fits(side.results) for side in (self._baseline, self._candidate)
        ]
        runs = [own.as_run(role) for own, role in zip(results, _ROLES, strict=True)]
        sides = [
            Side(run.model.name, run.model.kind, str(own.save(output / role)) if output else "")
            for run, own, role in zip(runs, results, _ROLES, strict=True)
        ]
        # That a check stops early is no --limit.
        records = {n: r.model_copy(update={"partial": False}) for n, r in runs[1].tasks.items()}
        notes = same_model_notes(*runs) + data_notes(replace(runs[1], tasks=records), list(stages))
        notes += [
            f"The stored baseline has only {stage.total:,} of the {whole:,} items of {name}."
            for name, stage in stages.items()
            if (whole := len(self._tasks[name].plan.task.probe.items)) > stage.total
        ]
        pairs = (self._pair(name, stage) for name, stage in stages.items())
        comparison = conclude(sides[0], sides[1], pairs, examples, notes)
        if not any(finding.verdict for task in comparison.tasks for finding in task.findings):
            raise KprobeError(
                "No metric of these tasks is gated, so there is no verdict. Add a task with a "
                "headline metric, or a --policy."
            )
        return comparison

    def _score_stage(self, stages: Mapping[str, Stage]) -> dict[str, list[Evidence]]:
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
        return {name: _gated_evidence(self._pair(name, stage)) for name, stage in stages.items()}

    def _pair(self, name: str, stage: Stage) -> TaskPair:
        before, after = (
            TaskOutcomes(result.record, sorted(result.outcomes, key=lambda outcome: outcome.id))
            for result in (self._baseline.results[name], self._candidate.results[name])
        )
        rules = with_logp_gate(self._tasks[name].rules, before, after)
        return TaskPair(name, before, after, rules, stage)

    def _mark_shared_fits(self, results: Mapping[str, Result]) -> Results:
        """Keep ensembles with a small or a borrowed fit from being ranked among ordinary runs."""
        signed = dict(results)
        for name, result in results.items():
            if self._tasks[name].plan.task.probe.shares_fit:
                record = result.record.model_copy(deep=True)
                fits = self._baseline.results[name].record.fits
                record.signature.inputs[SHARED_FIT] = digest(fits)
                signed[name] = replace(result, record=record)
        return Results(signed.values())
