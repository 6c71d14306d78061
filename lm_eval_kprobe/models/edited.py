"""A model under an edit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lm_eval_kprobe.common import KprobeError, digest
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
from lm_eval_kprobe.models.score_cache import ScoreCache
from lm_eval_kprobe.models.tokens import split_trailing_space

if TYPE_CHECKING:
    from lm_eval_kprobe.models.local.weights import Weights


class EditedModel(Model):
    """What an editor yields: `model`, whose weights it may have changed, behind a `context`.

    `context` turns the start of a text into what the model reads in its place. `counts` and
    `details` are logged with the case.
    """

    def __init__(
        self,
        model: Model,
        *,
        context: Callable[[str], str] | None = None,
        counts: Mapping[str, int] | None = None,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model.encoder, model.origin)
        self.kind, self.asks_piece_by_piece = model.kind, model.asks_piece_by_piece
        self.counts, self.details = dict(counts or {}), dict(details or {})
        self._model: Model | None = model
        self._context = context

    def close(self) -> None:
        """Refuse further questions, which would silently get the unedited model's answers."""
        self._model = None

    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        return self._open.score_answers([self.in_context(gap) for gap in gaps])

    def rank(self, rankings: Sequence[Ranking]) -> list[Scores]:
        return self._open.rank(
            [replace(r, gaps=list(map(self.in_context, r.gaps))) for r in rankings]
        )

    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        return self._open.score_sentences([self._sentence(s) for s in sentences], pll)

    def unmask(self, queries: Sequence[HiddenSpan]) -> Floats:
        return self._open.unmask([query.behind(self._start("")) for query in queries])

    def ranks_first(self, gaps: Sequence[Gap]) -> list[Bools]:
        return self._open.ranks_first([self.in_context(gap) for gap in gaps])

    @property
    def generator(self) -> Generator:
        inner = self._open.generator
        return replace(inner, context=lambda prompt: inner.context(self._start(prompt)))

    def fits(self, gap: Gap) -> bool:
        return self._open.fits(self.in_context(gap))

    @property
    def weights(self) -> "Weights":
        return self._open.weights

    def lacks(self, capability: Capability) -> str | None:
        return (
            super().lacks(capability) if capability == "reading" else self._open.lacks(capability)
        )

    def settings(self) -> dict[str, str]:
        context = {"context": digest(self._start(""))} if self._context else {}
        return self._open.settings() | context

    def take_notes(self) -> dict[str, str]:
        return self._open.take_notes()

    @contextmanager
    def using_score_cache(self, memory: ScoreCache | None) -> Iterator[None]:
        with self._open.using_score_cache(memory):
            yield

    def weights_hash(self) -> str | None:
        return self._open.weights_hash()

    def parameters(self) -> int | None:
        return self._open.parameters()

    @property
    def _open(self) -> Model:
        if self._model is None:
            raise KprobeError("This edit is undone. Ask the edited model inside its `with` block.")
        return self._model

    def _start(self, text: str) -> str:
        """Put the context in. A final blank stays last, where the next word needs it."""
        if self._context is None:
            return text
        words, space = split_trailing_space(text)
        return self._context(words).rstrip() + (space if words else " ")

    def in_context(self, gap: Gap) -> Gap:
        """Return what the unedited model is asked in the place of a gap."""
        return replace(gap, before=self._start(gap.before))

    def _sentence(self, sentence: Sentence) -> Sentence:
        if self._context is None or sentence.given:
            return replace(sentence, given=self._start(sentence.given))
        first, *rest = sentence.pieces
        return Sentence((f" {first}", *rest), given=self._start("").rstrip())
