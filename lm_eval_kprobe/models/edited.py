"""A model under an edit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lm_eval_kprobe.common import KprobeError, digest
from lm_eval_kprobe.models.answers import ScoreCache
from lm_eval_kprobe.models.base import Capability, Model
from lm_eval_kprobe.models.generation import Generator
from lm_eval_kprobe.models.queries import (
    Bools,
    Floats,
    Gap,
    HiddenSpan,
    Pll,
    Ranking,
    Scores,
    Sentence,
)
from lm_eval_kprobe.models.tokens import split_trailing_space

if TYPE_CHECKING:
    from lm_eval_kprobe.models.local.weights import Weights


class EditedModel(Model):
    """A model with an edit applied: changed weights, or new facts put before each prompt.

    `context` takes a prompt, and returns it with the facts in front. `counts` and `details` are
    logged with the case.
    """

    def __init__(
        self,
        model: Model,
        *,
        context: Callable[[str], str] | None = None,
        counts: Mapping[str, int] | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model.encoder, replace(model.origin, arguments=None))
        self.kind, self.asks_piece_by_piece = model.kind, model.asks_piece_by_piece
        self.counts, self.details = dict(counts or {}), dict(details or {})
        self._model: Model | None = model
        self._context = context

    def close(self) -> None:
        """Mark the edit as undone, so that further questions raise an error."""
        self._model = None

    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        return self._inner.score_answers([self.in_context(gap) for gap in gaps])

    def rank(self, rankings: Sequence[Ranking]) -> list[Scores]:
        return self._inner.rank(
            [replace(r, gaps=list(map(self.in_context, r.gaps))) for r in rankings]
        )

    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        return self._inner.score_sentences([self._sentence_in_context(s) for s in sentences], pll)

    def unmask(self, queries: Sequence[HiddenSpan]) -> Floats:
        return self._inner.unmask([query.behind(self._with_context("")) for query in queries])

    def ranks_first(self, gaps: Sequence[Gap]) -> list[Bools]:
        return self._inner.ranks_first([self.in_context(gap) for gap in gaps])

    @property
    def generator(self) -> Generator:
        inner = self._inner.generator
        return replace(inner, context=lambda prompt: inner.context(self._with_context(prompt)))

    def fits(self, gap: Gap) -> bool:
        return self._inner.fits(self.in_context(gap))

    @property
    def weights(self) -> "Weights":
        return self._inner.weights

    def lacks(self, capability: Capability) -> str | None:
        return (
            super().lacks(capability) if capability == "reading" else self._inner.lacks(capability)
        )

    def settings(self) -> dict[str, str]:
        context = {"context": digest(self._with_context(""))} if self._context else {}
        return self._inner.settings() | context

    def take_notes(self) -> dict[str, str]:
        return self._inner.take_notes()

    @contextmanager
    def remembering(self, memory: ScoreCache | None) -> Iterator[None]:
        with self._inner.remembering(memory):
            yield

    def weights_hash(self) -> str | None:
        return self._inner.weights_hash()

    def parameters(self) -> int | None:
        return self._inner.parameters()

    @property
    def _inner(self) -> Model:
        """The wrapped model. Reading this after `close` raises an error."""
        if self._model is None:
            raise KprobeError("This edit is undone. Ask the edited model inside its `with` block.")
        return self._model

    def _with_context(self, text: str) -> str:
        """Put the edit's context before a text, and keep a final space for the next word."""
        if self._context is None:
            return text
        words, space = split_trailing_space(text)
        return self._context(words).rstrip() + (space if words else " ")

    def in_context(self, gap: Gap) -> Gap:
        """Return the gap with the edit's context before it, as the inner model is asked."""
        return replace(gap, before=self._with_context(gap.before))

    def _sentence_in_context(self, sentence: Sentence) -> Sentence:
        """Return the sentence with the edit's context before it, in the part that is not scored."""
        if self._context is None or sentence.given:
            return replace(sentence, given=self._with_context(sentence.given))
        first, *rest = sentence.pieces
        return Sentence((f" {first}", *rest), given=self._with_context("").rstrip())
