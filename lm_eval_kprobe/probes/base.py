"""The interface between a method of probing and the code that runs it."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from types import MappingProxyType
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.models.base import Capability, Model
from lm_eval_kprobe.models.generation import Decoding, Generator, Reply
from lm_eval_kprobe.options import Options, Positive
from lm_eval_kprobe.stats.metrics import Metric, Outcome
from lm_eval_kprobe.stats.reducers import REDUCERS

RecordT = TypeVar("RecordT")

_ROUNDING = 1e-3


class Setup(BaseModel):
    """The settings that a task's YAML fixes, and that no option can change."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    data: Literal["published", "mini"] = "published"
    # Neither changes a score, and the signature lists the items anyway.
    sample: Positive | None = Field(None, exclude=True)
    """If set, the task consists of only the probe's first so many items."""
    headline: str | None = Field(None, exclude=True)
    """The task's main metric, if it is not the probe's."""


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
        """Build this item's outcome from the model's answer, metric values, counts and details."""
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
    """What a probe learnt from one part's training items. Subclasses add the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")

    counts: dict[str, int] = {}
    """What was left out on the way, by reason."""

    def chosen(self) -> dict[str, Any]:
        """Return the fitted fields as JSON data, for the run's record."""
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
    """The most items in one call of `measure` or `score`, unless `tokens_per_item` is set."""
    tokens_per_item: int | None = None
    """About how many tokens an item costs. A local model then gets enough to fill its passes."""
    caches_replies = False
    """Whether the cache keeps the model's replies, which are then graded anew in every run."""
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
        """Load the data and set `items`. Open files by `inputs`, which records their hashes."""

    @classmethod
    def options_for(cls, given: Mapping[str, Any]) -> type[Options]:
        """Return the class that validates the `given` options. By default it is `options_type`."""
        return cls.options_type

    def plugins(self) -> list[type]:
        """Return the classes whose code decides the outcomes: the probe's, and any editor's."""
        return [type(self)]

    def cost(self, item: Item[RecordT], model: Model) -> int:
        """Count the candidate answers or sentences to score for one item, to estimate the work."""
        return 1

    def describe_cost(self, model: Model, items: Sequence[Item[RecordT]]) -> str:
        """Say how much the model has to do for these items, for the log."""
        scores = sum(self.cost(item, model) for item in items)
        return f"about {scores:,} answers or sentences to score"

    @property
    def only_generates(self) -> bool:
        """Whether the probe needs no log-probabilities, so that a chat API can run it."""
        return set(self.needs) == {"generation"}

    def decoding(self, model: Model) -> Decoding | None:
        """Return the settings with which the model generates, or None if it is only scored."""
        return Decoding(chat=model.generator.only_chats) if self.only_generates else None

    def open_helpers(self, open_generator: Callable[[str], Generator]) -> None:
        """Load any helper models, such as a judge, by passing their names to `open_generator`."""

    def require_answers(self, replies: Sequence[Reply]) -> None:
        """Raise an error if a model's first replies hold no answer. By default, do nothing."""

    @abstractmethod
    def score(self, model: Model, items: Sequence[Item[RecordT]], fit: Any) -> list[Outcome]:
        """Ask the model these test items, and return one `Outcome` (answer, metrics) for each.

        The items are of one part, whose learnt parameters are `fit`. Keep their order, and let no
        outcome depend on the other items.
        """

    def score_across_parts(
        self, model: Model, items: Sequence[Item[RecordT]], fits: Mapping[str, Any]
    ) -> list[Outcome]:
        """Score items of several subsets (parts), each with the parameters learnt for its own."""
        parts = ((list(own), fits[part]) for part, own in groupby(items, self.part))
        return [
            outcome
            for own, fit in parts
            for outcome in checked_outcomes(self, own, self.score(model, own, fit))
        ]

    def check(self, model: Model) -> None:
        """Raise an error, before any scoring, if this probe cannot be run on the model."""

    def part(self, item: Item[RecordT]) -> str:
        """Name the item's subset, such as its relation. Each learns its own parameters in `fit`."""
        return "all"

    def in_scoring_order(self, items: Sequence[Item[RecordT]]) -> Sequence[Item[RecordT]]:
        """Return the items in the order in which to score them, which by default is unchanged.

        A probe can put items that share text side by side, so that a batch reads that text once.
        """
        return items

    def linked(self, items: Sequence[Item[RecordT]]) -> Sequence[Sequence[Item[RecordT]]]:
        """Return the groups of items that must be scored together. By default there are none.

        `score` then gets one whole set at a time, whatever the processes and the cache.
        """
        return ()

    def training_items(self, part: str) -> Sequence[Item[RecordT]]:
        """Return the held-out items from which `fit` learns the parameters of the subset `part`."""
        return ()

    def measure(self, model: Model, training: Sequence[Item[RecordT]]) -> list[Measurement]:
        """Return the model's raw scores on each training item, as arrays that `fit` learns from."""
        return [np.empty(0) for _ in training]

    def fit(self, model: Model, part: str, measured: Measured[RecordT]) -> Fit:
        """Learn parameters, such as a threshold, from training scores. Read all of `measured`."""
        return Fit()

    def finish(self, outcomes: list[Outcome]) -> tuple[list[Outcome], Fit]:
        """Adjust outcomes once all are in, as by clustering. Also return any parameters chosen."""
        return outcomes, Fit()


def check_declarations(probe: Probe[Any]) -> None:
    """Raise an error if a probe's `metrics` or `items` have the wrong types."""
    metrics = getattr(probe, "metrics", None)
    if not (isinstance(metrics, Sequence) and metrics):
        raise _misuse(probe, "metrics", "be a tuple of at least one Metric")
    for metric in metrics:
        if not (isinstance(metric, Metric) and metric.reducer in REDUCERS):
            raise _misuse(probe, "metrics", f"hold Metrics with a reducer of {', '.join(REDUCERS)}")
    for item in probe.items:
        texts = (item.id, item.group, item.question, item.gold)
        if not all(isinstance(text, str) for text in texts):
            raise _misuse(probe, "items", "have text as their id, group, question and gold")


def checked_fit(probe: Probe[Any], fit: Fit) -> Fit:
    """Return the learnt parameters `fit`, or raise if they are not of the probe's declared type."""
    declared = probe.fit_type.model_fields.keys()
    if not isinstance(fit, Fit) or type(fit).model_fields.keys() != declared:
        raise _misuse(probe, "fit", "return an instance of the class that `fit_type` names")
    return fit


def checked_outcomes(
    probe: Probe[Any], items: Sequence[Item[Any]], returned: Iterable[Outcome]
) -> list[Outcome]:
    """Return `returned` as a list, or raise unless it is one valid outcome per item, in order."""
    outcomes = list(returned or ())
    if [getattr(outcome, "id", None) for outcome in outcomes] != [item.id for item in items]:
        raise _misuse(probe, "score", "return each item's outcome, in their order")
    shares = [m for m in probe.metrics if m.reducer in ("mean", "group_mean") and not m.chance_of]
    for outcome in outcomes:
        if not isinstance(outcome.prediction, str | None):
            rule = "give text or None as the prediction, and then the values"
            raise _misuse(probe, "score", rule)
        try:
            json.dumps([outcome.values, outcome.details], allow_nan=False)
        except (TypeError, ValueError) as error:
            rule = f"give finite numbers, text and lists as values and details ({error})"
            raise _misuse(probe, "score", rule) from error
        for metric in shares:
            value = outcome.values.get(metric.columns[0])
            low = -math.inf if metric.range[0] is None else metric.range[0]
            high = math.inf if metric.range[1] is None else metric.range[1]
            if value is not None and not low - _ROUNDING <= value <= high + _ROUNDING:
                raise _misuse(probe, "score", f"keep {metric.name} in its range, and gave {value}")
    return outcomes


def finished(probe: Probe[Any], outcomes: list[Outcome]) -> tuple[list[Outcome], Fit]:
    """Run the probe's final step on all outcomes, and raise if it returns the wrong types."""
    returned = probe.finish(outcomes)
    if not (isinstance(returned, tuple) and isinstance(returned[-1], Fit)):
        raise _misuse(probe, "finish", "return the outcomes and a Fit")
    return returned


def _misuse(probe: Probe[Any], part: str, rule: str) -> KprobeError:
    """Build the error for a probe whose `part` breaks a rule of the interface."""
    return KprobeError(f"{type(probe).__name__}.{part} must {rule}.")
