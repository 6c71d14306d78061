"""Chooses and weights prompts from their scores on training facts (Jiang et al. 2020)."""

from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import Self

import numpy as np

from lm_eval_kprobe.models.queries import Floats
from lm_eval_kprobe.probes.base import Measurement
from lm_eval_kprobe.probes.candidates import winner

_BYTES_IN_MEMORY = 256 * 2**20
_MAX_STEPS = 200


class TrainingScores:
    """One relation's (prompt x candidate) tables. Beyond a fixed size they move to disk."""

    def __init__(self, prompts: int, candidates: int) -> None:
        self.prompts = prompts
        self._table_bytes = prompts * candidates * np.dtype(np.float32).itemsize
        self._golds: list[int] = []
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (closed in __exit__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._golds)

    def __iter__(self) -> Iterator[tuple[Floats, int]]:
        self._file.seek(0)
        for gold in self._golds:
            table = np.frombuffer(self._file.read(self._table_bytes), dtype=np.float32)
            yield table.reshape(self.prompts, -1).astype(np.float64), gold

    def add(self, table: Measurement, gold: int) -> None:
        self._file.seek(len(self) * self._table_bytes)
        self._file.write(table.astype(np.float32).tobytes())
        self._golds.append(gold)


def accuracies(scores: TrainingScores) -> Floats:
    """Return each prompt's accuracy. There must be at least one fact."""
    hits = [[winner(row) == gold for row in table] for table, gold in scores]
    return np.asarray(np.mean(hits, axis=0), dtype=np.float64)


def optimal_weights(scores: TrainingScores) -> Floats:
    """Find the softmax weights whose sum of log-probabilities has the least cross-entropy."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax, softmax

    def loss_and_gradient(theta: Floats) -> tuple[float, Floats]:
        weights = softmax(theta)
        loss, slopes = 0.0, np.zeros_like(theta)
        for table, gold in scores:
            logprobs = log_softmax(weights @ table)
            loss -= logprobs[gold]
            slopes += table @ np.exp(logprobs) - table[:, gold]
        return loss / len(scores), weights * (slopes - weights @ slopes) / len(scores)

    solution = minimize(
        loss_and_gradient,
        np.zeros(scores.prompts),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _MAX_STEPS, "ftol": 1e-7},
    )
    return np.asarray(softmax(solution.x), dtype=np.float64)


def weighted_sum(table: Floats, weights: Floats) -> Floats:
    # Not a matrix product: its rounding varies by column, and would break exact ties.
    return np.asarray((weights[:, None] * table).sum(axis=0))
