"""Explains a comparison: where the results moved, why, and what else differs between the runs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from more_itertools import map_reduce

from lm_eval_kprobe.data.ordering import hash_order
from lm_eval_kprobe.results.compare.evidence import (
    LOGP,
    Evidence,
    TaskOutcomes,
    UnsureRule,
    share_a_tokenizer,
)
from lm_eval_kprobe.results.compare.gate import LARGE_DROP, ROUNDING
from lm_eval_kprobe.stats.metrics import Metric, Outcome, applies_to, estimate
from lm_eval_kprobe.stats.significance import ALPHA, sign_flip_p

OutcomePair = tuple[Outcome, Outcome]
"""The baseline's outcome of an item, and the candidate's."""

_LARGE_RISE = 0.2

_DROPPED = "demonstrations_dropped"
_SETTING_NAMES = {"bos": "BOS", _DROPPED: "demonstrations dropped"}


@dataclass(frozen=True)
class RelationChange:
    relation: str
    paired: int
    baseline: float
    candidate: float
    difference: float


@dataclass(frozen=True)
class GradedAnswer:
    prediction: str | None
    credit: float


@dataclass(frozen=True)
class ItemChange:
    id: str
    question: str
    gold: str
    baseline: GradedAnswer
    candidate: GradedAnswer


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
) -> list[OutcomePair]:
    return [
        (before, after)
        for before, after in zip(baseline, candidate, strict=True)
        if applies_to(metric, before) and applies_to(metric, after)
    ]


def find_changes(metric: Metric, pairs: Sequence[OutcomePair], examples: int) -> Changes:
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
    answers = (
        GradedAnswer(outcome.prediction, credit(metric, outcome)) for outcome in (before, after)
    )
    return ItemChange(before.id, before.question, before.gold, *answers)


def _relation_changes(metric: Metric, pairs: Sequence[OutcomePair]) -> list[RelationChange]:
    changes = []
    for relation, members in map_reduce(pairs, lambda pair: pair[0].group).items():
        before, after = (estimate(metric, side).value for side in zip(*members, strict=True))
        if relation and not math.isnan(after - before) and not math.isclose(before, after):
            changes.append(RelationChange(relation, len(members), before, after, after - before))
    return sorted(changes, key=lambda change: (-abs(change.difference), -change.paired))


@dataclass(frozen=True)
class Takeover:
    """An answer that the candidate gives to most of a relation, and far more than the baseline."""

    relation: str
    answer: str | None
    """None for a tie."""
    baseline: int
    candidate: int
    items: int


@dataclass(frozen=True)
class Causes:
    """The fields are those of the JSON output."""

    answers_changed: float
    """The share of the paired items."""
    takeovers: list[Takeover]
    collapsed: list[RelationChange]
    """Relations that lost at least half of their score."""


def find_causes(
    metric: Metric, pairs: Sequence[OutcomePair], moved: Sequence[RelationChange]
) -> Causes:
    by_relation = map_reduce(pairs, lambda pair: pair[0].group)
    changed = sum(before.prediction != after.prediction for before, after in pairs)
    takeovers = [found for group in by_relation.items() if (found := _takeover(*group))]
    return Causes(
        changed / len(pairs) if pairs else np.nan,
        sorted(takeovers, key=lambda t: (t.baseline - t.candidate, t.relation)),
        [
            change
            for change in moved
            if _has_collapsed(metric, change, by_relation[change.relation])
        ],
    )


def _takeover(relation: str, pairs: Sequence[OutcomePair]) -> Takeover | None:
    ((answer, now),) = Counter(after.prediction for _, after in pairs).most_common(1)
    gains = [
        (after.prediction == answer) - (before.prediction == answer) for before, after in pairs
    ]
    if 2 * now > len(pairs) and sum(gains) >= _LARGE_RISE * len(pairs) and _is_no_accident(gains):
        return Takeover(relation, answer, now - sum(gains), now, len(pairs))
    return None


def _has_collapsed(metric: Metric, change: RelationChange, pairs: Sequence[OutcomePair]) -> bool:
    is_large = -change.difference >= max(LARGE_DROP, change.baseline / 2) - ROUNDING
    return (
        metric.higher_is_better
        and is_large
        and _is_no_accident(
            [credit(metric, after) - credit(metric, before) for before, after in pairs]
        )
    )


def _is_no_accident(changes: Sequence[float]) -> bool:
    return sign_flip_p(np.array(changes, dtype=np.float64), sum(changes)) <= ALPHA


def task_caveats(
    before: TaskOutcomes, after: TaskOutcomes, evidence: Sequence[Evidence]
) -> Iterator[str]:
    """Yield sentences without their full stop, so that tasks which share one can be listed."""
    first, second = before.record, after.record
    if (kinds := {first.model.kind, second.model.kind}) == {"masked", "causal"}:
        yield "One model is masked and one is causal, so they saw different context"
    elif len(kinds) > 1:
        yield "One model marks its answers in the passage, and the other writes them"
    settings = [
        r.model.settings | {_DROPPED: str(r.counts.get(_DROPPED, 0))} for r in (first, second)
    ]
    for key, value in settings[0].items():
        if key != "tokenizer" and (other := settings[1].get(key, value)) != value:
            name = _SETTING_NAMES.get(key, key)
            yield f"The runs differ in {name}: {value} for the baseline, {other} for the candidate"
    whole_task = [e for e in evidence if e.relation is None]
    if unpaired := [f"{e.metric.name} {n:,}" for e in whole_task if (n := e.difference.unpaired)]:
        yield f"Items that only one run scored are left out ({', '.join(unpaired)})"
    if before.is_at_chance:
        yield "The baseline is not above chance, so a model that guesses could match its headline"
    if any(isinstance(e.rule, UnsureRule) for e in whole_task):
        yield f"A run does not record its tokenizer, so {LOGP} can withhold a pass, but not fail"
    if not any(e.metric.name == LOGP and e.is_tested for e in whole_task):
        yield from _why_no_logp_gate(before, after)


def _why_no_logp_gate(before: TaskOutcomes, after: TaskOutcomes) -> Iterator[str]:
    if share_a_tokenizer(before.record, after.record) is False:
        yield f"The models have different tokenizers, so {LOGP} is not compared"
    elif before.has(LOGP) != after.has(LOGP):
        yield f"Only one of the runs has {LOGP}, so it is not gated"


def merged(caveats: Mapping[str, Sequence[str]]) -> list[str]:
    """Say each caveat once, with its tasks unless it holds for all."""
    tasks = defaultdict(list)
    for task, sentences in caveats.items():
        for sentence in sentences:
            tasks[sentence].append(task)
    return [
        f"{sentence}." if len(named) == len(caveats) else f"{sentence} ({', '.join(named)})."
        for sentence, named in tasks.items()
    ]
