"""The scorer for local left-to-right models."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from lm_eval_kprobe.common import log
from lm_eval_kprobe.scoring.answers import AnswerTokens, answer_tokeniser
from lm_eval_kprobe.scoring.base import (
    Gap,
    Pll,
    Scorer,
    Scores,
    Sentence,
    by_piece,
    checked,
    require_tokens,
    too_long,
)
from lm_eval_kprobe.scoring.network import Network, Readout
from lm_eval_kprobe.scoring.packing import Packing, assess_packing
from lm_eval_kprobe.scoring.tokens import (
    ANCHOR,
    TextEncoder,
    Tokens,
    shared_length,
    split_trailing_space,
)
from lm_eval_kprobe.scoring.tree import PrefixTree

Request = tuple[Tokens, AnswerTokens]

_LONG_ROW_TOKENS = 2048


class CausalScorer(Scorer):
    """Computes each token that texts share once, or uses plain batches where that is unsafe."""

    kind = "causal"
    encoder: TextEncoder

    def __init__(
        self, network: Network, encoder: TextEncoder, *, prefix_token: int, window: int
    ) -> None:
        self.network = network
        self.encoder = encoder
        self._prefix: Tokens = (prefix_token,)
        self._window = window
        self._fallback: str | None = None
        self._shared_answers = answer_tokeniser(encoder)

    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        requests_by_gap = [self._requests(gap) for gap in gaps]
        for gap, requests in zip(gaps, requests_by_gap, strict=True):
            if (length := _input_length(requests)) > self._window:
                raise too_long(gap.before, length, self._window)
        readouts = iter(self.read([request for group in requests_by_gap for request in group]))
        return [
            checked(
                gap.before,
                np.concatenate([answers.totals(next(readouts).logprobs) for _, answers in group]),
                np.concatenate([answers.lengths for _, answers in group]),
            )
            for gap, group in zip(gaps, requests_by_gap, strict=True)
        ]

    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        splits = [self.encoder.split(sentence.prefixes()) for sentence in sentences]
        for sentence, (tokens, bounds) in zip(sentences, splits, strict=True):
            require_tokens(sentence.text, len(tokens) - bounds[0])
            if len(tokens) > self._window:
                raise too_long(sentence.text, len(tokens), self._window)
        readouts = self.read(
            [
                (self._prefix + tokens[: bounds[0]], AnswerTokens([tokens[bounds[0] :]]))
                for tokens, bounds in splits
            ]
        )
        return [
            by_piece(sentence, readout.logprobs, bounds)
            for sentence, readout, (_, bounds) in zip(sentences, readouts, splits, strict=True)
        ]

    def fits(self, gap: Gap) -> bool:
        return _input_length(self._requests(gap)) <= self._window

    def settings(self) -> dict[str, str]:
        settings = {"scorer": "prefix_tree", "window": str(self._window), **self.network.settings()}
        return settings | ({"plain_batches_because": self._fallback} if self._fallback else {})

    def read(self, requests: Sequence[Request]) -> list[Readout]:
        """Score every answer token of requests that are already tokenised."""
        if not requests:
            return []
        tree = PrefixTree(requests)
        return tree.read(self.network, row_limit=self._row_limit(tree.longest_path))

    @cached_property
    def _packing(self) -> Packing:
        return assess_packing(self.network, self.encoder)

    def _row_limit(self, longest_path: int) -> int | None:
        obstacle, window = self._packing.obstacle, self._packing.window
        if not obstacle and window and longest_path > window:
            obstacle = f"some texts are longer than its attention window of {window} tokens"
        if not obstacle:
            limit = max(_LONG_ROW_TOKENS, 2 * longest_path)
            return min(limit, window or limit)
        if not self._fallback:
            log.warning("Scoring this model in plain batches (exact, but slower): %s.", obstacle)
            self._fallback = obstacle
        return None

    def _requests(self, gap: Gap) -> list[Request]:
        """Tokenise a gap as the harness tokenises each (context, continuation) pair."""
        text, space = split_trailing_space(gap.before)
        (context,) = self.encoder.encode([text])
        if not context:
            requests = [(self._prefix, self._shared_answers("", space, gap.answers))]
        elif space == " " and not self.encoder.may_merge_with_space(context[-1]):
            answers = self._shared_answers(ANCHOR, space, gap.answers)
            requests = [(self.encoder.opening + context, answers)]
        else:
            requests = []
            for whole in self.encoder.encode([gap.before + answer for answer in gap.answers]):
                # A token that spans the join is scored as part of the answer.
                join = shared_length(context, whole)
                start = self.encoder.opening + whole[:join] or self._prefix
                requests.append((start, AnswerTokens([whole[join:]])))
        require_tokens(f"{gap.before}[answer]", min(a.lengths.min() for _, a in requests))
        return requests


def _input_length(requests: Sequence[Request]) -> int:
    # An answer's last token is only predicted, never read.
    return max(len(context) + int(answers.lengths.max()) - 1 for context, answers in requests)
