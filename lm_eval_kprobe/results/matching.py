"""Chooses the tasks to compare, and refuses runs that were not asked the same."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from lm_eval_kprobe.common import KprobeError, suggestion
from lm_eval_kprobe.results.store import Run


def matching(patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return the names that equal any of the patterns, or match it as a glob."""
    return [name for name in names if any(name == p or fnmatchcase(name, p) for p in patterns)]


def matching_tasks(patterns: Sequence[str], tasks: Collection[str], source: str) -> list[str]:
    """Return the tasks that any name or glob matches. One that matches nothing is a mistake."""
    for pattern in patterns:
        if not matching([pattern], tasks):
            raise KprobeError(
                f"{source} names {pattern!r}, which is not among the tasks to compare. "
                f"{suggestion(pattern, tasks)}"
            )
    return matching(patterns, tasks)


def require_equal_signatures(
    runs: Sequence[Run], tasks: Sequence[str], free_options: Collection[str] = ()
) -> None:
    """Check each run against the first that has the same task. They may differ in free options."""
    for number, run in enumerate(runs):
        for earlier in runs[:number]:
            lines = [
                f"\n  {task}: {difference}"
                for task in tasks
                if task in earlier.tasks and task in run.tasks
                for difference in _differences(
                    _signature_as_shown(earlier, task, free_options),
                    _signature_as_shown(run, task, free_options),
                )
            ]
            if lines:
                raise KprobeError(
                    f"{earlier.file} and {run.file} cannot be compared, since their signatures "
                    f"differ:{''.join(lines)}\nRepeat one run with the other's options, data and "
                    "--limit, or choose the other tasks with --tasks."
                )


def _signature_as_shown(run: Run, task: str, free_options: Collection[str]) -> dict[str, Any]:
    record = run.tasks[task]
    # A hash alone would not tell the user that one of the runs had a --limit.
    items = f"{record.tested:,} with hash {record.signature.items}"
    return record.signature.model_dump(exclude={"options": set(free_options)}) | {"items": items}


def _differences(one: dict[str, Any], other: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key in one | other:
        if isinstance(one.get(key), dict) and isinstance(other.get(key), dict):
            yield from _differences(one[key], other[key], f"{prefix}{key}.")
        elif (key in one, one.get(key)) != (key in other, other.get(key)):
            first, second = (json.dumps(s[key]) if key in s else "absent" for s in (one, other))
            yield f"{prefix}{key} is {first} in the first and {second} in the second"
