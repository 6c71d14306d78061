"""Makes the harness treat a group that is a suite as one: its table gets the families and index.

The harness can only take plain means of a group's tasks, as if they were independent, and offers no
hook for anything else. So its `Group.add` is wrapped. Other groups pass through untouched.
"""

import math
from dataclasses import replace
from typing import Any

from lm_eval.api.group import Group
from lm_eval.config.group import AggMetricConfig

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.results.result import Results, table_row
from lm_eval_kprobe.stats.metrics import SKILL, Estimate
from lm_eval_kprobe.stats.suite import Suite, TaskWeights, is_suite, mean_skill

_UNDEFINED = Estimate(math.nan, math.nan, 0)


def recognise_suites() -> None:
    """Patch lm-eval's groups, so that a suite's table shows overall and task-family scores."""
    add = Group.add

    def add_member(group: Group, member: Any) -> None:
        """Replace `Group.add`: add the member and, in a suite, set up the rows of mean scores."""
        add(group, member)
        if not is_suite(config := group.to_dict()):
            return
        suite = Suite.from_yaml(config)
        for task in group.get_all_tasks():
            if task.task_name not in suite.tasks or not hasattr(task, "definition"):
                raise KprobeError(
                    f"The suite {suite.name} cannot hold {task.task_name}. "
                    "List only kprobe tasks, each by its name."
                )
            task.definition = replace(task.definition, suite=suite)
        _show_mean_skill(group, group, suite.index)
        for family, weights in suite.families.items():
            if (name := f"{suite.name}::{family}") not in group:
                add(group, Group(name, family, metadata={"version": suite.version}))
            _show_mean_skill(group.get(name), group, weights)

    Group.add = add_member


def _show_mean_skill(row: Group, suite: Group, weights: TaskWeights) -> None:
    """Make a row of lm-eval's table show the weighted mean of tasks' chance-corrected scores."""

    def compute_mean_score_row(_: object) -> dict[str, Any]:
        skills = Results(task.result for task in suite.get_all_tasks()).skills(weights)
        mean = mean_skill(weights, skills) if weights.keys() <= skills.keys() else _UNDEFINED
        names = {"name": row.name, "alias": row.alias or row.name, "sample_len": mean.items}
        return names | table_row({SKILL: mean})

    row.aggregate_metric_list, row.aggregate = [AggMetricConfig(SKILL)], compute_mean_score_row
