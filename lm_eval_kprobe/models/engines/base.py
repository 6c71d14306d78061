"""What an engine, a program that runs a causal model, can be asked."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

import numpy as np

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.queries import Floats
from lm_eval_kprobe.models.tokens import Tokens

TokenQuery = tuple[Tokens, Tokens]
"""A prefix and some tokens: those that may come next, or one answer's."""

MOST_CHOSEN_TOKENS = 128
"""In one request to vLLM."""


class BadReplyError(KprobeError):
    """The engine refused a call, or answered with something other than what was asked for."""


class Engine:
    """A program that scores tokens. A subclass implements one or both of the first two calls."""

    settings: Mapping[str, str] = MappingProxyType({})
    """For the run's record: at least `engine`, its name and version."""
    gives_totals_only = False
    """If so, an answer's whole score stands at its last token, and 0 at the others."""
    most_tokens = MOST_CHOSEN_TOKENS
    """The most tokens that one query to `next_logprobs` may ask for."""
    requests_sent = 0

    def next_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        """Give each token's log-probability right behind the prefix, or NaN if it is left out."""
        raise BadReplyError("it has no call for chosen tokens")

    def answer_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        """Give each token's log-probability behind the prefix and the tokens before it."""
        raise BadReplyError("it does not echo a prompt's log-probabilities")

    def reference_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        """Score answers in the plainest way, so that `next_logprobs` can be checked against it."""
        return self.answer_logprobs(questions)

    @property
    def scores_answers(self) -> bool:
        """Whether the engine implements `answer_logprobs`."""
        return type(self).answer_logprobs is not Engine.answer_logprobs


def token_by_token(question: TokenQuery) -> list[TokenQuery]:
    """Split a query for a whole answer into one query for each of its tokens."""
    prefix, answer = question
    return [(prefix + answer[:place], (token,)) for place, token in enumerate(answer)]


class TotalsEngine(Engine):
    """An engine that gives only each answer's total score, as the harness's requests do."""

    gives_totals_only = True

    def __init__(self, totals: Callable[[Sequence[TokenQuery]], Sequence[float]]) -> None:
        self._totals = totals

    def answer_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        self.requests_sent += len(questions)
        return [
            np.append(np.zeros(len(answer) - 1), total)
            for (_, answer), total in zip(questions, self._totals(questions), strict=True)
        ]
