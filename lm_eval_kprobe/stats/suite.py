"""Suites, and their families and index: weighted means of tasks' skills, each floored at 0."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, Self

import numpy as np
import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from lm_eval_kprobe.common import KprobeError, shipped_folder, suggestion
from lm_eval_kprobe.data.parsing import validated
from lm_eval_kprobe.stats.intervals import ALPHA, value_interval
from lm_eval_kprobe.stats.metrics import Estimate, Metric, Outcome, tabulate, with_skill
from lm_eval_kprobe.stats.paired import sign_flip_p
from lm_eval_kprobe.stats.reducers import Floats, Labels, linearise

TaskWeights = Mapping[str, float]
"""Weights that sum to 1, by member: a task, or "TASK/METRIC" for its skill in another metric."""

# An untrained model can have this much skill, by copying tokens from its prompt.
_NEGLIGIBLE = 0.05


def _list_as_equal_weights(members: object) -> object:
    """Turn a task name or a list of them into {name: 1}. Return any other value unchanged."""
    listed = [members] if isinstance(members, str) else members
    return dict.fromkeys(map(str, listed), 1) if isinstance(listed, list) else members


_Weight = Annotated[float, Field(gt=0)]
_Family = Annotated[
    dict[str, _Weight], Field(min_length=1), BeforeValidator(_list_as_equal_weights)
]


class _SuiteYaml(BaseModel):
    """What a suite's YAML holds under `metadata.suite`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    families: Annotated[dict[str, _Family], Field(min_length=1)]
    weights: dict[str, _Weight] = {}
    tolerances: dict[str, Annotated[float, Field(ge=0, lt=1)]] = {}


class Suite(BaseModel, frozen=True):
    """A list of tasks, and how their skills add up to families and an index."""

    name: str
    version: str
    tasks: list[str]
    families: dict[str, TaskWeights]
    index: TaskWeights
    tolerances: dict[str, float]
    """By task, how far `kprobe check` lets the headline metric drop unless it is told otherwise."""

    @classmethod
    def from_yaml(cls, group: Mapping[str, Any]) -> Self:
        """Read the suite from a group's YAML, which has it under `metadata.suite`."""
        _require_layout(group)
        name, tasks = str(group["group"]), _listed_tasks(group["task"])
        place = f"The suite {name}: under metadata.suite,"
        given = validated(_SuiteYaml, group["metadata"]["suite"], place)
        if "index" in given.families:
            raise KprobeError(f"The suite {name} has a family called index. Give it another name.")
        members = [member for family in given.families.values() for member in family]
        _require_among(tasks, "tasks", name, [*map(task_of_member, members), *given.tolerances])
        _require_among(given.families, "families", name, given.weights)
        families = {family: _normalised(own) for family, own in given.families.items()}
        index = dict.fromkeys(members, 0.0)
        for family, share in _normalised(dict.fromkeys(families, 1.0) | given.weights).items():
            for member, weight in families[family].items():
                index[member] += share * weight
        return cls(
            name=name,
            version=str(group["metadata"].get("version", 1)),
            tasks=tasks,
            families=families,
            index=index,
            tolerances=given.tolerances,
        )

    def check_metrics(self, task: str, metrics: Sequence[Metric]) -> None:
        """Raise if the suite names a metric of `task` that is unknown or has no chance level."""
        by_member = {f"{task}/{metric.name}": metric for metric in metrics}
        named = [member for member in self.index if member.startswith(f"{task}/")]
        _require_among(by_member, "metrics", self.name, named)
        for member in named:
            if by_member[member].chance is None or by_member[member].best is None:
                raise KprobeError(
                    f"The suite {self.name} names {member}, which has no chance level or no best "
                    "value, and so no skill. Choose another metric."
                )

    def summary(self, skills: Mapping[str, "Skill"]) -> dict[str, Estimate]:
        """Return the mean score of each task family and of the suite, if all their tasks ran."""
        return {
            name: mean_skill(weights, skills)
            for name, weights in (self.families | {"index": self.index}).items()
            if weights.keys() <= skills.keys()
        }


def is_suite(config: Mapping[str, Any]) -> bool:
    """Tell whether a YAML defines a suite, and not a task or a plain group."""
    return isinstance(config.get("metadata"), Mapping) and "suite" in config["metadata"]


@cache
def shipped_suites() -> list[Suite]:
    """Return the suites that come with the package."""
    files = sorted(shipped_folder("tasks").glob("*.yaml"))
    return [Suite.from_yaml(yaml.safe_load(file.read_bytes())) for file in files]


def shipped_suite_of(task: str) -> Suite | None:
    """Return the shipped suite that has a task, if any does."""
    return next((suite for suite in shipped_suites() if task in suite.tasks), None)


def task_of_member(member: str) -> str:
    """Return the TASK of a name that is written as "TASK" or "TASK/METRIC"."""
    return member.partition("/")[0]


def _require_layout(group: Mapping[str, Any]) -> None:
    """Refuse a suite's YAML in which a part is missing, or stands where it would be ignored."""
    name = f"The suite {group['group']}" if "group" in group else "A suite"
    metadata = group["metadata"] if is_suite(group) else {"suite": None}
    if not ("group" in group and isinstance(group.get("task"), list) and metadata["suite"]):
        raise KprobeError(
            f"{name} needs its name as `group`, a list of tasks as `task`, and its `families` "
            "indented under `suite`, which is indented under `metadata`."
        )
    for key in _SuiteYaml.model_fields:
        if key in group or key in metadata:
            raise KprobeError(f"{name} has `{key}` in the wrong place. Indent it under `suite`.")


def _listed_tasks(entries: Iterable[Any]) -> list[str]:
    """Return the tasks that a group lists, with those of its subgroups."""
    tasks = []
    for entry in entries:
        if not isinstance(entry, Mapping):
            tasks.append(str(entry))
        elif "group" in entry:
            tasks += _listed_tasks(entry.get("task") or [])
        else:
            raise KprobeError(
                f"A suite lists its tasks by name alone, and not as {entry}. To give a task "
                "options, write a task YAML for it, beside the suite's."
            )
    return tasks


def _require_among(known: Collection[str], kind: str, suite: str, names: Iterable[str]) -> None:
    """Raise an error if one of `names` is not in `known`, the suite's `kind` (such as tasks)."""
    for name in names:
        if name not in known:
            raise KprobeError(
                f"The suite {suite} names {name!r}, which is not among its {kind}. "
                f"{suggestion(name, known)}"
            )


def _normalised(weights: Mapping[str, float]) -> TaskWeights:
    """Scale weights so that they sum to 1."""
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


@dataclass(frozen=True)
class Skill:
    """One task's skill, with each item's part in it once it is floored."""

    estimate: Estimate
    items: Labels
    """Equal for the same item in any task or run."""
    shares: Floats
    """They sum to the floored value."""
    errors: Floats
    """Their squares sum to its variance."""


def task_skill(metric: Metric, outcomes: Sequence[Outcome]) -> Skill | None:
    """Compute a task's chance-corrected score and its per-item terms, or None if undefined."""
    table = tabulate(metric, outcomes)
    rows = table.counted_rows()
    found = linearise(metric.reducer, table.take(rows))
    if found is None or math.isnan(found.value):
        return None
    estimate = Estimate(found.value, found.stderr(), len(rows), found.range)
    # Tasks share facts, triples and cases. Numbered items of different files differ in question.
    items = np.array([hash((outcomes[row].id, outcomes[row].question)) for row in rows])
    # Another sample could lift a task that is just below chance, but not one that is far below.
    if value_interval(estimate)[1] < 0 or np.isnan(found.terms).any():
        return Skill(estimate, items, np.zeros(len(rows)), np.zeros(len(rows)))
    offset = (max(0.0, found.value) - found.weights @ found.terms) / found.weights.sum()
    return Skill(estimate, items, found.weights * (found.terms + offset), found.errors())


def skills_by_task(
    tasks: Mapping[str, tuple[Sequence[Metric], Sequence[Outcome]]], members: Collection[str]
) -> dict[str, Skill]:
    """Return each task's chance-corrected score, plus any "TASK/METRIC" named in `members`."""
    skills = {}
    for task, (metrics, outcomes) in tasks.items():
        for metric in metrics:
            member = task if metric.skill_of else f"{task}/{metric.name}"
            if member in members and not metric.skill_of:
                metric = with_skill([replace(metric, headline=True)])[-1]
            if metric.skill_of and (skill := task_skill(metric, outcomes)):
                skills[member] = skill
    return skills


def mean_skill(weights: TaskWeights, skills: Mapping[str, Skill]) -> Estimate:
    """Return the weighted mean of tasks' chance-corrected scores, each floored at 0.

    Its standard error allows for items that occur in more than one task.
    """
    parts = [(weight, skills[task]) for task, weight in weights.items()]
    errors = _sum_by_item((skill.items, weight * skill.errors) for weight, skill in parts)
    value = math.fsum(weight * max(0.0, skill.estimate.value) for weight, skill in parts)
    return Estimate(min(1.0, value), float(np.linalg.norm(errors)), len(errors), (0.0, 1.0))


def mean_interval(mean: Estimate) -> tuple[float, float]:
    """Return the 95% confidence interval of a suite's or task family's score, within 0 and 1."""
    # No error shows if each task is far below chance, but neither does it if a few items all fail.
    if not mean.value and not mean.stderr:
        return value_interval(mean)
    low, high = value_interval(replace(mean, range=(-1.0, 1.0)))
    return max(0.0, low), high


def shows_skill(weights: TaskWeights, skills: Mapping[str, Skill]) -> bool:
    """Tell whether a model is clearly above chance, on any one task or on their weighted mean."""
    lows = [value_interval(skills[task].estimate, ALPHA / len(weights))[0] for task in weights]
    mean = mean_skill(weights, skills)
    # The floor keeps good luck and drops bad luck, which lifts a task at chance by 0.4 errors.
    luck = sum(w * 0.4 * float(np.linalg.norm(skills[t].errors)) for t, w in weights.items())
    is_mean_above = mean.value > _NEGLIGIBLE and mean_interval(mean)[0] > luck
    return is_mean_above or max(lows) > _NEGLIGIBLE


def paired_p(weights: TaskWeights, one: Mapping[str, Skill], other: Mapping[str, Skill]) -> float:
    """Return the paired permutation test's p-value for two runs' difference in overall score."""
    changes = _sum_by_item(
        (run[task].items, sign * weight * run[task].shares)
        for task, weight in weights.items()
        for sign, run in ((-1, one), (1, other))
    ).round(15)
    return sign_flip_p(changes, float(changes.sum()))


def _sum_by_item(parts: Iterable[tuple[Labels, Floats]]) -> Floats:
    """Given pairs of item labels and values, return the sum of the values for each item."""
    items, values = map(np.concatenate, zip(*parts, strict=True))
    return np.asarray(np.bincount(np.unique(items, return_inverse=True)[1], values), np.float64)
