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
    """Token scores by question. It holds for one set of weights."""

    def __init__(self) -> None:
        self.takes_more = True
        self._scores: dict[bytes, TokenScores] = {}
        self._bytes = 0

    def scores(self, answers: AnswerTokens, *around: Tokens) -> TokenScores:
        """Return what is known of the answers' tokens, for the caller to fill in."""
        if not (self._scores or self.takes_more):
            return blank_scores(answers)
        tokens = b"|".join(array("i", (len(side), *side)).tobytes() for side in around)
        key = hashlib.blake2b(answers.key + tokens, digest_size=16).digest()
        if (scores := self._scores.get(key)) is None:
            scores = blank_scores(answers)
            if self.takes_more:
                self._scores[key] = scores
                self._bytes += scores.nbytes + _BYTES_PER_ENTRY
                if self._bytes > _MOST_BYTES:
                    log.info("The memory that tasks share is full. It keeps what it has.")
                    self.takes_more = False
        return scores


def no_score_cache() -> ScoreCache:
    (memory := ScoreCache()).takes_more = False
    return memory


def blank_scores(answers: AnswerTokens) -> TokenScores:
    return np.full(len(answers.flat), UNKNOWN, dtype=np.float32)
