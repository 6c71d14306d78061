"""Tokenised answers, laid out once so that every gap that has them can reuse the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain

import numpy as np

from lm_eval_kprobe.models.queries import Bools, Floats, Ints
from lm_eval_kprobe.models.tokens import TextEncoder, Tokens


class AnswerTokens:
    def __init__(self, answers: Sequence[Tokens]) -> None:
        self.answers = answers
        self.lengths = np.array([len(answer) for answer in answers], dtype=np.intp)
        self.flat = np.fromiter(chain.from_iterable(answers), dtype=np.intp)

    def totals(self, logprobs: Floats) -> Floats:
        """Sum scores that are in the order of `flat` into one per answer."""
        return np.add.reduceat(logprobs, self.lengths.cumsum() - self.lengths)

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
    def by_length(self) -> dict[int, Ints]:
        """For each answer length, the places in `flat` of the answers that have it."""
        length_of_token = np.repeat(self.lengths, self.lengths)
        return {int(n): np.flatnonzero(length_of_token == n) for n in np.unique(self.lengths)}


def answer_tokeniser(encoder: TextEncoder) -> Callable[[str, str, tuple[str, ...]], AnswerTokens]:
    """Return a function that tokenises answers behind an anchor and a space, and remembers them."""

    @lru_cache(maxsize=64)
    def tokenise(anchor: str, space: str, answers: tuple[str, ...]) -> AnswerTokens:
        return AnswerTokens(encoder.behind(anchor, [space + answer for answer in answers]))

    return tokenise


@dataclass(frozen=True)
class Readout:
    """For each token that was asked for, its score and whether no other token has a higher."""

    logprobs: Floats
    is_greedy: Bools

    @staticmethod
    def join(parts: Sequence["Readout"]) -> "Readout":
        return Readout(
            np.concatenate([part.logprobs for part in parts]),
            np.concatenate([part.is_greedy for part in parts]),
        )

    def take(self, order: Ints) -> "Readout":
        return Readout(self.logprobs[order], self.is_greedy[order])

    def split(self, sizes: Sequence[int]) -> list["Readout"]:
        cuts = np.cumsum(sizes)[:-1]
        return list(map(Readout, np.split(self.logprobs, cuts), np.split(self.is_greedy, cuts)))
