"""Does one process's share of a plan, in batches, and none of what the cache has."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.ordering import batched, grouped
from lm_eval_kprobe.models.base import Scorer, UnscorableTextError
from lm_eval_kprobe.probes.base import Fit, Item, Measurement
from lm_eval_kprobe.results.format import ModelRecord
from lm_eval_kprobe.running.memo import Memo, Shelf
from lm_eval_kprobe.running.plan import Plan
from lm_eval_kprobe.stats.outcome import Outcome

T = TypeVar("T")
Items = Sequence[Item[Any]]

# A kill loses the batch in hand, so with a cache a task has at least this many.
_FEWEST_CACHED_BATCHES = 25


@dataclass(frozen=True)
class Respondent:
    """A model, as one process of a run has it."""

    scorer: Scorer
    name: str = ""
    fingerprint: str = ""
    cache: MutableMapping[str, Any] | None = None
    rank: int = 0
    ranks: int = 1
    gather: Callable[[list[Any]], list[Any]] = list
    """Joins the lists of all ranks. Every rank must call it equally often."""

    def record(self) -> ModelRecord:
        return ModelRecord(
            name=self.name,
            kind=self.scorer.kind,
            fingerprint=self.fingerprint,
            settings=self.scorer.settings(),
        )


class Work:
    """A context manager, for its progress bar. Every rank gets the same fits and outcomes."""

    def __init__(self, plan: Plan, respondent: Respondent, *, fitting_only: bool = False) -> None:
        self._plan, self._probe, self._respondent = plan, plan.task.probe, respondent
        self._memo = Memo(respondent.cache, plan.signature, respondent.record())
        tested = () if fitting_only else plan.items
        total = sum(len(self._share(items)) for items in (tested, *plan.training.values()))
        self._batch_size = self._probe.batch_size
        if respondent.cache is not None:
            self._batch_size = max(1, min(self._batch_size, total // _FEWEST_CACHED_BATCHES))
        name, hidden = plan.task.definition.name, respondent.rank > 0
        self._progress = tqdm(total=total, desc=name, unit="item", disable=hidden)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.close()

    def fits(self) -> dict[str, Fit]:
        return {part: self._fit(part, items) for part, items in self._plan.training.items()}

    def outcomes(self, fits: Mapping[str, Fit]) -> list[Outcome]:
        """Return the outcomes of all items, in the plan's order."""
        mine = []
        for part, items in grouped(self._share(self._plan.items), self._probe.part).items():
            shelf = self._memo.outcomes(part, len(self._plan.training[part]))
            score = partial(self._probe.score, self._respondent.scorer, fit=fits[part])
            mine += self._recall_or_do(score, items, shelf)
        by_id = {outcome.id: outcome for outcome in self._respondent.gather(mine)}
        return [by_id[item.id] for item in self._plan.items]

    def _fit(self, part: str, training: Items) -> Fit:
        fits, measurements = self._memo.fits(part), self._memo.measurements(part)
        done = self._progress.n + len(self._share(training))
        # Each rank has its own cache. After a kill, only some of them may hold the fit.
        cached: list[Fit | None] = self._respondent.gather([fits.get(len(training))])
        if (fit := next(filter(None, cached), None)) is None:
            measured = self._measured(training, measurements)
            fit = self._probe.fit(self._respondent.scorer, part, measured)
            fits.put(len(training), fit)
            for item in self._share(training):
                measurements.discard(item.id)  # they can be far larger than all else in the cache
        self._progress.update(done - self._progress.n)
        return fit

    def _measured(
        self, training: Items, shelf: Shelf[Measurement]
    ) -> Iterator[tuple[Item[Any], Measurement]]:
        """Measure a batch on each rank at a time, so that a part never has to fit in memory."""
        measure = partial(self._probe.measure, self._respondent.scorer)
        for step in batched(training, self._batch_size * self._respondent.ranks):
            items = self._share(step)
            found = self._recall_or_do(measure, items, shelf)
            mine = [(item.id, measurement) for item, measurement in zip(items, found, strict=True)]
            by_id = dict(self._respondent.gather(mine))
            yield from ((item, by_id[item.id]) for item in step)

    def _recall_or_do(
        self, work: Callable[[Items], Sequence[T]], items: Items, shelf: Shelf[T]
    ) -> list[T]:
        found = {item.id: value for item in items if (value := shelf.get(item.id)) is not None}
        self._progress.update(len(found))
        for batch in batched([item for item in items if item.id not in found], self._batch_size):
            for item, value in zip(batch, _naming_the_item(work, batch), strict=True):
                found[item.id] = value
                shelf.put(item.id, value)
            self._progress.update(len(batch))
        return [found[item.id] for item in items]

    def _share(self, items: Items) -> Items:
        return items[self._respondent.rank :: self._respondent.ranks]


def _naming_the_item(work: Callable[[Items], T], items: Items) -> T:
    try:
        return work(items)
    except UnscorableTextError as batch_error:
        # One NaN spreads over its whole packed row, so only a lone item shows the true culprit.
        for item in items:
            try:
                work([item])
            except UnscorableTextError as error:
                raise KprobeError(f"Item {item.id!r}: {error}") from batch_error
        raise
