"""The interface between a method of probing and the code that runs it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.models.base import Capability, Model
from lm_eval_kprobe.options import Options
from lm_eval_kprobe.stats.metrics import Metric, Outcome
from lm_eval_kprobe.stats.reducers import REDUCERS

RecordT = TypeVar("RecordT")

_ROUNDING = 1e-3


class Setup(BaseModel):
    """What a task's YAML fixes for good. No option can change it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    data: Literal["published", "mini"] = "published"


@dataclass(frozen=True)
class Item(Generic[RecordT]):
    """One unit of sampling, such as a fact or an editing case. The same for every model."""

    id: str
    group: str
    question: str
    gold: str
    record: RecordT

    def outcome(
        self,
        prediction: str | None = None,
        values: dict[str, float] | None = None,
        counts: dict[str, int] | None = None,
        details: dict[str, Any] | None = None,
    ) -> Outcome:
        return Outcome(
            self.id,
            self.group,
            self.question,
            self.gold,
            prediction,
            values={name: float(value) for name, value in (values or {}).items()},
            counts={reason: int(count) for reason, count in (counts or {}).items() if count},
            details=details or {},
        )


Measurement = NDArray[np.floating[Any]]
Measured = Iterable[tuple[Item[RecordT], Measurement]]
"""Training items, each with what `measure` found. It can be read once."""


class Fit(BaseModel):
    """What was chosen for one part of a task. A subclass declares it, and the run stores it."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")

    counts: dict[str, int] = {}
    """What was left out on the way, by reason."""

    def chosen(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude={"counts"}, exclude_unset=True)


class Probe(ABC, Generic[RecordT]):
    """A method of probing, built as `Probe(setup, options, inputs)`.

    Building one reads all its data and loads its helper models. Its items fall into parts. A run
    measures each part's training items, fits the part, scores its test items, and lets `finish`
    see all outcomes. Processes share the measuring and the scoring, and the cache keeps both.
    """

    setup_type: ClassVar[type[Setup]] = Setup
    options_type: ClassVar[type[Options]] = Options
    fit_type: ClassVar[type[Fit]] = Fit
    """What `fit` returns and `score` is given."""

    batch_size = 256
    """The most items in one call of `measure` or `score`."""
    needs: tuple[Capability, ...] = ("scores",)
    """What it uses of a model. Other models are refused before any work."""
    shares_fit = False
    """Whether a fit suits any model, as a choice of prompts does. A threshold suits only one."""
    items: Sequence[Item[RecordT]]
    """In the order in which `--limit` takes them."""
    metrics: Sequence[Metric]
    counts: Mapping[str, int] = MappingProxyType({})
    """What was left out of the data, whatever the model."""

    @abstractmethod
    def __init__(self, setup: Any, options: Any, inputs: Inputs) -> None:
        """Set `items`. Read files through `inputs`, so that they enter the signature."""

    @classmethod
    def options_for(cls, given: Mapping[str, Any]) -> type[Options]:
        """Return the class of the options, where some options decide which others there are."""
        return cls.options_type

    def plugins(self) -> list[type]:
        """Return the classes whose code decides the outcomes."""
        return [type(self)]

    def cost(self, item: Item[RecordT], model: Model) -> int:
        """Count the answers and sentences that one item has scored."""
        return 1

    @abstractmethod
    def score(self, model: Model, items: Sequence[Item[RecordT]], fit: Any) -> list[Outcome]:
        """Give each of one part's items its outcome, which must not depend on the other items."""

    def check(self, model: Model) -> None:
        """Refuse a model that has what the probe `needs`, and still cannot be run."""

    def part(self, item: Item[RecordT]) -> str:
        return "all"

    def in_scoring_order(self, items: Sequence[Item[RecordT]]) -> Sequence[Item[RecordT]]:
        """Put items that share text next to each other: a batch reads a shared beginning once."""
        return items

    def linked(self, items: Sequence[Item[RecordT]]) -> Sequence[Sequence[Item[RecordT]]]:
        """Divide a run's items into sets whose outcomes do depend on each other, if any do.

        `score` then gets one whole set at a time, whatever the processes and the cache.
        """
        return ()

    def training_items(self, part: str) -> Sequence[Item[RecordT]]:
        return ()

    def measure(self, model: Model, training: Sequence[Item[RecordT]]) -> list[Measurement]:
        """Ask the model what `fit` needs to know of each of some of one part's training items."""
        return [np.empty(0) for _ in training]

    def fit(self, model: Model, part: str, measured: Measured[RecordT]) -> Fit:
        """Choose from the measurements alone, reading them all. Every process does this alike."""
        return Fit()

    def finish(self, outcomes: list[Outcome]) -> tuple[list[Outcome], Fit]:
        """Add what depends on all tested items together."""
        return outcomes, Fit()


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
