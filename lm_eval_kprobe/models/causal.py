"""Left-to-right models: turns questions into tokens, which an engine then scores."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from lm_eval_kprobe.models.answers import AnswerTokens, Readout, answer_tokeniser
from lm_eval_kprobe.models.base import Model, Origin
from lm_eval_kprobe.models.queries import (
    Gap,
    Pll,
    Scores,
    Sentence,
    by_piece,
    checked,
    require_tokens,
    too_long,
)
from lm_eval_kprobe.models.tokens import (
    ANCHOR,
    TextEncoder,
    Tokens,
    context_tokeniser,
    shared_length,
    split_trailing_space,
)

Request = tuple[Tokens, AnswerTokens]
"""A context, and answers that may follow it."""


class CausalModel(Model):
    """Every engine gets the same tokens from here, and so gives the same scores."""

    kind = "causal"
    encoder: TextEncoder

    def __init__(
        self, encoder: TextEncoder, origin: Origin, *, prefix: Tokens, window: int
    ) -> None:
        """`prefix` stands in for an empty context."""
        super().__init__(encoder, origin)
        self.prefix = prefix
        self.window = window
        self._shared_answers = answer_tokeniser(encoder)
        self._context_tokens = context_tokeniser(encoder)

    @abstractmethod
    def read(self, requests: Sequence[Request]) -> list[Readout]:
        """Score every answer token of requests that are already tokenised."""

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

    def fits(self, gap: Gap) -> bool:
        return _input_length(self._requests(gap)) <= self.window

    def settings(self) -> dict[str, str]:
        return super().settings() | {"window": str(self.window)}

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
