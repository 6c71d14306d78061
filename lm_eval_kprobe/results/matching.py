"""Chooses the tasks to compare, and refuses runs that were not asked the same."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any

from lm_eval_kprobe.common import KprobeError, suggestion
from lm_eval_kprobe.results.format import TaskRecord
from lm_eval_kprobe.results.store import Run


def matching(patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return the names that equal any of the patterns, or match it as a glob."""
    return [name for name in names if any(name == p or fnmatchcase(name, p) for p in patterns)]


def matching_tasks(patterns: Sequence[str], tasks: Collection[str], source: str) -> list[str]:
    """Return the tasks that any name or glob matches. Raise an error if one matches no task."""
    for pattern in patterns:
        if not matching([pattern], tasks):
            raise KprobeError(
                f"{source} names {pattern!r}, which is not among the tasks to compare. "
                f"{suggestion(pattern, tasks)}"
            )
    return matching(patterns, tasks)


def require_equal_signatures(
    runs: Sequence[Run],
    tasks: Sequence[str],
    signature_of: Callable[[TaskRecord], dict[str, Any]] = TaskRecord.readable_signature,
) -> None:
    """Raise an error listing the differences, if runs used other options, data or items."""
    for one, other in combinations(runs, 2):
        lines = [
            f"\n  {task}: {line}"
            for task in tasks
            if task in one.tasks and task in other.tasks
            for line in _differences(signature_of(one.tasks[task]), signature_of(other.tasks[task]))
        ]
        if lines:
            raise KprobeError(
                f"{one.file} and {other.file} cannot be compared, since their signatures "
                f"differ:{''.join(lines)}\nRepeat one run with the other's options, data and "
                "--limit, or choose the other tasks with --tasks."
            )


def _differences(one: dict[str, Any], other: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield a phrase for each key, at any depth, in which two nested dictionaries differ."""
    for key in one | other:
        if isinstance(one.get(key), dict) and isinstance(other.get(key), dict):
            yield from _differences(one[key], other[key], f"{prefix}{key}.")
        elif (key in one, one.get(key)) != (key in other, other.get(key)):
            first, second = (json.dumps(s[key]) if key in s else "absent" for s in (one, other))
            yield f"{prefix}{key} is {first} in the first and {second} in the second"
