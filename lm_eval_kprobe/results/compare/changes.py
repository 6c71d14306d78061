"""Where a task's result moved: by relation, and item by item."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from lm_eval_kprobe.data.ordering import grouped, hash_order
from lm_eval_kprobe.stats.metrics import Metric, applies_to, estimate
from lm_eval_kprobe.stats.outcome import Outcome

Pair = tuple[Outcome, Outcome]
"""The baseline's outcome of an item, and the candidate's."""


@dataclass(frozen=True)
class RelationChange:
    relation: str
    paired: int
    baseline: float
    candidate: float
    difference: float


@dataclass(frozen=True)
class Answer:
    prediction: str | None
    credit: float


@dataclass(frozen=True)
class ItemChange:
    id: str
    question: str
    gold: str
    baseline: Answer
    candidate: Answer


@dataclass(frozen=True)
class Changes:
    """The fields are those of the JSON output."""

    metric: str
    relations: list[RelationChange]
    """Those that moved, the furthest first."""
    lost: int
    gained: int
    lost_examples: list[ItemChange]
    gained_examples: list[ItemChange]


def credit(metric: Metric, outcome: Outcome) -> float:
    """Return one item's own score, by which it counts as lost, gained or wrong."""
    if metric.reducer in ("auc", "f1"):
        # These have no value for a single item, but its verdict is right or wrong.
        return float(outcome.prediction == outcome.gold)
    return fmean(outcome.values[name] for name in metric.columns if name in outcome.values)


def scored_pairs(
    metric: Metric, baseline: Sequence[Outcome], candidate: Sequence[Outcome]
) -> list[Pair]:
    return [
        (before, after)
        for before, after in zip(baseline, candidate, strict=True)
        if applies_to(metric, before) and applies_to(metric, after)
    ]


def find_changes(metric: Metric, pairs: Sequence[Pair], examples: int) -> Changes:
    direction = 1 if metric.higher_is_better else -1

    def gain(item: ItemChange) -> float:
        return direction * (item.candidate.credit - item.baseline.credit)

    items = (_item_change(metric, *pair) for pair in pairs if pair[0].values != pair[1].values)
    # Among equal changes, hash order gives a fair sample and not the start of the alphabet.
    moved = sorted(hash_order(items, lambda item: item.id), key=lambda item: -abs(gain(item)))
    lost = [item for item in moved if gain(item) < 0]
    gained = [item for item in moved if gain(item) > 0]
    relations = _relation_changes(metric, pairs)
    return Changes(
        metric.name, relations, len(lost), len(gained), lost[:examples], gained[:examples]
    )


def _item_change(metric: Metric, before: Outcome, after: Outcome) -> ItemChange:
    answers = (Answer(outcome.prediction, credit(metric, outcome)) for outcome in (before, after))
    return ItemChange(before.id, before.question, before.gold, *answers)


def _relation_changes(metric: Metric, pairs: Sequence[Pair]) -> list[RelationChange]:
    changes = []
    for relation, members in grouped(pairs, lambda pair: pair[0].group).items():
        before, after = (estimate(metric, side).value for side in zip(*members, strict=True))
        if relation and not math.isnan(after - before) and not math.isclose(before, after):
            changes.append(RelationChange(relation, len(members), before, after, after - before))
    return sorted(changes, key=lambda change: (-abs(change.difference), -change.paired))
