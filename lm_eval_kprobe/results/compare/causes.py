"""Why a task's result moved: answers that changed or took over, and relations that collapsed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lm_eval_kprobe.data.ordering import grouped
from lm_eval_kprobe.results.compare.changes import Pair, RelationChange, credit
from lm_eval_kprobe.results.compare.gate import LARGE_DROP, ROUNDING
from lm_eval_kprobe.stats.metrics import Metric
from lm_eval_kprobe.stats.significance import ALPHA, sign_flip_p

_LARGE_RISE = 0.2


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


def find_causes(metric: Metric, pairs: Sequence[Pair], moved: Sequence[RelationChange]) -> Causes:
    by_relation = grouped(pairs, lambda pair: pair[0].group)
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


def _takeover(relation: str, pairs: Sequence[Pair]) -> Takeover | None:
    ((answer, now),) = Counter(after.prediction for _, after in pairs).most_common(1)
    gains = [
        (after.prediction == answer) - (before.prediction == answer) for before, after in pairs
    ]
    if 2 * now > len(pairs) and sum(gains) >= _LARGE_RISE * len(pairs) and _is_no_accident(gains):
        return Takeover(relation, answer, now - sum(gains), now, len(pairs))
    return None


def _has_collapsed(metric: Metric, change: RelationChange, pairs: Sequence[Pair]) -> bool:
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
