"""Finds out, on the engine itself, which of its calls give right scores."""

from collections.abc import Sequence

import numpy as np

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.models.engines.base import (
    MOST_CHOSEN_TOKENS,
    BadReplyError,
    Engine,
    token_by_token,
)
from lm_eval_kprobe.models.queries import Floats
from lm_eval_kprobe.models.tokens import ANCHOR, TextEncoder

# Longer than a block of a prefix cache, so that the second answer is read behind a cached one.
_CONTEXT = (
    "The river that flows through the old town froze over last winter, and for six weeks the "
    "children walked to school across the ice. When the thaw came in March, the baker was the"
)
_ANSWERS = (" first to notice", " only one")
# Mean gap per token. Half precision stays below it; a shifted or unnormalised score is far above.
_TOLERANCE = 0.25
_ROUNDING = 1e-3


def has_fast_call(engine: Engine, encoder: TextEncoder, name: str) -> bool:
    """Tell whether `next_logprobs` can be trusted. Refuse an engine that has no right call."""
    context = encoder.opening + encoder.encode([_CONTEXT])[0]
    questions = [(context, answer) for answer in encoder.behind(ANCHOR, _ANSWERS)]
    try:
        found = engine.reference_logprobs(questions)
        require_log_probabilities([scores.sum() for scores in found])
    except BadReplyError as error:
        raise without_scores(name, error) from error
    if engine.gives_totals_only:
        return False
    try:
        steps = [step for question in questions for step in token_by_token(question)]
        # The last is as long as a question gets, since an engine may have a lower limit.
        longest = (context[:2], tuple(range(MOST_CHOSEN_TOKENS)))
        *chosen, most = engine.next_logprobs([*steps, longest])
        if np.isnan(np.concatenate([*chosen, most])).any():
            raise BadReplyError("it ignores logprob_token_ids (vLLM's server has them from 0.26)")
        gap = np.abs(np.concatenate(chosen) - np.concatenate(found)).mean()
        if not gap <= _TOLERANCE:
            raise BadReplyError(f"its scores of chosen tokens are off by {gap:.2g} in a self-check")
    except BadReplyError as error:
        if not engine.scores_answers:
            raise without_scores(name, error) from error
        log.warning(
            "%s gets one request per answer, since %s. The scores are the same, but facts and "
            "edits take ten times as long or more, and the whole suite 52 million requests.",
            name,
            error,
        )
        return False
    return True


def require_log_probabilities(totals: Sequence[float]) -> None:
    """Raise an error if an engine's scores are all zero, or any is positive."""
    if not any(totals):
        raise BadReplyError("every score is 0, as from a server that ignores `echo`")
    require_no_positive(np.array(totals))


def require_no_positive(scores: Floats) -> None:
    if (scores > _ROUNDING).any():
        raise BadReplyError("its scores are no log-probabilities: some are above 0")


def without_scores(name: str, reason: Exception) -> KprobeError:
    """Build the error for an engine that gives no usable log-probabilities."""
    return KprobeError(
        f"{name} cannot score texts: {reason}. A server must be vLLM or llama-server, or answer "
        "`echo` with the prompt's `logprobs`. Without that, only kprobex_generate can run."
    )
