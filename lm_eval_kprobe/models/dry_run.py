"""A stand-in for a model, which records what it is asked and computes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lm_eval_kprobe.models.base import Capability, Model, Origin
from lm_eval_kprobe.models.generation import Decoding, Generator, Reply
from lm_eval_kprobe.models.queries import (
    Bools,
    Extract,
    Floats,
    Gap,
    HiddenSpan,
    ModelKind,
    Passage,
    Pll,
    Scores,
    Sentence,
)


@dataclass(frozen=True)
class GenerationRequest:
    """A prompt that a model is asked to continue or reply to."""

    text: str
    decoding: Decoding


Query = Gap | Sentence | HiddenSpan | GenerationRequest | Passage


class DryRun(Model):
    """Records its queries and scores them all 0. It borrows `model`'s window and vocabulary."""

    is_dry_run = True

    def __init__(self, kind: ModelKind, model: Model | None = None) -> None:
        super().__init__(model.encoder if model else None, Origin("dry run"))
        self.kind = kind
        self.queries: list[Query] = []
        self._model = model

    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        """Record the questions, and return zero as every answer's score."""
        self.queries.extend(gaps)
        return [_zero_scores(len(gap.answers)) for gap in gaps]

    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        """Record the sentences, and return zeros as their scores."""
        self.queries.extend(sentences)
        return [_zero_scores(len(sentence.pieces)) for sentence in sentences]

    def unmask(self, queries: Sequence[HiddenSpan]) -> Floats:
        self.queries.extend(queries)
        return np.zeros(len(queries))

    def ranks_first(self, gaps: Sequence[Gap]) -> list[Bools]:
        self.queries.extend(gaps)
        return [np.zeros(1, dtype=bool) for _ in gaps]

    def extract(self, passages: Sequence[Passage]) -> list[Extract]:
        self.queries.extend(passages)
        return [Extract("") for _ in passages]

    @property
    def generator(self) -> Generator:
        def record_and_reply_empty(texts: Sequence[str], decoding: Decoding) -> list[Reply]:
            self.queries.extend(GenerationRequest(text, decoding) for text in texts)
            return [Reply("") for _ in texts]

        if self._model:
            return replace(self._model.generator, send=record_and_reply_empty)
        return Generator(record_and_reply_empty, as_turn=str)

    def fits(self, gap: Gap) -> bool:
        return self._model is None or self._model.fits(gap)

    def one_token(self, words: Sequence[str]) -> list[bool]:
        return self._model.one_token(words) if self._model else [True] * len(words)

    def lacks(self, capability: Capability) -> str | None:
        """Return why a capability is missing, judged by `kind`. Weights are always missing."""
        lacking = {
            "causal": ["reading"],
            "masked": ["reading", "generation"],
            "reader": ["generation"],
        }
        return super().lacks(capability) if capability in ["weights", *lacking[self.kind]] else None


def _zero_scores(count: int) -> Scores:
    return Scores(np.zeros(count), np.ones(count, dtype=np.intp))
