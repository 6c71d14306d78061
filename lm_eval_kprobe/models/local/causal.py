"""The scorer for local left-to-right models."""

import sys
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from lm_eval_kprobe.common import log
from lm_eval_kprobe.models.answers import AnswerTokens, answer_tokeniser
from lm_eval_kprobe.models.base import (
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
from lm_eval_kprobe.models.local.network import Network, RowTooLongError
from lm_eval_kprobe.models.local.packing import Packing, assess_packing
from lm_eval_kprobe.models.local.rows import Readout
from lm_eval_kprobe.models.local.tree import PrefixTree
from lm_eval_kprobe.models.tokens import (
    ANCHOR,
    Tokens,
    TransformersEncoder,
    context_tokeniser,
    shared_length,
    split_trailing_space,
)

Request = tuple[Tokens, AnswerTokens]

_LONG_ROW_TOKENS = 2048


class CausalScorer(Scorer):
    """Computes each token that texts share once, or uses plain batches where that is unsafe."""

    kind = "causal"
    encoder: TransformersEncoder

    def __init__(
        self, network: Network, encoder: TransformersEncoder, *, prefix: Tokens, window: int
    ) -> None:
        """`prefix` stands in for an empty context."""
        self.network = network
        self.encoder = encoder
        self.prefix = prefix
        self.window = window
        self._fallback: str | None = None
        self._longest_row_in_memory = sys.maxsize
        self._shared_answers = answer_tokeniser(encoder)
        self._context_tokens = context_tokeniser(encoder)

    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        requests_by_gap = [self.tokenise(gap) for gap in gaps]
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
        splits = [self._split(sentence) for sentence in sentences]
        readouts = self.read([request for request, _ in splits])
        return [
            by_piece(sentence, readout.logprobs, bounds)
            for sentence, readout, (_, bounds) in zip(sentences, readouts, splits, strict=True)
        ]

    def tokenise(self, gap: Gap) -> list[Request]:
        """Return the tokens that the model is given for a gap. They fit its window."""
        requests = self._requests(gap)
        self._require_window(gap.before, requests)
        return requests

    def tokenise_sentences(self, sentences: Sequence[Sentence]) -> list[Request]:
        return [self._split(sentence)[0] for sentence in sentences]

    def column_of(self, context: str, character: int) -> int:
        """Return the place, among a context's tokens, of the one in which a character ends."""
        head, whole = self.encoder.encode([context[: character + 1], context])
        shared = shared_length(head, whole)
        return len(self.encoder.opening) + shared - (shared == len(head))

    def fits(self, gap: Gap) -> bool:
        return _input_length(self._requests(gap)) <= self.window

    def settings(self) -> dict[str, str]:
        settings = {"scorer": "prefix_tree", "window": str(self.window), **self.network.settings()}
        return settings | ({"plain_batches_because": self._fallback} if self._fallback else {})

    def read(self, requests: Sequence[Request]) -> list[Readout]:
        """Score every answer token of requests that are already tokenised."""
        if not requests:
            return []
        tree = PrefixTree(requests)
        while True:
            row_limit = self._row_limit(tree.longest_path)
            try:
                return tree.read(self.network, row_limit=row_limit)
            except RowTooLongError as error:
                if error.length <= tree.longest_path:
                    raise
                self._longest_row_in_memory = error.length // 2
                log.warning("Out of memory. Going on with rows of %d tokens.", error.length // 2)

    @cached_property
    def _packing(self) -> Packing:
        return assess_packing(self.network, self.encoder)

    def _row_limit(self, longest_path: int) -> int | None:
        obstacle, window = self._packing.obstacle, self._packing.window
        if not obstacle and window and longest_path > window:
            obstacle = f"some texts are longer than its attention window of {window} tokens"
        if not obstacle:
            limit = max(_LONG_ROW_TOKENS, 2 * longest_path)
            return max(longest_path, min(limit, window or limit, self._longest_row_in_memory))
        if not self._fallback:
            log.warning("Scoring this model in plain batches (exact, but slower): %s.", obstacle)
            self._fallback = obstacle
        return None

    def _split(self, sentence: Sentence) -> tuple[Request, list[int]]:
        """Tokenise a sentence, and find the bounds of its pieces."""
        tokens, bounds = self.encoder.split(sentence.prefixes())
        require_tokens(sentence.text, len(tokens) - bounds[0])
        request = (self.prefix + tokens[: bounds[0]], AnswerTokens([tokens[bounds[0] :]]))
        self._require_window(sentence.text, [request])
        return request, bounds

    def _require_window(self, text: str, requests: Sequence[Request]) -> None:
        if (length := _input_length(requests)) > self.window:
            raise too_long(text, length, self.window)

    def _requests(self, gap: Gap) -> list[Request]:
        """Tokenise a gap as the harness tokenises each (context, continuation) pair."""
        text, space = split_trailing_space(gap.before)
        context = self._context_tokens(text)
        if not context:
            requests = [(self.prefix, self._shared_answers("", space, gap.answers))]
        elif space == " " and not self.encoder.may_merge_with_space(context[-1]):
            answers = self._shared_answers(ANCHOR, space, gap.answers)
            requests = [(self.encoder.opening + context, answers)]
        else:
            requests = []
            for whole in self.encoder.encode([gap.before + answer for answer in gap.answers]):
                # A token that spans the join is scored as part of the answer.
                join = shared_length(context, whole)
                start = self.encoder.opening + whole[:join] or self.prefix
                requests.append((start, AnswerTokens([whole[join:]])))
        require_tokens(f"{gap.before}[answer]", min(a.lengths.min() for _, a in requests))
        return requests


def _input_length(requests: Sequence[Request]) -> int:
    # An answer's last token is only predicted, never read.
    return max(len(context) + int(answers.lengths.max()) - 1 for context, answers in requests)
