"""The walk over the tree of a question's answers, the same for every causal engine.

An answer's score is a sum of log-probabilities, so the sum over its first tokens bounds it from
above. The walk asks, round by round, only for what could still change a reported result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, compress

import numpy as np

from lm_eval_kprobe.models.answers import UNKNOWN, ScoreRequest, TokenScores
from lm_eval_kprobe.models.queries import Bools, Floats, Ranking

Read = Callable[[Sequence[ScoreRequest]], list[Floats]]
"""Gives the log-probabilities of the tokens that each request asks for."""

_LONG_CONTEXT = 32


@dataclass(frozen=True)
class AnswerTree:
    """One question, and what is known so far of its answers' tokens."""

    request: ScoreRequest
    scores: TokenScores

    def logprobs(self) -> Floats:
        """Return each answer token's log-probability, with 0 for those not yet scored."""
        return np.where(self.scores == UNKNOWN, 0.0, self.scores).astype(np.float64)

    def bounds(self) -> Floats:
        """Return each answer's score, or an upper bound while tokens are unknown."""
        return self.request.answers.totals(self.logprobs())

    def exact(self) -> Bools:
        """Tell for each answer whether all of its tokens are scored."""
        return np.logical_and.reduceat(self.scores != UNKNOWN, self.request.answers.starts)

    def unknown_tokens(self) -> ScoreRequest | None:
        """Return the request for all tokens that have no score yet, or None."""
        unknown = self.scores == UNKNOWN
        return self.request if unknown.all() else self._request_for(unknown)

    def next_tokens(
        self, wanted: Bools, *, to_the_end: bool, root: bool = False
    ) -> ScoreRequest | None:
        """Request each wanted answer's next token, or all its remaining ones if `to_the_end`."""
        answers, unknown = self.request.answers, self.scores == UNKNOWN
        stem_list, stem_before = answers.stems
        ahead = unknown & wanted.repeat(answers.lengths)
        if not to_the_end:
            ahead[1:] &= ~(unknown[:-1] & (stem_before[1:] > 0))
        is_asked = np.zeros(len(stem_list) + 1, dtype=bool)
        is_asked[stem_before[ahead]] = True
        is_asked[0] |= root
        # The pass that scores one token behind a stem scores all the others there too.
        return self._request_for(unknown & is_asked[stem_before])

    def _request_for(self, tokens: Bools) -> ScoreRequest | None:
        """Return a scoring request for the tokens in a boolean mask, or None if it is all False."""
        (places,) = tokens.nonzero()
        return self.request._replace(places=places) if len(places) else None


def score_all(trees: Sequence[AnswerTree], read: Read) -> None:
    """Ask the model, through `read`, for every answer token's score that is still unknown."""
    _read_into_trees([(tree, tree.unknown_tokens()) for tree in trees], read)


def score_what_matters(
    rankings: Sequence[tuple[Ranking, Sequence[AnswerTree]]],
    read: Read,
    *,
    keeps_context: bool,
    small_round: int = 0,
) -> None:
    """Score answers token by token, and stop on those that can no longer rank high (pruning).

    Each round is one call of `read`. Answers are scored whole where more rounds would cost more:
    under `small_round` tokens of context, or with long contexts that the engine does not cache.
    """
    steps = [step for pair in rankings for step in _first_steps(*pair, keeps_context)]
    while rankings:
        _read_into_trees(steps, read)
        needs = [_still_needed(*pair) for pair in rankings]
        rankings, needed = list(compress(rankings, needs)), list(chain.from_iterable(needs))
        is_small = sum(len(tree.request.context) for tree, _ in needed) < small_round
        steps = []
        for tree, wanted in needed:
            is_costly = not keeps_context and len(tree.request.context) > _LONG_CONTEXT
            steps.append((tree, tree.next_tokens(wanted, to_the_end=is_small or is_costly)))


_Step = tuple[AnswerTree, ScoreRequest | None]


def _first_steps(ranking: Ranking, trees: Sequence[AnswerTree], keeps_context: bool) -> list[_Step]:
    """Return the first round of a pruned search: all answers' first tokens, the true one whole."""
    always = np.zeros(len(ranking.gaps[0].answers), dtype=bool)
    always[list(ranking.always)] = True
    steps = []
    for tree in trees:
        context, answers, _ = tree.request
        if not keeps_context and len(answers.stems[0]) <= len(context):
            # A second round would cost more than all of it.
            steps.append((tree, tree.unknown_tokens()))
        else:
            steps.append((tree, tree.next_tokens(always, to_the_end=True, root=True)))
    return steps


def _still_needed(ranking: Ranking, trees: Sequence[AnswerTree]) -> list[tuple[AnswerTree, Bools]]:
    """Return, per question, a mask of the unfinished answers that could still rank high."""
    exact = np.array([tree.exact() for tree in trees])
    wanted = ranking.unsettled(np.array([tree.bounds() for tree in trees]), exact) & ~exact
    return [(tree, own) for tree, own in zip(trees, wanted, strict=True) if own.any()]


def _read_into_trees(steps: Sequence[_Step], read: Read) -> None:
    """Send the steps' requests in one call, and write each one's scores into its tree."""
    if asked := [(tree, request) for tree, request in steps if request is not None]:
        for (tree, request), found in zip(asked, read([r for _, r in asked]), strict=True):
            # An infinite score would pass for one that is still unknown.
            tree.scores[request.places] = np.where(found == UNKNOWN, np.nan, found)
