"""The two sides of a staged check: a model that is loaded when it is asked, or a stored run."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.probes.base import Item
from lm_eval_kprobe.results.compare.makeup import Makeup
from lm_eval_kprobe.results.format import TaskRecord
from lm_eval_kprobe.results.matching import require_equal_signatures
from lm_eval_kprobe.results.result import Result
from lm_eval_kprobe.results.store import Run
from lm_eval_kprobe.running.check.stages import StagedPlan
from lm_eval_kprobe.running.plan import LoadedTask, Plan
from lm_eval_kprobe.running.runner import Runner
from lm_eval_kprobe.running.task_run import summarise
from lm_eval_kprobe.stats.metrics import estimate

SHARED_FIT = "fit_of_check"
"""The input by which a signature says that a check chose the ensemble's prompts."""


class ModelSide:
    """A model that is loaded only while it is scored. Its runner's cache spares repeated work."""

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
        """Refuse a model that does not load, does not reply or does not suit a task."""
        for plan in plans:
            if plan.task.probe.only_generates:  # its requests may be paid for
                log.info("%s", plan.describe_cost(self.runner().check(plan)))
            self.runner().start(plan)

    def score(
        self, sizes: Sequence[tuple[StagedPlan, int]], fitted: Mapping[str, Result] | None = None
    ) -> None:
        """Score the given number of each plan's first items, and keep the result in `results`.

        An ensemble takes its prompts and weights from `fitted`, the other side's results.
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
            gc.collect()
            clear_device_cache()

    def _with_earlier_stages(self, result: Result) -> Result:
        """Add the earlier stages' time and settings, and refuse a model that changed since."""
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
    """Return a record's fits, marked with the model that they were fitted with."""
    return {part: fit | {"fitted_with": record.model.name} for part, fit in record.fits.items()}


class StoredSide:
    """A baseline that has answered already. The check can use only the items that it has."""

    def __init__(self, run: Run) -> None:
        self.run, self.name, self.makeup = run, run.model.name, run.model.makeup
        self.results: dict[str, Result] = {}

    def available_items(self, task: LoadedTask) -> Sequence[Item[Any]]:
        """Return the task's items that the run has. Refuse a run that was asked differently."""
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
        """Summarise the stored outcomes of each plan's first so many items."""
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
