"""Holds a probe to its interface, so that a user's mistake gets a message and no number."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.probes.base import Fit, Item, Probe
from lm_eval_kprobe.stats.metrics import Metric
from lm_eval_kprobe.stats.outcome import Outcome
from lm_eval_kprobe.stats.reducers import REDUCERS

_ROUNDING = 1e-3


def check_declarations(probe: Probe[Any]) -> None:
    metrics = getattr(probe, "metrics", None)
    if not (isinstance(metrics, Sequence) and metrics):
        raise _broken(probe, "metrics", "be a tuple of at least one Metric")
    for metric in metrics:
        if not (isinstance(metric, Metric) and metric.reducer in REDUCERS):
            raise _broken(probe, "metrics", f"hold Metrics with a reducer of {', '.join(REDUCERS)}")
    for item in probe.items:
        if not all(
            isinstance(text, str) for text in (item.id, item.group, item.question, item.gold)
        ):
            raise _broken(probe, "items", "have text as their id, group, question and gold")


def checked_fit(probe: Probe[Any], fit: Fit) -> Fit:
    if (
        not isinstance(fit, Fit)
        or type(fit).model_fields.keys() != probe.fit_type.model_fields.keys()
    ):
        raise _broken(probe, "fit", "return an instance of the class that `fit_type` names")
    return fit


def checked_outcomes(
    probe: Probe[Any], items: Sequence[Item[Any]], returned: Iterable[Outcome]
) -> list[Outcome]:
    outcomes = list(returned or ())
    if [getattr(outcome, "id", None) for outcome in outcomes] != [item.id for item in items]:
        raise _broken(probe, "score", "return each item's outcome, in their order")
    shares = [m for m in probe.metrics if m.reducer in ("mean", "group_mean") and not m.chance_of]
    for outcome in outcomes:
        if not isinstance(outcome.prediction, str | None):
            raise _broken(
                probe, "score", "give text or None as the prediction, and then the values"
            )
        try:
            json.dumps([outcome.values, outcome.details], allow_nan=False)
        except (TypeError, ValueError) as error:
            rule = f"give finite numbers, text and lists as values and details ({error})"
            raise _broken(probe, "score", rule) from error
        for metric in shares:
            if _is_outside(value := outcome.values.get(metric.columns[0]), *metric.range):
                raise _broken(probe, "score", f"keep {metric.name} in its range, and gave {value}")
    return outcomes


def finished(probe: Probe[Any], outcomes: list[Outcome]) -> tuple[list[Outcome], Fit]:
    returned = probe.finish(outcomes)
    if not (isinstance(returned, tuple) and isinstance(returned[-1], Fit)):
        raise _broken(probe, "finish", "return the outcomes and a Fit")
    return returned


def _is_outside(value: float | None, low: float | None, high: float | None) -> bool:
    if value is None:
        return False
    return (low is not None and value < low - _ROUNDING) or (
        high is not None and value > high + _ROUNDING
    )


def _broken(probe: Probe[Any], part: str, rule: str) -> KprobeError:
    return KprobeError(f"{type(probe).__name__}.{part} must {rule}.")
