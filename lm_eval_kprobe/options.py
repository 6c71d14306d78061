"""The options of probes and editors: their base class, and the types that they share."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar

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
    """Give an option with several allowed forms one error message that names them all."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError as error:
            raise ValueError(f"should be {description}") from error

    return WrapValidator(validate)


Positive = Annotated[int, Field(gt=0, strict=True)]
Size = Annotated[float, Field(gt=0, le=_LARGEST_SIZE)]
HowMany = Annotated[Positive | Literal["all"], expecting('a positive number or "all"')]


def first(items: Sequence[T], how_many: int | Literal["all"]) -> Sequence[T]:
    return items if how_many == "all" else items[:how_many]


class Options(BaseModel):
    """What users may change. Each field is an option, and one name has one meaning everywhere."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    scorer: Literal["auto", "unpruned", "harness"] = "auto"
    # False is stored as None, so that it leaves the signature as it is without the option.
    chat: Annotated[StrictBool | None, AfterValidator(lambda chat: chat or None)] = None

    @property
    def prunes(self) -> bool:
        """Whether a model may leave out the scores that cannot change a result."""
        return self.scorer == "auto"

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_blank_names(cls, value: object, info: ValidationInfo) -> object:
        # An empty path would name the current folder.
        if value == "" and cls.model_fields[info.field_name or ""].default != "":
            raise ValueError("should be left out, or hold something")
        return value

    @classmethod
    def names(cls) -> set[str]:
        """Return the options as users write them."""
        return {field.alias or name for name, field in cls.model_fields.items()}


class FileOptions(Options):
    """How the user's file of facts, edits, triples, choices or pairs is laid out."""

    columns: Annotated[
        dict[str, str | list[str] | None] | None,
        expecting('a mapping such as {"subject": "Drug"}'),
    ] = None
    separator: str | None = None
    max_bad_records: Annotated[int, Field(ge=0, strict=True)] | None = None

    def layout(self) -> Layout:
        return Layout(self.columns or {}, self.separator, self.max_bad_records or 0)
