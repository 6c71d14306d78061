"""A model behind a backend that takes only text, as (context, continuation) pairs."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from more_itertools import chunked

from lm_eval_kprobe.models.base import Model, Origin
from lm_eval_kprobe.models.engines.base import (
    BadReplyError,
    require_log_probabilities,
    without_scores,
)
from lm_eval_kprobe.models.queries import (
    Floats,
    Gap,
    Ints,
    Pll,
    Scores,
    Sentence,
    checked,
    require_fit,
    require_tokens,
)
from lm_eval_kprobe.models.tokens import (
    TextEncoder,
    require_plain_text,
    shared_length,
    split_trailing_space,
)

ContextAndAnswer = tuple[str, str]
Loglikelihood = Callable[[Sequence[ContextAndAnswer]], Sequence[float]]

_REQUESTS_PER_CALL = 4096


class TextRequestModel(Model):
    """Scores through a backend's text `loglikelihood`, with one request for each answer."""

    kind = "causal"
    asks_piece_by_piece = True

    def __init__(
        self,
        loglikelihood: Loglikelihood,
        encoder: TextEncoder | None,
        origin: Origin,
        *,
        special_tokens: Collection[str],
        window: int | None,
    ) -> None:
        super().__init__(encoder, origin)
        self._loglikelihood = loglikelihood
        self._special_tokens = special_tokens
        self._window = window

    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        planned = [self._requests_for(gap) for gap in gaps]
        for gap, (_, _, length) in zip(gaps, planned, strict=True):
            require_fit(gap.before, length, self._window)
        totals = self._score([pairs for pairs, _, _ in planned])
        return [
            checked(gap.before, gap_totals, None if counts is None else np.array(counts))
            for gap, gap_totals, (_, counts, _) in zip(gaps, totals, planned, strict=True)
        ]

    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        """Score each segment of a sentence as the difference between two prefixes' log-probs."""
        counts = [self._piece_lengths(sentence) for sentence in sentences]
        totals = self._score([[("", text) for text in s.prefixes() if text] for s in sentences])
        return [
            checked(sentence.text, np.diff(sums, prepend=[] if sentence.given else [0.0]), lengths)
            for sentence, sums, lengths in zip(sentences, totals, counts, strict=True)
        ]

    def fits(self, gap: Gap) -> bool:
        return self._window is None or self._requests_for(gap)[2] <= self._window

    def settings(self) -> dict[str, str]:
        return {"scorer": "harness", "window": str(self._window), **super().settings()}

    def _requests_for(self, gap: Gap) -> tuple[list[ContextAndAnswer], list[int] | None, int]:
        """Return (context, answer) pairs, their token counts, and the longest input's length."""
        text, space = split_trailing_space(gap.before)
        if self.encoder is None:
            # Without a space between them, any answer may share a token with the last word.
            cut = len(text) if space else len(text[: text.rfind(" ") + 1].rstrip())
            return _pairs_cut_at(gap, cut), None, 0
        start, *wholes = self.encoder.encode([text, *(gap.before + a for a in gap.answers)])
        cut = len(text)
        # The harness misreads a token that spans the join, so move the join in front of it.
        while any(shared_length(start, whole) < len(start) for whole in wholes):
            cut = len(text[: cut - 1].rstrip())
            (start,) = self.encoder.encode([text[:cut]])
        counts = [len(whole) - len(start) for whole in wholes]
        require_tokens(f"{gap.before}[answer]", min(counts))
        opening = max(len(self.encoder.opening), 0 if text else 1)
        return _pairs_cut_at(gap, cut), counts, opening + max(map(len, wholes)) - 1

    def _piece_lengths(self, sentence: Sentence) -> Ints | None:
        """Count the tokens of each piece, after checking that the sentence fits the window."""
        if self.encoder is None:
            return None
        tokens, bounds = self.encoder.split(sentence.prefixes())
        require_tokens(sentence.text, len(tokens) - bounds[0])
        length = max(1, len(self.encoder.opening)) + len(tokens) - 1
        require_fit(sentence.text, length, self._window)
        return np.diff(bounds)

    def _score(self, groups: Sequence[Sequence[ContextAndAnswer]]) -> list[Floats]:
        """Return each group's log-probabilities, sending each distinct pair only once."""
        distinct = list(dict.fromkeys(pair for group in groups for pair in group))
        for pair in distinct:
            require_plain_text("".join(pair), self._special_tokens)
        answers: dict[ContextAndAnswer, float] = {}
        for chunk in chunked(distinct, _REQUESTS_PER_CALL):
            answers.update(zip(chunk, self._loglikelihood(chunk), strict=True))
        if distinct and not self.requests_sent:
            try:  # a run's first texts show whether the backend's scores are real
                require_log_probabilities(list(answers.values()))
            except BadReplyError as error:
                raise without_scores(self.name, error) from error
        self.requests_sent += len(distinct)
        return [np.array([answers[pair] for pair in group], dtype=np.float64) for group in groups]


def _pairs_cut_at(gap: Gap, cut: int) -> list[ContextAndAnswer]:
    """Split the text of each answer into context and continuation, at the character `cut`."""
    return [(gap.before[:cut], gap.before[cut:] + answer) for answer in gap.answers]
