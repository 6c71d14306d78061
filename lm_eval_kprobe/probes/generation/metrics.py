"""The metrics of the ranked tasks, as they read when a model answers in words."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Metric


def _like(ranked: Sequence[Metric], name: str, **changes: Any) -> Metric:
    return replace(next(metric for metric in ranked if metric.name == name), **changes)


FACTS = (
    *standard.fact_accuracy(
        _like(standard.LAMA, "acc", description="How often the reply is the right answer.")
    ),
    _like(standard.LAMA, "acc_macro"),
    _like(standard.LAMA, "acc_filtered"),
)

# Among all that a model could write, guessing never finds the new answer.
EDITS = tuple(
    _like(standard.EDITED, name, chance=chance, **({"description": text} if text else {}))
    for name, chance, text in [
        ("es", 0.0, "How often the reply is the new answer."),
        ("ps", 0.0, "How often the reply to a reworded question is the new answer."),
        ("ns", None, "How often the reply for another, similar subject is not the new answer."),
        ("score", 0.0, ""),
    ]
)

# A question is right only if both of its orders are.
DUAL = (
    _like(standard.DUAL, "acc", chance=1 / 4),
    _like(standard.DUAL, "acc_dual", chance=1 / 4),
    _like(standard.DUAL, "acc_both", chance=1 / 16),
)
