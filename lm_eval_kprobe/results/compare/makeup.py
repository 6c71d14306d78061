"""Compares what two models are made of: config, tokenizer, chat template, end tokens and so on."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from more_itertools import map_reduce

Makeup = Mapping[str, Mapping[str, Any]]
"""A model's settings, by part and then by key. A part that cannot be seen is left out."""

_NAMED_WITHOUT_SETTINGS = ("adapter", "chat template")
_KEYS_NAMED = 3
_LONGEST_VALUE = 15


@dataclass(frozen=True)
class MakeupChange:
    """One setting in which the two models differ. The fields are those of the JSON output."""

    part: str
    key: str
    baseline: Any
    candidate: Any


def makeup_changes(baseline: Makeup, candidate: Makeup) -> list[MakeupChange]:
    """List the settings that differ, among the parts that can be seen on both sides."""
    return [
        MakeupChange(part, key, before.get(key), after.get(key))
        for part, before in baseline.items()
        if (after := candidate.get(part)) is not None
        for key in {**before, **after}
        if before.get(key) != after.get(key)
    ]


def describe_changes(changes: Sequence[MakeupChange]) -> str:
    """Name each part that differs, with its first few settings: "config (n_layer: 6 to 12)"."""
    parts = []
    for part, own in map_reduce(changes, lambda change: change.part).items():
        details = [phrase for change in own if (phrase := _describe_values(change))]
        if part in _NAMED_WITHOUT_SETTINGS or not details:
            parts.append(part)
        else:
            more = ["and more"] if details[_KEYS_NAMED:] else []
            parts.append(f"{part} ({', '.join(details[:_KEYS_NAMED] + more)})")
    return "; ".join(parts)


def _describe_values(change: MakeupChange) -> str | None:
    """Write a change as "KEY: OLD to NEW". Return None if a value is too long, as a hash is."""
    values = change.baseline, change.candidate
    if any(isinstance(value, str) and len(value) > _LONGEST_VALUE for value in values):
        return None
    before, after = (json.dumps(value, ensure_ascii=False) for value in values)
    return f"{change.key}: {before} to {after}"
