"""The four families and the index: weighted means of tasks' skills, each floored at 0."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lm_eval_kprobe.stats.intervals import value_interval
from lm_eval_kprobe.stats.metrics import Estimate, Metric, Outcome, tabulate
from lm_eval_kprobe.stats.reducers import Floats, Labels, linearise
from lm_eval_kprobe.stats.significance import ALPHA, sign_flip_p

TaskWeights = Mapping[str, float]
"""By task. They sum to 1."""

# An untrained model can have this much skill, by copying tokens from its prompt.
_NEGLIGIBLE = 0.05


def evenly(tasks: Sequence[str]) -> TaskWeights:
    return dict.fromkeys(tasks, 1 / len(tasks))


def _tasks(names: str) -> TaskWeights:
    return evenly([f"kprobe_{name}" for name in names.split()])


def _mean_of(*parts: TaskWeights) -> TaskWeights:
    return {task: weight / len(parts) for part in parts for task, weight in part.items()}


FAMILIES = {
    "facts": _tasks("lama_manual lama_mined lama_paraphrased bear counterfact_base"),
    "commonsense": _mean_of(
        _tasks("commonsense_pmi commonsense_lm commonsense_hits"),
        _tasks("cats_ca cats_wsc cats_sm cats_smr cats_swag cats_hellaswag cats_arct1 cats_arct2"),
    ),
    "robustness": _tasks("dual_add dual_del dual_sub dual_swap"),
    "editing": _tasks("counterfact_ike templama"),
}
INDEX = _mean_of(*FAMILIES.values())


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
    tasks: Mapping[str, tuple[Sequence[Metric], Sequence[Outcome]]],
) -> dict[str, Skill]:
    """Return the skill of each task whose metrics and outcomes define one."""
    return {
        task: skill
        for task, (metrics, outcomes) in tasks.items()
        for metric in metrics
        if metric.skill_of and (skill := task_skill(metric, outcomes))
    }


def mean_skill(weights: TaskWeights, skills: Mapping[str, Skill]) -> Estimate:
    """Average the floored skills. An item that several tasks ask errs in all of them at once."""
    parts = [(weight, skills[task]) for task, weight in weights.items()]
    errors = _sum_by_item((skill.items, weight * skill.errors) for weight, skill in parts)
    value = math.fsum(weight * max(0.0, skill.estimate.value) for weight, skill in parts)
    return Estimate(min(1.0, value), float(np.linalg.norm(errors)), len(errors), (0.0, 1.0))


def mean_interval(mean: Estimate) -> tuple[float, float]:
    """Return a mean skill's interval. Its error shrinks towards 1, but not towards the floor."""
    # No error shows if each task is far below chance, but neither does it if a few items all fail.
    if not mean.value and not mean.stderr:
        return value_interval(mean)
    low, high = value_interval(replace(mean, range=(-1.0, 1.0)))
    return max(0.0, low), high


def shows_skill(weights: TaskWeights, skills: Mapping[str, Skill]) -> bool:
    """Tell whether one of the tasks, or their mean, is clearly above chance."""
    lows = [value_interval(skills[task].estimate, ALPHA / len(weights))[0] for task in weights]
    mean = mean_skill(weights, skills)
    # The floor keeps good luck and drops bad luck, which lifts a task at chance by 0.4 errors.
    luck = sum(w * 0.4 * float(np.linalg.norm(skills[t].errors)) for t, w in weights.items())
    is_mean_above = mean.value > _NEGLIGIBLE and mean_interval(mean)[0] > luck
    return is_mean_above or max(lows) > _NEGLIGIBLE


def summary(skills: Mapping[str, Skill]) -> dict[str, Estimate]:
    """Return the families that are whole and, if all are, the index."""
    return {
        name: mean_skill(weights, skills)
        for name, weights in (FAMILIES | {"index": INDEX}).items()
        if weights.keys() <= skills.keys()
    }


def paired_p(weights: TaskWeights, one: Mapping[str, Skill], other: Mapping[str, Skill]) -> float:
    """Test whether two runs differ in mean skill, by swapping them item by item."""
    changes = _sum_by_item(
        (run[task].items, sign * weight * run[task].shares)
        for task, weight in weights.items()
        for sign, run in ((-1, one), (1, other))
    ).round(15)
    return sign_flip_p(changes, float(changes.sum()))


def _sum_by_item(parts: Iterable[tuple[Labels, Floats]]) -> Floats:
    items, values = map(np.concatenate, zip(*parts, strict=True))
    return np.asarray(np.bincount(np.unique(items, return_inverse=True)[1], values), np.float64)
