"""Tokenised answers and their known scores, which all gaps with the same answers reuse."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_eval_kprobe.common import log
from lm_eval_kprobe.models.queries import Floats, Ints
from lm_eval_kprobe.models.tokens import TextEncoder, Tokens

TokenScores = NDArray[np.float32]
UNKNOWN = np.inf

_MOST_BYTES = 384 * 2**20
_BYTES_PER_ENTRY = 250


class AnswerTokens:
    """The tokens of a list of answers. `flat` holds them end to end."""

    def __init__(self, answers: Sequence[Tokens]) -> None:
        self.answers = answers
        self.lengths = np.array([len(answer) for answer in answers], dtype=np.intp)
        self.flat = np.fromiter(chain.from_iterable(answers), dtype=np.intp)
        self.starts = self.lengths.cumsum() - self.lengths

    def totals(self, logprobs: Floats) -> Floats:
        """Sum the log-probabilities of the answers' concatenated tokens into one per answer."""
        return np.add.reduceat(logprobs, self.starts)

    @cached_property
    def stems(self) -> tuple[list[tuple[int, int]], Ints]:
        """The trie of the answers' prefixes (stems), and for each token the stem that precedes it.

        The trie is a list of (parent stem, token). Stem 0 is empty, and stem i is its i-th entry.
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
        """The token ids of each stem (a proper prefix of an answer), by stem number."""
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
        """Maps a length in tokens to the positions, in the joined answers, of answers that long."""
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
        """For each token to score, the id of the answer prefix that comes before it."""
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
    """Return a caching function that tokenises answers as they would be after a given word."""

    @lru_cache(maxsize=64)
    def tokenise_after(anchor: str, space: str, answers: tuple[str, ...]) -> AnswerTokens:
        return AnswerTokens(encoder.behind(anchor, [space + answer for answer in answers]))

    return tokenise_after


class ScoreCache:
    """Lets the tasks of a run share the token scores of equal questions. Valid for one model."""

    def __init__(self, *, takes_more: bool = True) -> None:
        self.takes_more = takes_more
        self._scores: dict[bytes, TokenScores] = {}
        self._bytes = 0

    def scores(self, answers: AnswerTokens, *around: Tokens) -> TokenScores:
        """Return the cache's writable array of these answers' token scores, UNKNOWN if unscored."""
        blank = np.full(len(answers.flat), UNKNOWN, dtype=np.float32)
        if not (self._scores or self.takes_more):
            return blank
        tokens = b"|".join(array("i", (len(side), *side)).tobytes() for side in around)
        key = hashlib.blake2b(answers.key + tokens, digest_size=16).digest()
        if self.takes_more and key not in self._scores:
            self._scores[key] = blank
            self._bytes += blank.nbytes + _BYTES_PER_ENTRY
            if self._bytes > _MOST_BYTES:
                log.debug("The score cache that tasks share is full, so it takes no more.")
                self.takes_more = False
        return self._scores.get(key, blank)
