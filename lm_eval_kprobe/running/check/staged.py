"""Asks a baseline and a candidate in stages, and stops each task when its verdict is settled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache

from lm_eval_kprobe.common import KprobeError, digest, log
from lm_eval_kprobe.models.queries import Makeup
from lm_eval_kprobe.probes.base import Item
from lm_eval_kprobe.results.compare.comparison import (
    ChatCheck,
    Comparison,
    Side,
    conclude,
    same_model_notes,
)
from lm_eval_kprobe.results.compare.evidence import Evidence, TaskOutcomes, TaskPair, weigh_task
from lm_eval_kprobe.results.compare.explanation import describe_changes, makeup_changes
from lm_eval_kprobe.results.compare.policy import Gateable, Policy, with_tolerance
from lm_eval_kprobe.results.format import TaskRecord
from lm_eval_kprobe.results.matching import require_equal_signatures
from lm_eval_kprobe.results.notes import own_file_notes
from lm_eval_kprobe.results.result import Result, Results
from lm_eval_kprobe.results.store import Run
from lm_eval_kprobe.running.check.chat import judge_chat, sample_chat
from lm_eval_kprobe.running.check.stages import StagedPlan, plan_task, settle
from lm_eval_kprobe.running.plan import LoadedTask, Plan
from lm_eval_kprobe.running.runner import Runner
from lm_eval_kprobe.running.task_run import summarise
from lm_eval_kprobe.stats.metrics import LOGP, LOGP_TOLERANCE, estimate, with_skill
from lm_eval_kprobe.stats.sequential import Stage

SHARED_FIT = "fit_of_check"
"""The input by which a signature says that a check chose the ensemble's prompts."""

_ROLES = ("baseline", "candidate")


class ModelSide:
    """The baseline or the candidate model of a check, which is loaded only while it is scored."""

    def __init__(self, role: str, name: str, makeup: Makeup, load: Callable[[], Runner]) -> None:
        self.role, self.name, self.makeup, self._load = role, name, makeup, load
        self.results: dict[str, Result] = {}
        self._runner: Runner | None = None

    @property
    def is_loaded(self) -> bool:
        return self._runner is not None

    def runner(self) -> Runner:
        """Return the model's runner, and load the model first if need be."""
        if self._runner is None:
            log.info("Loading the %s.", self.role)
            self._runner = self._load()
        return self._runner

    def available_items(self, task: LoadedTask) -> Sequence[Item[Any]]:
        """Return all of the task's items, since a model can be asked any of them."""
        return task.probe.items

    def require_runnable(self, plans: Sequence[StagedPlan]) -> None:
        """Load and fingerprint the model, and raise an error if it cannot run one of the plans."""
        for plan in plans:
            if plan.task.probe.only_generates:  # its requests may be paid for
                log.info("%s", plan.describe_cost(self.runner().check(plan)))
            self.runner().start(plan)

    def score(
        self, sizes: Sequence[tuple[StagedPlan, int]], fitted: Mapping[str, Result] | None = None
    ) -> None:
        """Score the given number of each task's first items, and store the results in `results`.

        A prompt ensemble reuses the prompt weights in `fitted`, the results of the other model.
        """
        for plan, size in sizes:
            kind = self.runner().check(plan).kind
            other = fitted[plan.name].record if fitted and plan.task.probe.shares_fit else None
            # A causal model cannot continue some of the prompts that suit a masked one.
            fits = _borrowed_fits(other) if other and other.model.kind == kind else {}
            run = self.runner().start(plan, fits)
            if plan.task.probe.shares_fit:
                run.fit()  # all relations now, since the other side may reach one first
            run.score(plan.items[:size])
            self.results[plan.name] = self._with_earlier_stages(run.result())

    def unload(self) -> None:
        """Free the model's memory, if a model is loaded."""
        if self._runner is not None:
            self._runner = None
            clear_device_cache(garbage_collection=True)

    def _with_earlier_stages(self, result: Result) -> Result:
        """Add earlier rounds' run time to a result. Raise if the model's weights changed since."""
        if result.task not in self.results:
            return result
        earlier, record = self.results[result.task].record, result.record
        old, new = earlier.model, record.model
        if (old.fingerprint, old.makeup) != (new.fingerprint, new.makeup):
            raise KprobeError(
                f"The {self.role} changed during the check. Check a copy that nothing writes to."
            )
        settings = old.settings | new.settings
        totals = {
            "seconds": round(earlier.seconds + record.seconds, 2),
            "model": new.model_copy(update={"settings": settings}),
        }
        return replace(result, record=record.model_copy(update=totals))


def _borrowed_fits(record: TaskRecord) -> dict[str, dict[str, Any]]:
    """Return a run's learnt prompt weights for reuse, labelled with the model they came from."""
    return {part: fit | {"fitted_with": record.model.name} for part, fit in record.fits.items()}


class StoredSide:
    """The baseline of a check, when it is given as a saved run instead of a model."""

    def __init__(self, run: Run) -> None:
        self.run, self.name, self.makeup = run, run.model.name, run.model.makeup
        self.results: dict[str, Result] = {}

    def available_items(self, task: LoadedTask) -> Sequence[Item[Any]]:
        """Return the task's items that the saved run has. Raise if it had other options or data."""
        name = task.definition.name
        if name not in self.run.tasks:
            raise KprobeError(
                f"{self.run.file} has no task {name}. Choose among its own with --tasks."
            )
        answered = {outcome.id for outcome in self.run.outcomes(name)}
        items = [item for item in task.probe.items if item.id in answered]
        record, asked = self.run.tasks[name], Plan(task, items).signature()
        if SHARED_FIT in record.signature.inputs:
            asked.inputs = asked.inputs | {SHARED_FIT: record.signature.inputs[SHARED_FIT]}
        planned = record.model_copy(update={"signature": asked, "tested": len(items)})
        check = replace(self.run, file=Path("this check"), tasks={name: planned})
        require_equal_signatures([self.run, check], [name])
        return items

    def score(self, sizes: Sequence[tuple[StagedPlan, int]]) -> None:
        """Fill `results` with metrics on each task's first items, from the saved run's answers."""
        for plan, size in sizes:
            stored, items = self.run.tasks[plan.name], plan.items[:size]
            by_id = {outcome.id: outcome for outcome in self.run.outcomes(plan.name)}
            outcomes = [by_id[item.id] for item in items]
            result = summarise(plan, items, outcomes, {}, stored.model, 0.0)
            own = {key: getattr(stored, key) for key in ("kprobe_version", "metrics", "fits")}
            self.results[plan.name] = replace(
                result,
                metrics={m.name: estimate(m, result.outcomes) for m in stored.metrics},
                record=result.record.model_copy(update=own),
            )

    def unload(self) -> None:
        """Do nothing, since a stored run holds no model."""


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
        """Run the release check, on growing samples until it is decided, and return the result."""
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
        """Raise if a model cannot run the tasks. For chat models, test that they still converse."""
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
        """Build the final comparison, and save both runs to `output`. Raise if it tests nothing."""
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
        """Score both models up to each task's current sample size, and return the differences."""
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
        """Bundle both models' outcomes so far on the task `name` with its tolerances and limits."""
        before, after = (
            TaskOutcomes(result.record, sorted(result.outcomes, key=lambda outcome: outcome.id))
            for result in (self._baseline.results[name], self._candidate.results[name])
        )
        return TaskPair(name, before, after, self._plans[name].rules, stage).with_logp_gate()

    def _mark_shared_fits(self, results: Mapping[str, Result]) -> Results:
        """Tag prompt ensembles' results, so that they are never ranked among ordinary runs.

        Their prompt weights were learnt on few facts, or on the other model.
        """
        signed = dict(results)
        for name, result in results.items():
            if self._plans[name].task.probe.shares_fit:
                record = result.record.model_copy(deep=True)
                fits = self._baseline.results[name].record.fits
                record.signature.inputs[SHARED_FIT] = digest(fits)
                signed[name] = replace(result, record=record)
        return Results(signed.values())


def _gated_evidence(pair: TaskPair) -> list[Evidence]:
    """Return the candidate-minus-baseline difference in each metric that has a policy limit."""
    gated = {target: rule for target, rule in pair.rules.items() if rule.given()}
    return list(weigh_task(replace(pair, rules=gated)))
