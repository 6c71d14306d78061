"""Fits and scores a plan with one model."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from math import isnan
from typing import Any, TypeVar

from tqdm.auto import tqdm

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.ordering import batched, grouped
from lm_eval_kprobe.probes.base import Fit, Item, Probe
from lm_eval_kprobe.results.format import ModelRecord, TaskRecord
from lm_eval_kprobe.running.memo import Memo
from lm_eval_kprobe.running.plan import Plan
from lm_eval_kprobe.scoring.base import Scorer, UnscorableTextError
from lm_eval_kprobe.stats.metrics import Estimate, Metric, estimate
from lm_eval_kprobe.stats.outcome import Outcome

T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    """One task's result."""

    metrics: dict[str, Estimate]
    outcomes: list[Outcome]
    record: TaskRecord
    """The signature, counts and fits, as the results file holds them."""


@dataclass(frozen=True)
class Respondent:
    """A model, as one process of a run has it."""

    scorer: Scorer
    name: str = ""
    fingerprint: str = ""
    cache: MutableMapping[str, str] | None = None
    rank: int = 0
    ranks: int = 1
    gather: Callable[[list[Outcome]], list[Outcome]] = list
    """Turns this rank's outcomes into those of all ranks."""


def run(plan: Plan, respondent: Respondent) -> Result:
    started = time.perf_counter()
    probe, scorer = plan.task.probe, respondent.scorer
    model = ModelRecord(
        name=respondent.name,
        kind=scorer.kind,
        fingerprint=respondent.fingerprint,
        settings=scorer.settings(),
    )
    memo = Memo(respondent.cache, plan.signature, model)
    share = grouped(plan.items[respondent.rank :: respondent.ranks], probe.part)

    fits, mine = {}, []
    with tqdm(
        total=sum(map(len, [*share.values(), *plan.training.values()])),
        desc=plan.task.definition.name,
        unit="item",
        disable=respondent.rank > 0,
    ) as progress:
        for part, training in plan.training.items():
            key, done_after_fit = (part, len(training)), progress.n + len(training)
            if (fit := memo.get(Fit, key)) is None:
                fitting = partial(probe.fit, scorer, part, advance=progress.update)
                memo.put(fit := _naming_the_item(fitting, training), key)
            fits[part] = fit
            progress.update(done_after_fit - progress.n)
            for outcomes in _score_part(probe, scorer, share.get(part, []), fit, memo, key):
                mine += outcomes
                progress.update(len(outcomes))

    by_id = {outcome.id: outcome for outcome in respondent.gather(mine)}
    outcomes, overall = probe.finish([by_id[item.id] for item in plan.items])
    counts = Counter(probe.counts)
    for more in [f.counts for f in (*fits.values(), overall)] + [o.counts for o in outcomes]:
        counts.update(more)
    chosen = {part: fit.chosen for part, fit in fits.items()}
    chosen["all"] = chosen.get("all", {}) | overall.chosen
    record = TaskRecord(
        kprobe_version=version("lm-eval-kprobe"),
        signature=plan.signature,
        model=model.model_copy(update={"settings": scorer.settings()}),
        metrics=list(probe.metrics),
        tested=len(outcomes),
        partial=plan.partial,
        own_files=plan.task.definition.own_files(),
        counts=dict(sorted((+counts).items())),
        groups=_by_group(probe.metrics, outcomes),
        fits={part: values for part, values in chosen.items() if values},
        seconds=round(time.perf_counter() - started, 2),
    )
    if record.counts and respondent.rank == 0:
        listed = ", ".join(f"{reason} {count:,}" for reason, count in record.counts.items())
        log.info("%s counted: %s", plan.task.definition.name, listed)
    metrics = {metric.name: estimate(metric, outcomes) for metric in probe.metrics}
    return Result(metrics, outcomes, record)


def _score_part(
    probe: Probe[Any],
    scorer: Scorer,
    items: Sequence[Item[Any]],
    fit: Fit,
    memo: Memo,
    fit_key: object,
) -> Iterator[list[Outcome]]:
    remembered = [memo.get(Outcome, fit_key, item.id) for item in items]
    yield [outcome for outcome in remembered if outcome]
    missing = [item for item, outcome in zip(items, remembered, strict=True) if not outcome]
    for batch in batched(missing, probe.batch_size):
        outcomes = _naming_the_item(partial(probe.score, scorer, fit=fit), batch)
        for outcome in outcomes:
            memo.put(outcome, fit_key, outcome.id)
        yield outcomes


def _naming_the_item(work: Callable[[Sequence[Item[Any]]], T], items: Sequence[Item[Any]]) -> T:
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


def _by_group(
    metrics: Sequence[Metric], outcomes: Sequence[Outcome]
) -> dict[str, dict[str, float | None]]:
    summaries: dict[str, dict[str, float | None]] = {}
    for group, members in grouped(outcomes, lambda outcome: outcome.group).items():
        if group:
            values = {metric.name: estimate(metric, members).value for metric in metrics}
            summaries[group] = {"items": len(members)}
            summaries[group] |= {name: None if isnan(v) else v for name, v in values.items()}
    return summaries
