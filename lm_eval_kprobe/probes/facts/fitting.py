"""Chooses and weights prompts from their scores on training facts (Jiang et al. 2020)."""

import math
from collections.abc import Collection, Iterator
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from lm_eval_kprobe.common import KprobeError, digest
from lm_eval_kprobe.data.facts import Fact
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import readable_version
from lm_eval_kprobe.data.prompt_sets import PromptText
from lm_eval_kprobe.models.queries import Floats
from lm_eval_kprobe.probes.base import Measurement
from lm_eval_kprobe.probes.candidates import winner

_BYTES_IN_MEMORY = 256 * 2**20
_MAX_STEPS = 200

FORMAT_VERSION = 1


class TrainingScores:
    """One relation's (prompt x candidate) tables. Beyond a fixed size they move to disk."""

    def __init__(self, prompts: int, candidates: int) -> None:
        self.prompts = prompts
        self._table_bytes = prompts * candidates * np.dtype(np.float32).itemsize
        self._golds: list[int] = []
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (see close)

    def close(self) -> None:
        """Close and delete the temporary file that holds the score tables."""
        self._file.close()

    def __len__(self) -> int:
        return len(self._golds)

    def __iter__(self) -> Iterator[tuple[Floats, int]]:
        """Yield each training fact's (prompt x candidate) scores, and its true answer's index."""
        self._file.seek(0)
        for gold in self._golds:
            table = np.frombuffer(self._file.read(self._table_bytes), dtype=np.float32)
            yield table.reshape(self.prompts, -1).astype(np.float64), gold

    def add(self, table: Measurement, gold: int) -> None:
        """Append one training fact's scores, and the index of its right answer."""
        self._file.seek(len(self) * self._table_bytes)
        self._file.write(table.astype(np.float32).tobytes())
        self._golds.append(gold)


def accuracies(scores: TrainingScores) -> Floats:
    """Return each prompt's top-1 accuracy on the training facts, of which there must be some."""
    hits = [[winner(row) == gold for row in table] for table, gold in scores]
    return np.asarray(np.mean(hits, axis=0), dtype=np.float64)


def optimal_weights(scores: TrainingScores) -> Floats:
    """Fit prompt weights, summing to 1, that minimise the ensemble's training cross-entropy."""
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
    """Sum a (prompt x candidate) table over its prompts, with a weight for each."""
    # Not a matrix product: its rounding varies by column, and would break exact ties.
    return np.asarray((weights[:, None] * table).sum(axis=0))


class RankedPrompt(BaseModel):
    """A prompt of an ensemble, with its training accuracy and its weight."""

    prompt: str
    train_acc: float | None
    weight: Annotated[float, Field(ge=0, le=1)]


class WeightedPrompt(RankedPrompt):
    """A ranked prompt in a saved fit. Its text is checked, since users may edit the file."""

    model_config = ConfigDict(from_attributes=True)

    prompt: PromptText


def _summing_to_one(prompts: list[WeightedPrompt]) -> list[WeightedPrompt]:
    """Return the prompts, or raise ValueError if there are any and weights do not sum to 1."""
    if prompts and not math.isclose(sum(entry.weight for entry in prompts), 1, abs_tol=1e-3):
        raise ValueError("should have weights that sum to 1")
    return prompts


class SavedFit(BaseModel):
    """The file that `kprobe fit` writes and the option `fit` reads."""

    format_version: Annotated[int, readable_version(FORMAT_VERSION)]
    model: str
    fingerprint: str
    relations: dict[str, Annotated[list[WeightedPrompt], AfterValidator(_summing_to_one)]]
    """Each relation's prompts, the best first."""
    training_facts: list[str]
    """Their hashes, so that the fit is never tested on them."""


def fact_hash(fact: Fact) -> str:
    """Hash a fact, so that a file of prompt weights can list it without revealing its text."""
    return digest([fact.relation, fact.subject, fact.object])


def read_fit(path: Path, inputs: Inputs, tested: Collection[Fact]) -> SavedFit:
    """Read saved prompt weights. Raise if they lack a tested relation or saw a tested fact."""
    file = inputs.open("fit", path)
    saved = file.validate(SavedFit, file.json(), "which should come from `kprobe fit`")
    if missing := sorted({fact.relation for fact in tested} - saved.relations.keys()):
        raise KprobeError(
            f"{path} has no fit for {', '.join(missing)}. Run `kprobe fit` on those relations "
            "too, or leave them out with the option `relations`."
        )
    if leaked := set(map(fact_hash, tested)) & set(saved.training_facts):
        raise KprobeError(
            f"{path} was fitted on {len(leaked)} of the facts that this task tests. "
            "Fit again, with the same facts and seed as the task."
        )
    return saved
