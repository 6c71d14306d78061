"""The `split` column of a user's file."""

from collections.abc import Mapping
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator

from lm_eval_kprobe.common import KprobeError

_SPELLINGS = {
    "training": "train",
    "testing": "test",
    "val": "dev",
    "valid": "dev",
    "validation": "dev",
}


def _standard(value: object) -> object:
    if not isinstance(value, str):
        return value
    name = value.strip().casefold()
    return _SPELLINGS.get(name, name) or None


SplitName = Literal["train", "dev", "test"]
SplitField = Annotated[SplitName | None, BeforeValidator(_standard)]


def split_named(name: str) -> SplitName | None:
    """Return the split that a file's name stands for, if any."""
    return next((split for split in get_args(SplitName) if split == _standard(name)), None)


def uses_splits(places: Mapping[SplitName | None, str]) -> bool:
    """Tell whether records name their splits, given the place where each split is first found.

    Either all must, with some to test, or none.
    """
    if not any(places):
        return False
    if None in places:
        raise KprobeError(f"{places[None]}: field 'split' is empty; expected train, dev or test.")
    if "test" not in places:
        first = next(iter(places.values()))
        raise KprobeError(f"{first}: no record has the split 'test'. Mark those to test.")
    return True
