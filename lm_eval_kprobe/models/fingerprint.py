"""Identifies a model by what it does, since paths and server names get reused."""

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.models.base import Gap, Scorer

# The second gap has no context, so its score depends on the prefix token.
_GAPS = (
    Gap("The ferry to the island leaves at ", ("noon", "half past six"), "."),
    Gap("", ("Boats",), " float."),
)


def fingerprint(scorer: Scorer) -> str:
    return digest([scores.totals.round(5).tolist() for scores in scorer.score_answers(_GAPS)])
