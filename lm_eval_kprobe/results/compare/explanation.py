"""Explains a comparison: where the results moved, why, and what else differs between the runs."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from statistics import fmean
from typing import Any

import numpy as np
from more_itertools import map_reduce

from lm_eval_kprobe.data.ordering import hash_order
from lm_eval_kprobe.models.queries import Makeup
from lm_eval_kprobe.results.compare.evidence import Evidence, OutcomePair, TaskPair, UnsureRule
from lm_eval_kprobe.results.compare.gate import LARGE_DROP, ROUNDING
from lm_eval_kprobe.stats.intervals import ALPHA
from lm_eval_kprobe.stats.metrics import LOGP, Metric, Outcome, applies_to, estimate, total_counts
from lm_eval_kprobe.stats.paired import sign_flip_p

_LARGE_RISE = 0.2
_OLD_RELEASE = "0.1.0"
_DROPPED = "demonstrations_dropped"
_SETTING_NAMES = {"bos": "BOS", _DROPPED: "demonstrations dropped"}

_NAMED_WITHOUT_SETTINGS = ("adapter", "chat template")
_KEYS_NAMED = 3
_LONGEST_VALUE = 15


@dataclass(frozen=True)
class RelationChange:
    """One relation's score under both models."""

    relation: str
    paired: int
    baseline: float
    candidate: float
    difference: float


@dataclass(frozen=True)
class GradedAnswer:
    """A model's answer to an item, and its score there."""

    prediction: str | None
    credit: float


@dataclass(frozen=True)
class ItemChange:
    """An item whose score differs between the two models."""

    id: str
    question: str
    gold: str
    baseline: GradedAnswer
    candidate: GradedAnswer


@dataclass(frozen=True)
class Changes:
    """The relations and items that moved. The fields are those of the JSON output."""

    metric: str
    relations: list[RelationChange]
    """Those that moved, the furthest first."""
    lost: int
    gained: int
    lost_examples: list[ItemChange]
    gained_examples: list[ItemChange]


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
class MissingReplies:
    """The replies that one side did not give."""

    side: str
    replies: int
    cut_off_thinking: int
    """How many of them reached the token limit while the model was still thinking."""


@dataclass(frozen=True)
class Causes:
    """Patterns that may explain a drop. The fields are those of the JSON output."""

    answers_changed: float
    """The share of the paired items."""
    takeovers: list[Takeover]
    collapsed: list[RelationChange]
    """Relations that lost at least half of their score."""
    missing_replies: list[MissingReplies]


def credit(metric: Metric, outcome: Outcome) -> float:
    """Return one item's own score in a metric, such as 1 for right and 0 for wrong."""
    if metric.reducer in ("auc", "f1"):
        # These have no value for a single item, but its verdict is right or wrong.
        return float(outcome.prediction == outcome.gold)
    return fmean(outcome.values[name] for name in metric.columns if name in outcome.values)


def explain_task(metric: Metric, task: TaskPair, examples: int) -> tuple[Changes, Causes]:
    """List the items and relations that got better or worse, and likely causes of a drop."""
    pairs = [pair for pair in task.answered() if all(applies_to(metric, side) for side in pair)]
    by_relation = map_reduce(pairs, lambda pair: pair[0].group)
    moved = _relation_changes(metric, by_relation)
    lost, gained = _lost_and_gained(metric, pairs)
    changed = sum(before.prediction != after.prediction for before, after in pairs)
    takeovers = [found for group in by_relation.items() if (found := _find_takeover(*group))]
    return (
        Changes(metric.name, moved, len(lost), len(gained), lost[:examples], gained[:examples]),
        Causes(
            answers_changed=changed / len(pairs) if pairs else math.nan,
            takeovers=sorted(takeovers, key=lambda t: (t.baseline - t.candidate, t.relation)),
            collapsed=[c for c in moved if _has_collapsed(metric, c, by_relation[c.relation])],
            missing_replies=[
                MissingReplies(role, counts["no_reply"], counts["cut_off_thinking"])
                for role, side in (("baseline", task.before), ("candidate", task.after))
                if (counts := total_counts(side.outcomes))["no_reply"]
            ],
        ),
    )


def _lost_and_gained(
    metric: Metric, pairs: Sequence[OutcomePair]
) -> tuple[list[ItemChange], list[ItemChange]]:
    """Return the items that got worse and those that got better, the largest change first."""
    direction = 1 if metric.higher_is_better else -1

    def gain(item: ItemChange) -> float:
        """Return how much better the candidate scored on an item than the baseline."""
        return direction * (item.candidate.credit - item.baseline.credit)

    items = []
    for before, after in pairs:
        if before.values != after.values:
            old, new = (GradedAnswer(o.prediction, credit(metric, o)) for o in (before, after))
            items.append(ItemChange(before.id, before.question, before.gold, old, new))
    # Among equal changes, hash order gives a fair sample and not the start of the alphabet.
    moved = sorted(hash_order(items, lambda item: item.id), key=lambda item: -abs(gain(item)))
    return [item for item in moved if gain(item) < 0], [item for item in moved if gain(item) > 0]


def _relation_changes(
    metric: Metric, by_relation: Mapping[str, Sequence[OutcomePair]]
) -> list[RelationChange]:
    """Return the relations whose score changed, the largest change first."""
    changes = []
    for relation, members in by_relation.items():
        before, after = (estimate(metric, side).value for side in zip(*members, strict=True))
        if relation and not math.isnan(after - before) and not math.isclose(before, after):
            changes.append(RelationChange(relation, len(members), before, after, after - before))
    return sorted(changes, key=lambda change: (-abs(change.difference), -change.paired))


def _find_takeover(relation: str, pairs: Sequence[OutcomePair]) -> Takeover | None:
    """Find one answer that the new model now gives to most of a relation's items, or None."""
    ((answer, now),) = Counter(after.prediction for _, after in pairs).most_common(1)
    gains = [
        (after.prediction == answer) - (before.prediction == answer) for before, after in pairs
    ]
    if 2 * now > len(pairs) and sum(gains) >= _LARGE_RISE * len(pairs) and _is_significant(gains):
        return Takeover(relation, answer, now - sum(gains), now, len(pairs))
    return None


def _has_collapsed(metric: Metric, change: RelationChange, pairs: Sequence[OutcomePair]) -> bool:
    """Tell whether a relation significantly lost half of its score, and at least 0.1."""
    is_large = -change.difference >= max(LARGE_DROP, change.baseline / 2) - ROUNDING
    changes = [credit(metric, after) - credit(metric, before) for before, after in pairs]
    return metric.higher_is_better and is_large and _is_significant(changes)


def _is_significant(changes: Sequence[float]) -> bool:
    """Tell whether the sum of the items' changes differs from zero by more than luck."""
    return sign_flip_p(np.array(changes, dtype=np.float64), sum(changes)) <= ALPHA


def task_caveats(pair: TaskPair, evidence: Sequence[Evidence]) -> Iterator[str]:
    """Yield what makes two runs of a task hard to compare, as sentences without a full stop."""
    before, after = pair.before, pair.after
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
    for old, new in ((before, after), (after, before)):
        is_old = old.record.kprobe_version == _OLD_RELEASE
        if is_old and _has_unmatched_cut_offs(new.outcomes, old.outcomes):
            yield (
                "The run of an earlier release did not record every reply that was cut off. Items "
                "that lack a reply only in the new run are left out of all metrics. Repeat the old "
                "run to compare them"
            )
    whole_task = [e for e in evidence if e.relation is None]
    if unpaired := [f"{e.metric.name} {n:,}" for e in whole_task if (n := e.difference.unpaired)]:
        yield f"Items that only one run scored are left out ({', '.join(unpaired)})"
    if before.is_at_chance and not any(e.has_target for e in whole_task):
        yield "The baseline is not above chance, so a model that guesses could match its headline"
    if any(isinstance(e.rule, UnsureRule) for e in whole_task):
        yield f"A run does not record its tokenizer, so {LOGP} can withhold a pass, but not fail"
    if not any(e.metric.name == LOGP and e.is_tested for e in whole_task):
        if pair.shares_tokenizer is False:
            yield f"The models have different tokenizers, so {LOGP} is not compared"
        elif bool(first.metric(LOGP)) != bool(second.metric(LOGP)):
            yield f"Only one of the runs has {LOGP}, so it is not gated"


def _has_unmatched_cut_offs(side: Sequence[Outcome], other: Sequence[Outcome]) -> bool:
    """Tell whether `side` lost a reply to the token limit on an item that `other` answered."""
    return any(
        "cut_off" in own.counts and own.counts.get("no_reply", 0) > theirs.counts.get("no_reply", 0)
        for own, theirs in zip(side, other, strict=True)
    )


def merge_caveats(caveats: Mapping[str, Sequence[str]]) -> list[str]:
    """Merge the tasks' caveats into one list. One that holds for only some tasks names them."""
    said = ((sentence, task) for task, sentences in caveats.items() for sentence in sentences)
    tasks = map_reduce(said, keyfunc=itemgetter(0), valuefunc=itemgetter(1))
    return [
        f"{sentence}." if len(named) == len(caveats) else f"{sentence} ({', '.join(named)})."
        for sentence, named in tasks.items()
    ]


@dataclass(frozen=True)
class MakeupChange:
    """One setting in which the two models differ. The fields are those of the JSON output."""

    part: str
    key: str
    baseline: Any
    candidate: Any


def makeup_changes(baseline: Makeup, candidate: Makeup) -> list[MakeupChange]:
    """List the settings, such as of config or tokenizer, that both models show and differ in."""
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
