"""Tokenised answers, laid out once so that every gap that has them can reuse the work."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from lm_eval_kprobe.models.queries import Floats, Ints
from lm_eval_kprobe.models.tokens import TextEncoder, Tokens


class AnswerTokens:
    """The tokens of a list of answers. `flat` holds them end to end."""

    def __init__(self, answers: Sequence[Tokens]) -> None:
        self.answers = answers
        self.lengths = np.array([len(answer) for answer in answers], dtype=np.intp)
        self.flat = np.fromiter(chain.from_iterable(answers), dtype=np.intp)
        self.starts = self.lengths.cumsum() - self.lengths

    def totals(self, logprobs: Floats) -> Floats:
        """Sum scores that are in the order of `flat` into one per answer."""
        return np.add.reduceat(logprobs, self.starts)

    @cached_property
    def stems(self) -> tuple[list[tuple[int, int]], Ints]:
        """The distinct beginnings of answers, and for each token of `flat` the one before it.

        Stem 0 is empty. Stem i is the i-th of the listed (earlier stem, token) pairs.
        """
        numbers: dict[tuple[int, int], int] = {}
        before = []
        for answer in self.answers:
            stem = 0
            for token in answer[:-1]:
                before.append(stem)
                stem = numbers.setdefault((stem, token), len(numbers) + 1)
            before.append(stem)
        return list(numbers), np.array(before, dtype=np.intp)

    @cached_property
    def stem_tokens(self) -> list[Tokens]:
        """The tokens of each stem."""
        spelled: list[Tokens] = [()]
        for earlier, token in self.stems[0]:
            spelled.append((*spelled[earlier], token))
        return spelled

    @cached_property
    def key(self) -> bytes:
        """A hash of the answers, for the score cache."""
        return hashlib.blake2b(self.lengths.tobytes() + self.flat.tobytes()).digest()

    @cached_property
    def by_length(self) -> dict[int, Ints]:
        """For each answer length, the places in `flat` of the answers that have it."""
        length_of_token = np.repeat(self.lengths, self.lengths)
        return {int(n): np.flatnonzero(length_of_token == n) for n in np.unique(self.lengths)}


class ScoreRequest(NamedTuple):
    """Asks a causal model how likely the tokens of some answers are, behind a context."""

    context: Tokens
    answers: AnswerTokens
    places: Ints | slice = slice(None)
    """Which tokens of `answers.flat` are asked for."""

    @property
    def stems(self) -> Ints:
        """For each token that is asked for, the stem before it."""
        return self.answers.stems[1][self.places]

    @property
    def targets(self) -> Ints:
        """The ids of the tokens that are asked for."""
        return self.answers.flat[self.places]

    @property
    def input_length(self) -> int:
        """The number of tokens that the model reads to score the longest answer."""
        # An answer's last token is only predicted, never read.
        return len(self.context) + int(self.answers.lengths.max()) - 1


def answer_tokeniser(encoder: TextEncoder) -> Callable[[str, str, tuple[str, ...]], AnswerTokens]:
    """Return a function that tokenises answers behind an anchor and a space, and remembers them."""

    @lru_cache(maxsize=64)
    def tokenise(anchor: str, space: str, answers: tuple[str, ...]) -> AnswerTokens:
        return AnswerTokens(encoder.behind(anchor, [space + answer for answer in answers]))

    return tokenise
