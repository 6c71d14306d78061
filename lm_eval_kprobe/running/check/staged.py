"""Asks a baseline and a candidate in stages, and stops each task when its verdict is settled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lm_eval_kprobe.common import KprobeError, digest, log
from lm_eval_kprobe.results.compare.comparison import (
    ChatCheck,
    Comparison,
    Side,
    conclude,
    same_model_notes,
)
from lm_eval_kprobe.results.compare.evidence import (
    LOGP,
    LOGP_TOLERANCE,
    Evidence,
    TaskOutcomes,
    TaskPair,
    weigh_task,
    with_logp_gate,
)
from lm_eval_kprobe.results.compare.makeup import describe_changes, makeup_changes
from lm_eval_kprobe.results.compare.policy import Gateable, Policy, with_tolerance
from lm_eval_kprobe.results.notes import own_file_notes
from lm_eval_kprobe.results.result import Result, Results
from lm_eval_kprobe.running.check.chat import judge_chat, sample_chat
from lm_eval_kprobe.running.check.sides import SHARED_FIT, ModelSide, StoredSide
from lm_eval_kprobe.running.check.stages import plan_task, settle
from lm_eval_kprobe.running.plan import LoadedTask
from lm_eval_kprobe.stats.metrics import with_skill
from lm_eval_kprobe.stats.sequential import Stage

_ROLES = ("baseline", "candidate")


def _gated_evidence(pair: TaskPair) -> list[Evidence]:
    """Measure the differences in only the metrics that have a rule, which decide a stage."""
    gated = {target: rule for target, rule in pair.rules.items() if rule.given()}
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
        self._sides = self._baseline, self._candidate = baseline, candidate
        named = {task.definition.name: task for task in tasks}
        items = {name: baseline.available_items(task) for name, task in named.items()}
        gateable = {
            name: Gateable(
                metrics={metric.name: metric for metric in with_skill(task.probe.metrics)},
                relations=sorted({item.group for item in items[name]} - {""}),
                has_own_files=bool(task.definition.own_files()),
            )
            for name, task in named.items()
        }
        rules = policy.rules(gateable)
        stored = [baseline.run.tasks[n] for n in named] if isinstance(baseline, StoredSide) else []
        if stored and not any(record.metric(LOGP) for record in stored):
            # Nothing would see a candidate that generates nothing. This rule cannot be met.
            for name in (name for name in named if (LOGP, None) in rules[name]):
                rules[name] = with_tolerance(rules[name], LOGP, LOGP_TOLERANCE)
        self._plans = {n: plan_task(named[n], items[n], rules[n], seed) for n in sorted(named)}
        self._stage = 0

    def run(self, examples: int, output: Path | None, *, test_chat: bool) -> Comparison:
        """Reach the verdict, and leave the two runs under `output`."""
        differences = makeup_changes(self._baseline.makeup, self._candidate.makeup)
        if differences:
            log.info("The two models differ in: %s.", describe_changes(differences))
        try:
            chat = self._inspect_models(test_chat)
            if chat and chat.verdict == "fail":
                old, new = (Side(side.name, "generative", "") for side in self._sides)
                return Comparison("fail", old, new, [], [], differences, chat)
            plans = {name: plan.stages for name, plan in self._plans.items()}
            _, stages = settle(plans, self._score_stage)
        finally:
            for side in self._sides:
                side.unload()
        comparison = replace(
            self._conclude(stages, examples, output), differences=differences, chat=chat
        )
        if chat and chat.verdict == "inconclusive" and comparison.verdict == "pass":
            return replace(comparison, verdict="inconclusive")
        return comparison

    def _inspect_models(self, test_chat: bool) -> ChatCheck | None:
        """Load each model before any scoring, to find its faults and to test its chat."""
        baseline, candidate = self._baseline, self._candidate
        plans = list(self._plans.values())
        before = chat = None
        if isinstance(baseline, ModelSide):
            baseline.require_runnable(plans)
            if test_chat:
                before = sample_chat(baseline.runner().generator())
            baseline.unload()
            is_chat_model = bool(before and not before.fault)
        else:
            # An old run does not record its template, so the candidate's must stand for it.
            known = baseline.makeup.get("chat template", candidate.makeup.get("chat template", {}))
            is_chat_model = test_chat and bool(known.get("text"))
        if is_chat_model:
            after = sample_chat(candidate.runner().generator())
            chat = judge_chat(baseline.makeup, candidate.makeup, before, after)
        if not (chat and chat.verdict == "fail"):
            candidate.require_runnable(plans)
        return chat

    def _conclude(
        self, stages: Mapping[str, Stage], examples: int, output: Path | None
    ) -> Comparison:
        """Save both runs, and compare them as far as they were scored."""
        results = [self._mark_shared_fits(side.results) for side in self._sides]
        runs = [own.as_run(role) for own, role in zip(results, _ROLES, strict=True)]
        sides = [
            Side(run.model.name, run.model.kind, str(own.save(output / role)) if output else "")
            for run, own, role in zip(runs, results, _ROLES, strict=True)
        ]
        notes = same_model_notes(*runs) + own_file_notes(runs[1], list(stages))
        notes += [note for plan in self._plans.values() for note in plan.notes]
        pairs = (self._pair(name, stage) for name, stage in stages.items())
        comparison = conclude(sides[0], sides[1], pairs, examples, notes)
        if not comparison.gated_findings:
            raise KprobeError(
                "No metric of these tasks is gated, so there is no verdict. Add a task with a "
                "headline metric, or a --policy."
            )
        return comparison

    def _score_stage(self, stages: Mapping[str, Stage]) -> dict[str, list[Evidence]]:
        """Score the tasks up to their stages on both sides, and return the gated evidence."""
        self._stage += 1
        listed = ", ".join(f"{name} {stage.items:,}" for name, stage in stages.items())
        log.info("Stage %d. Items so far, of each task without a verdict: %s", self._stage, listed)
        sizes = [(self._plans[name], stage.items) for name, stage in stages.items()]
        needs_fit = any(plan.task.probe.shares_fit for plan, _ in sizes) and self._stage == 1
        if isinstance(self._baseline, StoredSide):
            self._baseline.score(sizes)
            self._candidate.score(sizes, self._baseline.results)
        elif self._candidate.is_loaded and not needs_fit:  # going first spares it one load
            self._candidate.score(sizes, self._baseline.results)
            self._candidate.unload()
            self._baseline.score(sizes)
        else:
            self._candidate.unload()
            self._baseline.score(sizes)
            self._baseline.unload()
            self._candidate.score(sizes, self._baseline.results)
        return {name: _gated_evidence(self._pair(name, stage)) for name, stage in stages.items()}

    def _pair(self, name: str, stage: Stage) -> TaskPair:
        """Pair what both sides have scored of a task so far."""
        before, after = (
            TaskOutcomes(result.record, sorted(result.outcomes, key=lambda outcome: outcome.id))
            for result in (self._baseline.results[name], self._candidate.results[name])
        )
        rules = with_logp_gate(self._plans[name].rules, before, after)
        return TaskPair(name, before, after, rules, stage)

    def _mark_shared_fits(self, results: Mapping[str, Result]) -> Results:
        """Add a hash of the check's fit to each ensemble's signature.

        That fit is small or borrowed, so the run must not be ranked among ordinary ones.
        """
        signed = dict(results)
        for name, result in results.items():
            if self._plans[name].task.probe.shares_fit:
                record = result.record.model_copy(deep=True)
                fits = self._baseline.results[name].record.fits
                record.signature.inputs[SHARED_FIT] = digest(fits)
                signed[name] = replace(result, record=record)
        return Results(signed.values())
