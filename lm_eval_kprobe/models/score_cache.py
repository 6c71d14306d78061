"""Lets the tasks of one run share the questions that they have in common."""

import hashlib
from array import array

import numpy as np
from numpy.typing import NDArray

from lm_eval_kprobe.common import log
from lm_eval_kprobe.models.answers import AnswerTokens
from lm_eval_kprobe.models.tokens import Tokens

TokenScores = NDArray[np.float32]
UNKNOWN = np.inf

_MOST_BYTES = 384 * 2**20
_BYTES_PER_ENTRY = 250


class ScoreCache:
    """Remembers token scores by question. It is valid for one set of weights."""

    def __init__(self, *, takes_more: bool = True) -> None:
        self.takes_more = takes_more
        self._scores: dict[bytes, TokenScores] = {}
        self._bytes = 0

    def scores(self, answers: AnswerTokens, *around: Tokens) -> TokenScores:
        """Return what is known of the answers' tokens, for the caller to fill in."""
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
