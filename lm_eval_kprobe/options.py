"""The options of probes and editors: their base class, and the types that they share."""

from collections.abc import Sequence
from pathlib import Path
from types import UnionType
from typing import Annotated, Literal, TypeVar, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
)
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from lm_eval_kprobe.data.tables import Layout

T = TypeVar("T")

# Far above any useful weight or step, and far below where arithmetic overflows.
_LARGEST_SIZE = 1_000_000


def expecting(description: str) -> WrapValidator:
    """Return a validator that replaces any error of an option with "should be DESCRIPTION"."""

    def validate_with_plain_message(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError as error:
            raise ValueError(f"should be {description}") from error

    return WrapValidator(validate_with_plain_message)


def unset_if(default: object) -> AfterValidator:
    """Return a validator that turns `default` into None, so that a run does not record it."""
    return AfterValidator(lambda value: None if value == default else value)


Positive = Annotated[int, Field(gt=0, strict=True)]
Size = Annotated[float, Field(gt=0, le=_LARGEST_SIZE)]
HowMany = Annotated[Positive | Literal["all"], expecting('a positive number or "all"')]


def first(items: Sequence[T], how_many: int | Literal["all"]) -> Sequence[T]:
    """Return the first `how_many` items, or every item if `how_many` is "all"."""
    return items if how_many == "all" else items[:how_many]


def _type_allows_path(kind: object) -> bool:
    is_choice = get_origin(kind) in (Annotated, Union, UnionType)
    return any(map(_type_allows_path, get_args(kind))) if is_choice else kind is Path


class Options(BaseModel):
    """The base class of a probe's or editor's options. Each field is one that users may set."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    scorer: Literal["auto", "unpruned", "harness"] = "auto"
    chat: Annotated[StrictBool | None, unset_if(False)] = None

    @property
    def prunes(self) -> bool:
        """Whether to stop scoring answers as soon as they can no longer rank high."""
        return self.scorer == "auto"

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_empty_string(cls, value: object, info: ValidationInfo) -> object:
        # An empty path would name the current folder.
        if value == "" and cls.model_fields[info.field_name or ""].default != "":
            raise ValueError("should have a value or be left out")
        return value

    @classmethod
    def names(cls) -> set[str]:
        """Return the names of the options, as users write them."""
        return {field.alias or name for name, field in cls.model_fields.items()}

    @classmethod
    def file_names(cls) -> set[str]:
        """Return the names of the options that take a file: those whose type allows `Path`."""
        kinds = {field.alias or name: field.annotation for name, field in cls.model_fields.items()}
        return {name for name, kind in kinds.items() if _type_allows_path(kind)}


class FileOptions(Options):
    """How the user's file of facts, edits, triples, choices or pairs is laid out."""

    columns: Annotated[
        dict[str, str | list[str] | None] | None,
        expecting('a mapping such as {"subject": "Drug"}'),
    ] = None
    separator: str | None = None
    max_bad_records: Annotated[int, Field(ge=0, strict=True)] | None = None

    def layout(self) -> Layout:
        """Return `columns`, `separator` and `max_bad_records` as a `Layout`, for file readers."""
        return Layout(self.columns or {}, self.separator, self.max_bad_records or 0)
