"""Puts the four families and the index into the harness's table of groups.

The harness can only take plain means of a group's tasks, as if they were independent. It offers no
hook for anything else, so its `Group.aggregate` is wrapped. Other groups pass through untouched.
"""

import math
from typing import Any

from lm_eval.api.group import Group

from lm_eval_kprobe.results.store import as_reported
from lm_eval_kprobe.stats.index import FAMILIES, skills_by_task, summary
from lm_eval_kprobe.stats.metrics import SKILL, Estimate

_SUITE = "kprobe"
_ROWS = {_SUITE: "index", **{f"{_SUITE}::{family}": family for family in FAMILIES}}
_UNDEFINED = Estimate(math.nan, math.nan, 0)


def fill_in_the_index() -> None:
    plain = Group.aggregate

    def aggregate(group: Group, rows: dict[str, Any]) -> Any:
        if group.name not in _ROWS:
            return plain(group, rows)
        rows[group.name] = {"name": group.name, "alias": group.alias or group.name}
        # The suite comes after its subgroups, and is the only one that holds all of their tasks.
        if group.name == _SUITE:
            results = [task.result for task in group.get_all_tasks()]
            found = summary(
                skills_by_task({r.task: (r.record.metrics, r.outcomes) for r in results})
            )
            for name, part in _ROWS.items():
                skill = found.get(part, _UNDEFINED)
                cells = {f"{key},none": cell for key, cell in as_reported({SKILL: skill}).items()}
                rows[name] |= cells | {"sample_len": skill.items}
        return rows[group.name]

    Group.aggregate = aggregate
