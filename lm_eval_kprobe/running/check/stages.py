"""Plans a staged check: which items come first, how many, and when a task may stop."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from more_itertools import map_reduce

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.data.ordering import GroupedT, hash_order
from lm_eval_kprobe.probes.base import Item
from lm_eval_kprobe.results.compare.evidence import Evidence
from lm_eval_kprobe.results.compare.gate import Finding, Verdict, judge, overall
from lm_eval_kprobe.results.compare.policy import TaskRules, with_tolerance
from lm_eval_kprobe.running.plan import LoadedTask, Plan
from lm_eval_kprobe.stats.metrics import Metric, headline
from lm_eval_kprobe.stats.sequential import Stage, doubling_stages

USUAL_TOLERANCE = 0.03
"""For a headline metric to which neither the policy nor the task's suite gives one."""
_LARGEST_TOLERANCE = 0.2
# Equal models that disagree on 5% of n items pass a tolerance of this / sqrt(n) 99 times in 100.
_DECIDABLE = 1.3
# They pass about half the time on this / tolerance items, so an earlier stage would be wasted.
_FIRST_STAGE = 8
_FEWEST_ITEMS = 32
_FEWEST_TO_FIT = 5


@dataclass(frozen=True)
class StagedPlan(Plan):
    """A task's plan in a check, with its rules and stages. The items are in the order of those."""

    rules: TaskRules
    stages: list[Stage]
    notes: list[str]

    @cached_property
    def training(self) -> dict[str, Sequence[Item[Any]]]:
        """The training items by relation. A prompt ensemble gets only a few, for speed."""
        whole = Plan(self.task, self.items).training
        if not self.task.probe.shares_fit:
            return whole
        most = items_to_fit_on(self.stages[0].items, len({item.group for item in self.items}))
        return {part: items[:most] for part, items in whole.items()}


def plan_task(
    task: LoadedTask, items: Sequence[Item[Any]], rules: TaskRules, seed: int
) -> StagedPlan:
    """Build a task's `StagedPlan`: its default tolerance, shuffled items and stage sizes."""
    name, metrics = task.definition.name, task.probe.metrics
    lead = headline(metrics) or metrics[0]
    notes = []
    if lead.headline and rules[lead.name, None].tolerance is None:
        tolerances = suite.tolerances if (suite := task.definition.suite) else {}
        usual = tolerances.get(name, USUAL_TOLERANCE)
        tolerance = default_tolerance(usual, lead, [item.group for item in items])
        rules = with_tolerance(rules, lead.name, tolerance)
        if name in tolerances and tolerance > usual:
            notes.append(
                f"{name} has too few items to decide its suite's tolerance of {usual:g}, so it was "
                f"widened to {tolerance:g}."
            )
    if len(items) < len(task.probe.items):
        notes.append(
            f"The stored baseline has only {len(items):,} of the {len(task.probe.items):,} items "
            f"of {name}."
        )
    gated = {metric for (metric, _), rule in rules.items() if rule.given()}
    if all(can_be_sampled(metric, lead) for metric in metrics if metric.name in gated):
        stages = plan_stages(rules, len(items))
    else:
        stages = [Stage(len(items), len(items))]
    return StagedPlan(task, mixed_order(items, lead, seed), rules, stages, notes)


def _weighs_relations_alike(metric: Metric) -> bool:
    """Tell whether a metric gives each relation the same weight, however many items it has."""
    return metric.reducer in ("group_mean", "gold_mean")


def mixed_order(items: Sequence[GroupedT], metric: Metric, seed: int) -> list[GroupedT]:
    """Shuffle items so that any first N of them are a stratified sample of the relations."""
    places = {}
    for relation, members in map_reduce(items, lambda item: item.group).items():
        start = int(digest([seed, relation]), 16) / 16**16
        pace = 1 if _weighs_relations_alike(metric) else len(members)
        for rank, item in enumerate(hash_order(members, lambda item: f"{seed}/{item.id}")):
            places[item.id] = (start + rank) / pace
    return sorted(items, key=lambda item: places[item.id])


def default_tolerance(usual: float, metric: Metric, relations: Sequence[str]) -> float:
    """Return the `usual` tolerance, or a larger one if the task has too few items to decide it.

    `relations` holds each item's relation. A macro average over uneven ones counts as fewer items.
    """
    items, sizes = float(len(relations)), Counter(relations).values()
    if _weighs_relations_alike(metric):
        items = len(sizes) ** 2 / sum(1 / size for size in sizes)
    decidable = math.ceil(100 * _DECIDABLE / math.sqrt(items)) / 100
    return max(usual, min(decidable, _LARGEST_TOLERANCE))


def plan_stages(rules: TaskRules, total: int) -> list[Stage]:
    """Divide a task's items into stages. The tighter the tolerance, the larger the first."""
    tolerances = [rule.tolerance for rule in rules.values() if rule.tolerance is not None]
    smallest = min(tolerances, default=math.inf)
    first = math.ceil(_FIRST_STAGE / smallest) if smallest * total > _FIRST_STAGE else total
    return doubling_stages(max(first, _FEWEST_ITEMS), total)


def can_be_sampled(metric: Metric, lead: Metric) -> bool:
    """Tell whether a sample stratified for the main metric, `lead`, also estimates `metric`."""
    if metric.reducer == "gold_mean":  # a sample lacks most of the rare answers
        return False
    return _weighs_relations_alike(metric) or not _weighs_relations_alike(lead)


def items_to_fit_on(first_stage: int, parts: int) -> int:
    """Return how many training facts per relation a check uses to learn prompt weights.

    It is the first sample's size over the number of relations. Both models use the same weights, so
    a few facts make a fair comparison.
    """
    return max(_FEWEST_TO_FIT, first_stage // parts)


def settle(
    plans: Mapping[str, Sequence[Stage]],
    weigh: Callable[[Mapping[str, Stage]], Mapping[str, Sequence[Evidence]]],
) -> tuple[Verdict, dict[str, Stage]]:
    """Enlarge each task's sample until it passes or fails. Return the verdict and final sizes.

    `weigh` scores the given tasks up to the given sizes, and returns their metrics' differences.
    """
    ahead = {task: iter(stages) for task, stages in plans.items()}
    reached: dict[str, Stage] = {}
    evidence: dict[str, Sequence[Evidence]] = {}
    undecided = list(plans)
    while wanted := {task: stage for task in undecided if (stage := next(ahead[task], None))}:
        reached |= wanted
        evidence |= weigh(wanted)
        # All tasks are judged anew, since Holm's correction ties each to the others.
        findings = judge(evidence)
        undecided = [task for task in evidence if _needs_more_items(evidence[task], findings[task])]
    return overall(chain(*findings.values())), reached


def _needs_more_items(evidence: Sequence[Evidence], findings: Sequence[Finding]) -> bool:
    """Tell whether a task has not failed, and has an inconclusive metric that more items help."""
    # No number of items removes an obstacle, such as a rule on a metric that one run lacks.
    return overall(findings) != "fail" and any(
        finding.verdict == "inconclusive" and not found.obstacle
        for found, finding in zip(evidence, findings, strict=True)
    )
