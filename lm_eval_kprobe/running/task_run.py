"""Runs one task on one model: fits and scores in batches, and skips what the cache has."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

from more_itertools import chunked, flatten, map_reduce
from tqdm.auto import tqdm

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import UnscorableTextError
from lm_eval_kprobe.probes.base import (
    Fit,
    Item,
    Measurement,
    check_declarations,
    checked_fit,
    checked_outcomes,
    finished,
)
from lm_eval_kprobe.results.format import ModelRecord, TaskRecord
from lm_eval_kprobe.results.result import Result
from lm_eval_kprobe.running.outcome_cache import CacheSection, Store, TaskCache
from lm_eval_kprobe.running.plan import Plan
from lm_eval_kprobe.stats.metrics import Outcome, estimate, metrics_by_group, with_skill

T = TypeVar("T")

Items = Sequence[Item[Any]]
StoredFits = Mapping[str, Mapping[str, Any]]
"""By part, as a task's record holds them."""
Progress = Callable[[float], object]
"""Is told each further share of the work as it gets done. The shares sum to 1."""

# A kill loses the batch in hand, so a cached task has this many, if they still fill passes.
_FEWEST_CACHED_BATCHES = 25


@dataclass(frozen=True)
class Ranks:
    """The processes that share a run, as one of them sees it. The default is a single process."""

    rank: int = 0
    count: int = 1
    gather: Callable[[list[Any]], list[Any]] = list
    """Joins the lists of all ranks. Every rank must call it equally often."""

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Return this process's share of the items: every `count`-th one, starting at `rank`."""
        return items[self.rank :: self.count]


def summarise(
    plan: Plan,
    items: Sequence[Item[Any]],
    outcomes: list[Outcome],
    fits: Mapping[str, Fit],
    model: ModelRecord,
    seconds: float,
) -> Result:
    """Build a task's `Result`, with its metrics and record, from the outcomes of `items`."""
    probe = plan.task.probe
    declared = with_skill(probe.metrics)
    outcomes, overall = finished(probe, outcomes)
    counts = Counter(probe.counts)
    for more in [f.counts for f in (*fits.values(), overall)] + [o.counts for o in outcomes]:
        counts.update(more)
    chosen = {part: fit.chosen() for part, fit in fits.items()}
    chosen["all"] = chosen.get("all", {}) | overall.chosen()
    is_partial = len(items) < len(probe.items)
    are_first = {item.id for item in items} == {item.id for item in probe.items[: len(items)]}
    record = TaskRecord(
        kprobe_version=version("lm-eval-kprobe"),
        signature=plan.signature(items),
        model=model,
        suite=plan.task.definition.suite,
        metrics=declared,
        tested=len(outcomes),
        partial=is_partial,
        limit=len(items) if is_partial and are_first else None,
        own_files=plan.task.definition.own_files(),
        counts=dict(sorted((+counts).items())),
        groups=metrics_by_group(declared, outcomes),
        fits={part: values for part, values in chosen.items() if values},
        seconds=round(seconds, 2),
    )
    metrics = {metric.name: estimate(metric, outcomes) for metric in declared}
    if empty := [metric.name for metric in probe.metrics if not metrics[metric.name].items]:
        log.warning("%s: no item has a value for %s.", plan.name, ", ".join(empty))
    return Result(metrics, outcomes, record, plan.name)


class TaskRun:
    """Runs one task on one model, in cached batches that several processes may share."""

    def __init__(
        self,
        plan: Plan,
        model: Model,
        record: ModelRecord,
        store: Store | None,
        ranks: Ranks,
        fits: StoredFits,
    ) -> None:
        self.plan, self.model_record = plan, record
        self._probe, self._model, self._ranks = plan.task.probe, model, ranks
        check_declarations(self._probe)
        self._cache, self._is_cached = TaskCache(store, plan, record), store is not None
        given = [part for part, training in plan.training.items() if training and part in fits]
        self._fits = {part: self._probe.fit_type.model_validate(fits[part]) for part in given}
        self._outcomes: dict[str, Outcome] = {}
        self._asked: set[str] = set()
        self._notes: dict[str, str] = {}
        self._seconds = 0.0
        self.progress: Progress | None = None
        """If it is set, it takes the place of the task's own progress bar."""
        self.share_of_run = 1.0
        """How much of the work that `progress` shows is this task's."""

    def fit(self) -> dict[str, Fit]:
        """Learn the task's parameters, such as prompt weights, and return them for each subset."""
        self._fit_and_score(list(self.plan.training), ())
        return self._fits

    def score(self, items: Items) -> list[Outcome]:
        """Return these items' outcomes, first learning any parameters that they need."""
        new = [item for item in items if item.id not in self._outcomes]
        self._fit_and_score(list(map_reduce(new, self._probe.part)), new)
        self._asked.update(item.id for item in items)
        return [self._outcomes[item.id] for item in items]

    def result(self) -> Result:
        """Return the `Result`, with metrics, of the items that `score` was given so far."""
        scored = [item for item in self.plan.items if item.id in self._asked]
        settings = self.model_record.settings | self._notes
        model = self.model_record.model_copy(update={"settings": settings})
        outcomes = [self._outcomes[item.id] for item in scored]
        return summarise(self.plan, scored, outcomes, self._fits, model, self._seconds)

    def _fit_and_score(self, parts: Sequence[str], items: Items) -> None:
        """Learn any missing parameters of the subsets `parts`, then score `items`, with a bar."""
        started, share = time.perf_counter(), self._ranks.share
        self._model.take_notes()  # those belong to whoever asked before
        training = {part: self.plan.training[part] for part in parts if part not in self._fits}
        wanted = {item.id for item in items}
        sets = [own for own in self.plan.linked if any(item.id in wanted for item in own)]
        lone = () if self.plan.linked else self._probe.in_scoring_order(items)
        total = sum(map(len, [*map(share, [lone, *training.values()]), *share(sets)]))
        self._batch_size = self._items_per_batch(max(total, len(share(self.plan.items))))
        self._done, self._total = 0, total
        hidden = self._ranks.rank > 0 or not total or self.progress is not None
        with tqdm(total=total, desc=self.plan.name, unit="item", disable=hidden) as self._bar:
            self._fits |= {part: self._fit_part(part, own) for part, own in training.items()}
            mine = [outcome for own in share(sets) for outcome in self._score_linked(own)]
            mine += self._score_independent(share(lone))
        self._outcomes |= {outcome.id: outcome for outcome in self._ranks.gather(mine)}
        self._notes |= dict(self._ranks.gather(list(self._model.take_notes().items())))
        self._seconds += time.perf_counter() - started

    def _advance(self, items: int) -> None:
        """Advance the progress bar and the progress callback by `items` finished items."""
        self._done += items
        self._bar.update(items)
        if self.progress and items:
            self.progress(self.share_of_run * (items / self._total))

    def _items_per_batch(self, total: int) -> int:
        """Choose how many of a task's `total` items are asked, and then cached, at a time."""
        size = self._probe.batch_size
        if self._is_cached:
            size = min(size, total // _FEWEST_CACHED_BATCHES)
        if tokens := self._probe.tokens_per_item:
            size = max(size, int(self._model.tokens_per_call / tokens))
        # The processes fit in step, though their devices and their shares may differ.
        smallest: int = min(self._ranks.gather([size]))
        return max(1, smallest)

    def _score_batch(self, items: Items) -> list[Outcome]:
        outcomes = self._probe.score_across_parts(self._model, items, self._fits)
        return checked_outcomes(self._probe, items, outcomes)

    def _score_independent(self, items: Items) -> list[Outcome]:
        """Score items in batches, each independently of the others, reusing cached outcomes."""
        by_part = map_reduce(items, self._probe.part)
        sections = {part: self._cache.outcomes(self._fits[part]) for part in by_part}
        return self._cached_or_computed(
            self._score_batch,
            list(flatten(by_part.values())),
            lambda item: sections[self._probe.part(item)],
        )

    def _score_linked(self, items: Items) -> list[Outcome]:
        """Score a set of items in one call, such as edits that hold together, unless cached."""
        fit = self._fits[self._probe.part(items[0])]
        section = self._cache.outcomes(fit, [item.id for item in items])
        outcomes = [outcome for item in items if (outcome := section.get(item.id))]
        if len(outcomes) < len(items):
            scored = self._probe.score(self._model, items, fit)
            for outcome in (outcomes := checked_outcomes(self._probe, items, scored)):
                section.put(outcome.id, outcome)
        self._advance(len(items))
        return outcomes

    def _fit_part(self, part: str, training: Items) -> Fit:
        """Learn one subset's parameters from its training items, or take them from the cache."""
        fits, measurements = self._cache.fits(part), self._cache.measurements(part)
        done = self._done + len(self._ranks.share(training))
        # Each rank has its own cache. After a kill, only some of them may hold the fit.
        cached: list[Fit | None] = self._ranks.gather([fits.get(len(training))])
        if (fit := next((fit for fit in cached if fit is not None), None)) is None:
            measured = self._measured(training, measurements)
            fit = checked_fit(self._probe, self._probe.fit(self._model, part, measured))
            fits.put(len(training), fit)
            for item in self._ranks.share(training):
                measurements.discard(item.id)  # they can be far larger than all else in the cache
        self._advance(done - self._done)
        return fit

    def _measured(
        self, training: Items, section: CacheSection[Measurement]
    ) -> Iterator[tuple[Item[Any], Measurement]]:
        """Yield each training item with the model's scores on it, cached or computed in batches."""
        measure = partial(self._probe.measure, self._model)
        for step in chunked(training, self._batch_size * self._ranks.count):
            items = self._ranks.share(step)
            found = self._cached_or_computed(measure, items, lambda _: section)
            mine = [(item.id, measurement) for item, measurement in zip(items, found, strict=True)]
            by_id = dict(self._ranks.gather(mine))
            yield from ((item, by_id[item.id]) for item in step)

    def _cached_or_computed(
        self,
        work: Callable[[Items], Sequence[T]],
        items: Items,
        section_of: Callable[[Item[Any]], CacheSection[T]],
    ) -> list[T]:
        """Return each item's value from its section of the cache, or else compute and store it."""
        cached = ((item.id, section_of(item).get(item.id)) for item in items)
        found = {name: value for name, value in cached if value is not None}
        self._advance(len(found))
        for batch in self._batches([item for item in items if item.id not in found]):
            try:
                values = work(batch)
            except UnscorableTextError:
                _blame_one_item(work, batch)
                raise
            for item, value in zip(batch, values, strict=True):
                found[item.id] = value
                section_of(item).put(item.id, value)
            self._advance(len(batch))
        return [found[item.id] for item in items]

    def _batches(self, items: Items) -> Iterator[Items]:
        """Yield batches of items. A progress bar first gets one typical item, to estimate time."""
        if items and self.progress and not self._done:  # the bar can then tell how long it takes
            by_cost = sorted(items, key=lambda item: self._probe.cost(item, self._model))
            self.progress(0)  # so that the time before is not taken for this item's
            yield [typical := by_cost[len(items) // 2]]
            items = [item for item in items if item is not typical]
        yield from chunked(items, self._batch_size)


def _blame_one_item(work: Callable[[Items], object], items: Items) -> None:
    """Repeat a failed batch item by item, and raise an error that names the first that fails."""
    # One NaN spreads over its whole packed row, so only a lone item shows the true culprit.
    for item in items:
        try:
            work([item])
        except UnscorableTextError as error:
            raise KprobeError(f"Item {item.id[:120]!r}: {error}") from error
