"""The `split` column of a user's file."""

from collections.abc import Sequence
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


def uses_splits(placed: Sequence[tuple[str, SplitName | None]]) -> bool:
    """Tell whether records name their splits. Either all must, with some to test, or none."""
    if not any(split for _, split in placed):
        return False
    for place, split in placed:
        if not split:
            raise KprobeError(f"{place}: field 'split' is empty; expected train, dev or test.")
    if all(split != "test" for _, split in placed):
        raise KprobeError(f"{placed[0][0]}: no record has the split 'test'. Mark those to test.")
    return True
