"""Sums a task's outcomes up."""

from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from math import isnan
from typing import Any

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.ordering import grouped
from lm_eval_kprobe.probes.base import Fit, Item
from lm_eval_kprobe.probes.contract import finished
from lm_eval_kprobe.results.format import ModelRecord, TaskRecord
from lm_eval_kprobe.results.in_memory import Result
from lm_eval_kprobe.running.plan import Plan
from lm_eval_kprobe.stats.metrics import Metric, estimate, with_skill
from lm_eval_kprobe.stats.outcome import Outcome


def summarise(
    plan: Plan,
    items: Sequence[Item[Any]],
    outcomes: list[Outcome],
    fits: Mapping[str, Fit],
    model: ModelRecord,
    seconds: float,
) -> Result:
    probe = plan.task.probe
    declared = with_skill(probe.metrics)
    outcomes, overall = finished(probe, outcomes)
    counts = Counter(probe.counts)
    for more in [f.counts for f in (*fits.values(), overall)] + [o.counts for o in outcomes]:
        counts.update(more)
    chosen = {part: fit.chosen() for part, fit in fits.items()}
    chosen["all"] = chosen.get("all", {}) | overall.chosen()
    record = TaskRecord(
        kprobe_version=version("lm-eval-kprobe"),
        signature=plan.signature(items),
        model=model,
        metrics=declared,
        tested=len(outcomes),
        partial=len(items) < len(probe.items),
        limit=_limit(items, probe.items),
        own_files=plan.task.definition.own_files(),
        counts=dict(sorted((+counts).items())),
        groups=_by_group(declared, outcomes),
        fits={part: values for part, values in chosen.items() if values},
        seconds=round(seconds, 2),
    )
    metrics = {metric.name: estimate(metric, outcomes) for metric in declared}
    if empty := [metric.name for metric in probe.metrics if not metrics[metric.name].items]:
        log.warning("%s: no item has a value for %s.", plan.name, ", ".join(empty))
    return Result(metrics, outcomes, record, plan.name)


def _limit(tested: Sequence[Item[Any]], offered: Sequence[Item[Any]]) -> int | None:
    """Return the limit that would choose these items, if one is needed and any would."""
    count = len(tested)
    are_first = count < len(offered) and {i.id for i in tested} == {i.id for i in offered[:count]}
    return count if are_first else None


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
