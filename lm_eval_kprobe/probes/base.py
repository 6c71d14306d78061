"""The interface between a method of probing and the code that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    WrapValidator,
)
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from lm_eval_kprobe.models.base import ModelKind, Scorer
from lm_eval_kprobe.stats.metrics import Metric
from lm_eval_kprobe.stats.outcome import Outcome

RecordT = TypeVar("RecordT")


def expecting(description: str) -> WrapValidator:
    """Give an option with several allowed forms one error message that names them all."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError as error:
            raise ValueError(f"should be {description}") from error

    return WrapValidator(validate)


Positive = Annotated[int, Field(gt=0, strict=True)]
HowMany = Annotated[Positive | Literal["all"], expecting('a positive number or "all"')]


def first(items: Sequence[RecordT], how_many: int | Literal["all"]) -> Sequence[RecordT]:
    return items if how_many == "all" else items[:how_many]


class Setup(BaseModel):
    """What a task's YAML fixes for good. No option can change it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    data: Literal["published", "mini"] = "published"


class Options(BaseModel):
    """What users may change. One name has one meaning in all probes."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    scorer: Literal["auto", "harness"] = "auto"
    # False is stored as None, so that it leaves the signature as it is without the option.
    chat: Annotated[StrictBool | None, AfterValidator(lambda chat: chat or None)] = None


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


@dataclass(frozen=True)
class Fit:
    """What was chosen for one part of a task, as JSON data. It is kept in the results file."""

    chosen: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)


class Probe(ABC, Generic[RecordT]):
    """A method of probing, built as `Probe(setup, options, inputs)`.

    Building one reads all its data and loads its helper models. Its items fall into parts. A run
    measures each part's training items, fits the part, scores its test items, and lets `finish`
    see all outcomes. Processes share the measuring and the scoring, and the cache keeps both.
    """

    setup_type: ClassVar[type[Setup]] = Setup
    options_type: ClassVar[type[Options]] = Options
    batch_size: ClassVar[int] = 256
    """The most items in one call of `measure` or `score`."""

    items: Sequence[Item[RecordT]]
    """In the order in which `--limit` takes them."""
    metrics: Sequence[Metric]
    counts: Mapping[str, int] = MappingProxyType({})
    """What was left out of the data, whatever the model."""

    @abstractmethod
    def cost(self, item: Item[RecordT], kind: ModelKind) -> int:
        """Count the answers and sentences that one item has scored."""

    @abstractmethod
    def score(self, scorer: Scorer, items: Sequence[Item[RecordT]], fit: Fit) -> list[Outcome]:
        """Give each of one part's items its outcome, which must not depend on the other items."""

    def check(self, scorer: Scorer) -> None:
        """Refuse a model that this probe cannot run, before any task of the run is scored."""

    def part(self, item: Item[RecordT]) -> str:
        return "all"

    def training_items(self, part: str) -> Sequence[Item[RecordT]]:
        return ()

    def measure(self, scorer: Scorer, training: Sequence[Item[RecordT]]) -> list[Measurement]:
        """Ask the model what `fit` needs to know of each of some of one part's training items."""
        return [np.empty(0) for _ in training]

    def fit(self, scorer: Scorer, part: str, measured: Measured[RecordT]) -> Fit:
        """Choose from the measurements alone, reading them all. Every process does this alike."""
        return Fit()

    def finish(self, outcomes: list[Outcome]) -> tuple[list[Outcome], Fit]:
        """Add what depends on all tested items together."""
        return outcomes, Fit()
