"""Runs tasks on one model, with its cache and its processes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pkgutil import resolve_name
from types import MappingProxyType

from lm_eval_kprobe.common import KprobeError, digest, log
from lm_eval_kprobe.data.sources import warn_of_restricted_licences
from lm_eval_kprobe.models.answers import ScoreCache
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.generation import DEFAULT_MAX_TOKENS, Decoding, Generator, Reply
from lm_eval_kprobe.models.text_only import TextOnlyModel
from lm_eval_kprobe.results.format import ModelRecord
from lm_eval_kprobe.results.notes import cautions
from lm_eval_kprobe.results.result import Result
from lm_eval_kprobe.running.identity import describe_model, fingerprint
from lm_eval_kprobe.running.outcome_cache import Store, dataclass_section
from lm_eval_kprobe.running.plan import Plan
from lm_eval_kprobe.running.task_run import Progress, Ranks, StoredFits, TaskRun

# Raise it when a change makes the same model give other replies to the same prompt.
_REPLIES_VERSION = 1
# Any backend can be a judge. Like a backend, its loader is found by name when it is first needed.
_LOADER = "lm_eval_kprobe.harness.loading:load_to_generate"

OpenModel = Callable[..., Model]
"""Opens a model, given any of the keywords `force_harness`, `chat` and `only_generates`."""


class Runner:
    """Runs tasks on one model.

    The model's fingerprint is computed once, so create a new Runner after changing its weights.
    """

    def __init__(
        self, model: Model | OpenModel, store: Store | None = None, ranks: Ranks | None = None
    ) -> None:
        self._open = cache(partial(_already_open, model) if isinstance(model, Model) else model)
        self._store, self._ranks = store, ranks or Ranks()
        self._records: dict[tuple[Model, Decoding | None], ModelRecord] = {}

    def check(self, plan: Plan) -> Model:
        """Open and return the model for a task, and load any judge. Raise if it cannot run."""
        options, probe = plan.task.definition.options, plan.task.probe
        if probe.only_generates:
            model = self._open(only_generates=True)
        else:
            model = self._open(force_harness=options.scorer == "harness", chat=bool(options.chat))
        model.require(probe.needs, plan.name)
        probe.check(model)
        probe.open_helpers(self._open_helper)
        return model

    def generator(self) -> Generator | None:
        """Return what generates text with the model, or None if the model cannot."""
        return self._open(only_generates=True).origin.generator

    def start(self, plan: Plan, fits: StoredFits = MappingProxyType({})) -> TaskRun:
        """Verify that the model can run a task, fingerprint it, and return a `TaskRun` to score."""
        model = self.check(plan)
        asked_as = model, plan.task.probe.decoding(model)
        if asked_as not in self._records:
            self._records[asked_as] = describe_model(model, plan.task.probe, self._store)
        record = self._records[asked_as]
        if self._store is None or not plan.task.probe.caches_replies or record.kind == "reader":
            return TaskRun(plan, model, record, self._store, self._ranks, fits)
        generator = self._with_cache(model.generator, record.model_dump(exclude={"source"}))
        caching = TextOnlyModel(replace(model.origin, generator=generator), "it only generates")
        return TaskRun(plan, caching, record, None, self._ranks, fits)

    def run(self, plans: Sequence[Plan], progress: Progress | None = None) -> list[Result]:
        """Score all chosen items of the tasks, and return their results. All are validated first.

        With `progress`, the caller shows how the run goes, and the tasks show and log nothing.
        """
        models = [self.check(plan) for plan in plans]
        warn_of_restricted_licences({name for plan in plans for name in plan.task.input_hashes})
        costs = [plan.cost(model) for plan, model in zip(plans, models, strict=True) if progress]
        is_first_process = self._ranks.rank == 0
        for plan, model in zip(plans, models, strict=True):
            # The requests of a task that generates may be paid for.
            if is_first_process and (not progress or plan.task.probe.only_generates):
                log.info("%s", plan.describe_cost(model))
        caches, results = {model: ScoreCache() for model in models}, []
        for place, (plan, model) in enumerate(zip(plans, models, strict=True)):
            caches[model].takes_more &= model in models[place + 1 :]
            run, sent_before = self.start(plan), model.requests_sent
            if progress:
                run.progress, run.share_of_run = progress, costs[place] / sum(costs)
            with model.remembering(caches[model]):
                run.score(plan.items)
            results.append(run.result())
            if is_first_process and not progress:
                _log_result(results[-1], model.requests_sent - sent_before)
        return results

    def _open_helper(self, name: str) -> Generator:
        """Load and fingerprint the judge model `name`, and return its caching generator."""
        try:
            model = resolve_name(_LOADER)(name)
            decoding = model.generator.for_answers(DEFAULT_MAX_TOKENS, None)
            identity = fingerprint(model, self._store, decoding)
        except KprobeError as error:
            raise KprobeError(f"The judge cannot be used. {error}") from error
        return self._with_cache(model.generator, [model.name, model.settings(), identity])

    def _with_cache(self, generator: Generator, identity: object) -> Generator:
        """Return a copy of the generator that caches its replies under the model's `identity`."""
        scope = digest(["replies", _REPLIES_VERSION, identity])
        return replace(generator, cache=dataclass_section(self._store, scope, Reply))


def _log_result(result: Result, requests_sent: int) -> None:
    """Log a finished task's number of requests, its dropped or tied items, and any warnings."""
    if requests_sent:
        log.info("%s sent %s requests.", result.task, f"{requests_sent:,}")
    if counts := result.record.counts:
        listed = ", ".join(f"{reason} {count:,}" for reason, count in counts.items())
        log.info("%s counted: %s", result.task, listed)
    for caution in cautions(result.record, result.outcomes):
        log.warning("%s: %s", result.task, caution)


def _already_open(
    model: Model, *, force_harness: bool = False, chat: bool = False, only_generates: bool = False
) -> Model:
    """Return `model`, or raise if it was opened with other `chat` or scorer settings."""
    if only_generates:
        return model
    settings = model.settings()
    if chat != ("chat" in settings) or (force_harness and settings.get("scorer") != "harness"):
        raise KprobeError(
            "The options chat and scorer of an edited model were fixed when it was edited. "
            "Give `edit` and `evaluate` the same."
        )
    return model
