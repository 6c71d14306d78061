"""A scorer that writes down what it is asked, in place of running a model."""

from collections.abc import Sequence

import numpy as np

from lm_eval_kprobe.models.base import (
    Floats,
    Gap,
    HiddenSpan,
    MaskedScoring,
    ModelKind,
    Pll,
    Scorer,
    Scores,
    Sentence,
)

Query = Gap | Sentence | HiddenSpan


class Transcript(MaskedScoring):
    """Scores everything alike. With a `model`, it has that model's window and vocabulary."""

    def __init__(self, kind: ModelKind, model: Scorer | None = None) -> None:
        self.kind = kind
        self.encoder = model.encoder if model else None
        self.queries: list[Query] = []
        self._model = model

    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        self.queries.extend(gaps)
        return [_level_scores(len(gap.answers)) for gap in gaps]

    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        self.queries.extend(sentences)
        return [_level_scores(len(sentence.pieces)) for sentence in sentences]

    def unmask(self, queries: Sequence[HiddenSpan]) -> Floats:
        self.queries.extend(queries)
        return np.zeros(len(queries))

    def fits(self, gap: Gap) -> bool:
        return self._model is None or self._model.fits(gap)

    def one_token(self, words: Sequence[str]) -> list[bool]:
        return self._model.one_token(words) if self._model else [True] * len(words)

    def settings(self) -> dict[str, str]:
        return {"scorer": "transcript"}


def _level_scores(count: int) -> Scores:
    return Scores(np.zeros(count), np.ones(count, dtype=np.intp))
