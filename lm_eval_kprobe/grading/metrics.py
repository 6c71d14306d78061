"""The metrics of the tasks that are answered in words."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Metric


def _variant(ranked: Sequence[Metric], name: str, **changes: Any) -> Metric:
    """Copy a ranked task's metric, with some fields changed."""
    return replace(next(metric for metric in ranked if metric.name == name), **changes)


def _misses(**how: Any) -> tuple[Metric, Metric]:
    """Declare `wrong` and `declined`, which stand beside a task's accuracy."""
    share = partial(Metric, range=(0.0, 1.0), higher_is_better=False, **how)
    return (
        share(
            name="wrong", description="How often the reply commits to a wrong answer, or hedges."
        ),
        share(
            name="declined", description="How often the model says it does not know, or refuses."
        ),
    )


_question = partial(Metric, unit="question", range=(0.0, 1.0))
QUESTIONS = (
    _question(
        "acc",
        label="right",
        description="How often the reply commits to a true answer.",
        headline=True,
        chance=0.0,
    ),
    *_misses(unit="question"),
    _question(
        "acc_attempted",
        label="right when it answers",
        description="The share of right replies among those that are right or wrong.",
        reducer="ratio",
        columns=("acc", "attempted"),
    ),
    # The harmonic mean of right / all and right / attempted is right / ((all + attempted) / 2).
    _question(
        "f_score",
        label="F-score",
        description="The harmonic mean of the share that is right, overall and when it answers.",
        reducer="ratio",
        columns=("acc", "f_weight"),
    ),
    _question(
        "net",
        label="right less wrong",
        description="The share of right replies less that of wrong ones. Declining costs nothing.",
        range=(-1.0, 1.0),
    ),
)

FACTS = (
    *standard.fact_accuracy(
        _variant(standard.LAMA, "acc", description="How often the reply is the right answer.")
    ),
    _variant(standard.LAMA, "acc_macro"),
    _variant(standard.LAMA, "acc_filtered"),
    *_misses(unit="fact", reducer="group_mean"),
)

# Among all that a model could write, guessing never finds the new answer.
_edit = partial(_variant, standard.EDITED, chance=0.0)
EDITS = (
    _edit("es", description="How often the reply is the new answer."),
    _edit("ps", description="How often the reply to a reworded question is the new answer."),
    _edit("ns", description="How often similar subjects get another answer.", chance=None),
    _edit("score"),
    *_misses(unit="case"),
)

# A question is right only if both of its orders are.
DUAL = (
    _variant(standard.DUAL, "acc", chance=1 / 4),
    _variant(standard.DUAL, "acc_dual", chance=1 / 4),
    _variant(standard.DUAL, "acc_both", chance=1 / 16),
    *_misses(unit="pair"),
)
