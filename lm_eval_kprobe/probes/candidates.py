"""Candidate answers: which ones a model can score, how they rank, and which can be pruned.

A tie never counts as a win.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, Literal, cast
from weakref import ref

import numpy as np
from numpy.typing import ArrayLike

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Bools, Floats, Ints, ModelKind, Scores

CandidateSource = Literal["typed", "vocab"]
Aliases = tuple[tuple[str, tuple[str, ...]], ...]
"""Words, each with its other names."""
LEADERS = 5
"""How many of the best answers a sample logs."""

# Far above the rounding of a sum, so that an answer that might tie is always scored.
_PRUNING_MARGIN = 1e-4


class Candidates:
    """The candidate answers (`words`) that a model can score, and their spellings (`names`).

    A name with an unknown token is left out, since it would get the score of every unknown word.
    Words with the same tokens ("Turkey" and "turkey", if uncased) stay, and tie.
    """

    def __init__(
        self, model: Model, words: Sequence[str], answers: CandidateSource, aliases: Aliases = ()
    ) -> None:
        self._one_token_only = answers == "vocab"
        others = dict(aliases)
        taken = {alias for names in others.values() for alias in names}
        named = [(w, name) for w in words if w not in taken for name in (w, *others.get(w, ()))]
        offered = [name for _, name in named]
        kept = model.one_token(offered) if self._one_token_only else readable(model, offered)
        named = list(compress(named, kept))
        if not named:
            raise KprobeError(
                f"The model's tokenizer can read none of the candidates, such as {words[0]!r:.80}. "
                "Check that the tokenizer belongs to the model."
            )
        self.names = tuple(name for _, name in named)
        owners = [word for word, _ in named]
        # Each word's names stand together. Without aliases, each name is a word of its own.
        starts = [n for n, w in enumerate(owners) if not (others and n and w == owners[n - 1])]
        self._starts = np.array(starts)
        self.words = tuple(owners[start] for start in starts)
        self.has_aliases = len(self.names) > len(self.words)
        self.index = {word: number for number, word in enumerate(self.words)}
        self.dropped = sum(word not in taken for word in words) - len(self.words)
        spellings = model.encoder.spell(self.names) if model.encoder else self.names
        places = np.searchsorted(starts, range(len(owners)), side="right") - 1
        spelled = set(zip(places.tolist(), spellings, strict=True))
        uses = Counter(spelling for _, spelling in spelled)
        self._colliding = {self.words[n] for n, spelling in spelled if uses[spelling] > 1}

    @classmethod
    def remembering_last(cls) -> Callable[..., "Candidates"]:
        """Return a constructor that caches its last result, without keeping the model alive."""

        @lru_cache(maxsize=1)
        def cached_constructor(weak: ref[Model], *arguments: Any) -> Candidates:
            return cls(cast(Model, weak()), *arguments)

        return lambda model, *arguments: cached_constructor(ref(model), *arguments)

    def by_word(self, scores: Floats, means: Floats) -> tuple[Floats, Floats]:
        """Merge the columns of an answer's aliases in two score tables, keeping the best alias."""
        if not self.has_aliases:
            return scores, means
        best = np.maximum.reduceat(scores, self._starts, axis=1)
        sizes = np.diff(self._starts, append=len(self.names))
        of_best = np.where(scores == best.repeat(sizes, axis=1), means, -np.inf)
        return best, np.maximum.reduceat(of_best, self._starts, axis=1)

    def prediction(self, scores: Floats) -> str | None:
        """Return the word with the highest score, or None if several tie."""
        best = winner(scores)
        return None if best is None else self.words[best]

    def excuses(self, gold: str) -> bool:
        """Tell whether to skip a true answer, as it is not in the single-token vocabulary used."""
        return self._one_token_only and gold not in self.index

    def counts(self, golds: Collection[str]) -> dict[str, int]:
        """Count the true answers that are missing from the candidates, and those that collide."""
        missing = "gold_not_in_vocabulary" if self._one_token_only else "gold_unreadable"
        return {
            missing: sum(gold not in self.index for gold in golds),
            "gold_collides": sum(gold in self._colliding for gold in golds),
        }


def readable(model: Model, words: Sequence[str]) -> list[bool]:
    """Tell for each word whether the model's tokenizer spells it without an unknown token."""
    if model.encoder is None:
        return [True] * len(words)
    return [tokens is not None for tokens in model.encoder.spell(words)]


def answer_scores(scores: Scores, kind: ModelKind) -> Floats:
    """Return each answer's summed token log-probability, or the mean for a masked model."""
    return scores.means if kind == "masked" else scores.totals


def per_token(scores: Scores) -> Floats:
    """Return the mean token log-probabilities, which are NaN if the backend has no tokenizer."""
    return np.full(len(scores.totals), np.nan) if scores.token_counts is None else scores.means


def logp(right_texts: ArrayLike) -> dict[str, float]:
    """Return {"logp": the mean of these log-probabilities}, or {} if empty or any is NaN."""
    means = np.asarray(right_texts, dtype=np.float64)
    return {"logp": float(means.mean())} if means.size and not np.isnan(means).any() else {}


def winner(scores: Floats) -> int | None:
    """Return the index of the highest score, or None if several tie."""
    best = np.flatnonzero(scores == scores.max())
    return int(best[0]) if len(best) == 1 else None


def confidence(scores: Floats) -> float:
    """Return the best answer's share of the probability of all, from their log-probabilities."""
    return float(1 / np.exp(scores - scores.max()).sum())


def ranks(scores: Floats) -> Ints:
    """Return each score's rank, where 1 is the highest. Tied scores all get their worst rank."""
    return len(scores) - np.searchsorted(np.sort(scores), scores, side="left")


def leaders(words: Sequence[str], scores: Floats, count: int = LEADERS) -> list[tuple[str, float]]:
    """Return the `count` highest-scoring (word, rounded score) pairs, best first."""
    order = np.argsort(-scores, kind="stable")[:count]
    return [(words[place], round(float(scores[place]), 4)) for place in order]


def contenders(bounds: Floats, exact: Bools, best: int) -> Bools:
    """Mark the answers that may be among each row's `best` highest, judging by upper bounds."""
    place = max(0, bounds.shape[-1] - best)
    cut = np.partition(np.where(exact, bounds, -np.inf), place)[..., place, None]
    # While too few are exact, go on with the likeliest.
    cut = np.where(cut == -np.inf, np.partition(bounds, place)[..., place, None], cut)
    return np.asarray(bounds >= cut - _PRUNING_MARGIN)


def rivals(bounds: Floats, answer: int) -> Bools:
    """Mark the candidates that could still outscore `answer`, given upper bounds on scores."""
    return np.asarray(bounds >= bounds[..., answer, None] - _PRUNING_MARGIN)


def contenders_of_sum(bounds: Floats, exact: Bools, weights: Floats, best: int) -> Bools:
    """Mark the candidates that could still be in the top `best` of a weighted prompt ensemble."""
    rows, marked = slice(len(weights)), np.zeros_like(exact)
    marked[rows] = contenders(weights @ bounds[rows], np.asarray(exact[rows].all(axis=0)), best)
    return marked
