"""What an engine, a program that runs a causal model, can be asked, and its self-check."""

import sys
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import numpy as np

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.models.queries import Floats
from lm_eval_kprobe.models.tokens import ANCHOR, TextEncoder, Tokens

TokenQuery = tuple[Tokens, Tokens]
"""A prefix and some tokens: those that may come next, or one answer's."""

MOST_CHOSEN_TOKENS = 128
"""In one request to vLLM."""

# Longer than a block of a prefix cache, so that the second answer is read behind a cached one.
_CONTEXT = (
    "The river that flows through the old town froze over last winter, and for six weeks the "
    "children walked to school across the ice. When the thaw came in March, the baker was the"
)
_ANSWERS = (" first to notice", " only one")
# Mean gap per token. Half precision stays below it; a shifted or unnormalised score is far above.
_TOLERANCE = 0.25
_ROUNDING = 1e-3


class BadReplyError(KprobeError):
    """The engine refused a call, or answered with something other than what was asked for."""


class Engine:
    """A program that scores tokens. A subclass implements one or both of the first two calls."""

    settings: Mapping[str, str] = MappingProxyType({})
    """For the run's record: at least `engine`, its name and version."""
    gives_totals_only = False
    """If so, an answer's whole score stands at its last token, and 0 at the others."""
    most_tokens = sys.maxsize
    """The most tokens that one query to `next_logprobs` may ask for."""
    requests_sent = 0

    def next_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        """Return each candidate's log-probability as the next token, or NaN if not reported."""
        raise BadReplyError("it has no call for chosen tokens")

    def answer_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        """Return each answer token's log-probability, given the prefix and earlier tokens."""
        raise BadReplyError("it does not echo a prompt's log-probabilities")

    def reference_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        """Return answers' token log-probabilities by a slow, trusted route, for a self-check."""
        return self.answer_logprobs(questions)

    @property
    def scores_answers(self) -> bool:
        """Whether the engine implements `answer_logprobs`."""
        return type(self).answer_logprobs is not Engine.answer_logprobs


def token_by_token(question: TokenQuery) -> list[TokenQuery]:
    """Split a query for a whole answer into one query for each of its tokens."""
    prefix, answer = question
    return [(prefix + answer[:place], (token,)) for place, token in enumerate(answer)]


def has_fast_call(engine: Engine, encoder: TextEncoder, name: str) -> bool:
    """Tell whether the engine's fast call, `next_logprobs`, matches its slow one on a test text.

    Raise an error if the engine gives no usable log-probabilities at all.
    """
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
    """Raise `BadReplyError` if a score is above 0 by more than rounding."""
    if (scores > _ROUNDING).any():
        raise BadReplyError("its scores are no log-probabilities: some are above 0")


def without_scores(name: str, reason: Exception) -> KprobeError:
    """Build the error for an engine that gives no usable log-probabilities."""
    return KprobeError(
        f"{name} cannot score texts: {reason}. A server must be vLLM or llama-server, or answer "
        "`echo` with the prompt's `logprobs`. Without that, only kprobex_generate can run."
    )
