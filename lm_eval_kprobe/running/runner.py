"""Runs a plan with one model, and sums it up as a result."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from math import isnan

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.ordering import grouped
from lm_eval_kprobe.results.format import TaskRecord
from lm_eval_kprobe.running.plan import Plan
from lm_eval_kprobe.running.work import Respondent, Work
from lm_eval_kprobe.stats.metrics import Estimate, Metric, estimate
from lm_eval_kprobe.stats.outcome import Outcome


@dataclass(frozen=True)
class Result:
    """One task's result."""

    metrics: dict[str, Estimate]
    outcomes: list[Outcome]
    record: TaskRecord
    """The signature, counts and fits, as the results file holds them."""


def run(plan: Plan, respondent: Respondent) -> Result:
    started = time.perf_counter()
    probe = plan.task.probe
    probe.check(respondent.scorer)
    with Work(plan, respondent) as work:
        fits = work.fits()
        outcomes, overall = probe.finish(work.outcomes(fits))
    counts = Counter(probe.counts)
    for more in [f.counts for f in (*fits.values(), overall)] + [o.counts for o in outcomes]:
        counts.update(more)
    chosen = {part: fit.chosen for part, fit in fits.items()}
    chosen["all"] = chosen.get("all", {}) | overall.chosen
    record = TaskRecord(
        kprobe_version=version("lm-eval-kprobe"),
        signature=plan.signature,
        model=respondent.record(),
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
