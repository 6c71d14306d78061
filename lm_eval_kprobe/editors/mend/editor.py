"""MEND as an editor. Its network is trained on first use, and kept."""

import io
import pickle
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from more_itertools import chunked, sliced
from pydantic import Field
from torch import Tensor

from lm_eval_kprobe.common import KprobeError, digest, log
from lm_eval_kprobe.data.cache import cache_folder, locked, write_atomically
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.base import NewFact
from lm_eval_kprobe.editors.cases import Cases, training_records
from lm_eval_kprobe.editors.mend.network import (
    UNRELATED_TOKENS,
    Rewriter,
    Training,
    gradient_factors,
)
from lm_eval_kprobe.editors.moment import OrdinaryText, TextOptions
from lm_eval_kprobe.editors.weights import (
    EDITS_PER_PASS,
    Layers,
    Projection,
    WeightEditor,
    layer_range,
    mlp_matrices,
)
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.local.checksum import checksum
from lm_eval_kprobe.models.local.weights import Weights
from lm_eval_kprobe.options import Positive, Size

_FORMAT_VERSION = 1
_WAY_OUT = "Name another file as the option checkpoint, or delete this one to train anew."
_UNREADABLE = (EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError)
_SECONDS_BETWEEN_SAVES = 60
_NOTABLE_SHARE_LOST = 0.05


@dataclass(frozen=True)
class Checkpoint:
    """The file of a MEND network, and the training that it must belong to."""

    path: Path
    weights: str
    """The hash of the model's weights."""
    recipe: dict[str, Any]
    """All else that decides the training, by what a message calls it."""

    def write(self, step: int, network: torch.nn.Module, optimiser: torch.optim.Optimizer) -> None:
        stored = {
            "format_version": _FORMAT_VERSION,
            "weights": self.weights,
            "recipe": self.recipe,
            "step": step,
            "network": network.state_dict(),
            "optimiser": optimiser.state_dict(),
        }
        torch.save(stored, content := io.BytesIO())
        write_atomically(self.path, content.getvalue())

    def read(self) -> dict[str, Any] | None:
        """Load the checkpoint, or None if absent. Raise if damaged or from another training."""
        if not self.path.exists():
            return None
        try:
            stored = dict(torch.load(self.path, map_location="cpu", weights_only=True))
            version, weights, recipe = (stored[k] for k in ("format_version", "weights", "recipe"))
        except (*_UNREADABLE, pickle.UnpicklingError) as error:
            raise KprobeError(f"{self.path} is no whole MEND checkpoint. {_WAY_OUT}") from error
        if version != _FORMAT_VERSION:
            raise KprobeError(f"{self.path} is from a later release. Upgrade lm-eval-kprobe.")
        if weights != self.weights:
            raise KprobeError(
                f"{self.path} was trained for other weights than this model's, or in another "
                f"dtype. {_WAY_OUT}"
            )
        if others := [name for name, value in self.recipe.items() if recipe.get(name) != value]:
            raise KprobeError(f"{self.path} was trained with other {', '.join(others)}. {_WAY_OUT}")
        return stored


class MendOptions(TextOptions):
    layers: Layers = ("17%", "33%")
    rank: Positive = 128
    learning_rate: Size = 3e-5
    kl_weight: Size = 0.25
    training_steps: Annotated[int, Field(ge=0, strict=True)] = 200
    training_edits: Path | None = None
    # Only a place: what the file may hold follows from the model and the other options.
    checkpoint: Path | None = Field(None, exclude=True)


class Mend(WeightEditor):
    """Edits through a network that rewrites gradients. It trains that network on first use."""

    options_type = MendOptions

    def __init__(self, options: MendOptions, cases: Cases, inputs: Inputs) -> None:
        super().__init__(options, cases, inputs)
        self._records = training_records(cases, options.training_edits, inputs)
        self._text = OrdinaryText(options, inputs)

    def projections(self, weights: Weights) -> list[Projection]:
        """Return the input and output matrices of the MLPs in the range of the option `layers`."""
        layers = layer_range(weights.module, self.options.layers)
        return [matrix for layer in layers for matrix in mlp_matrices(weights.module, layer)]

    def check(self, model: Model) -> None:
        """Raise an error for missing matrices, too short a corpus or a mismatched checkpoint."""
        super().check(model)
        self._text.require(model.weights, UNRELATED_TOKENS, "MEND")
        self._find_checkpoint(model.weights).read()

    def prepare(self, weights: Weights) -> None:
        """Load MEND's network from its checkpoint, and run any training steps still missing."""
        checkpoint = self._find_checkpoint(weights)
        with locked(checkpoint.path):  # one process trains, and the others get its result
            self._rewriter = self._load_or_train(weights, checkpoint)
        self._is_first_edit = True

    def edited_weights(self, weights: Weights, facts: Sequence[NewFact]) -> list[Tensor]:
        projections = self.projections(weights)
        matrices = [projection.weight.to(torch.float32, copy=True) for projection in projections]
        rows = [weights.answer_row(fact.prompt, fact.answer) for fact in facts]
        for part in chunked(rows, EDITS_PER_PASS):
            found = gradient_factors(weights.batch(part), projections)
            with torch.no_grad():
                for matrix, change in zip(matrices, self._rewriter.changes(found), strict=True):
                    matrix.addmm_(change.values.T, change.keys)
        if self._is_first_edit:
            self._is_first_edit = False
            _warn_of_rounding(projections, matrices)
        return matrices

    def _find_checkpoint(self, weights: Weights) -> Checkpoint:
        """Return the checkpoint for this model and options: the user's file, or a cached one."""
        options = self.options.model_dump(
            include={"rank", "learning_rate", "kl_weight", "corpus_tokens", "seed"}
        )
        recipe = options | {
            "layers": list(layer_range(weights.module, self.options.layers)),
            "records (those of training_edits that are not tested)": digest(
                [(r.prompts(), r.old, r.new) for r in self._records]
            ),
            "corpus": digest(self._text.passages),
            "chat or prefix token": list(weights.prefix),
        }
        name = digest([weights.identity(), recipe, self.options.training_steps])
        path = self.options.checkpoint or cache_folder() / "mend" / f"{name}.pt"
        return Checkpoint(path.expanduser(), checksum(weights.module), recipe)

    def _load_or_train(self, weights: Weights, checkpoint: Checkpoint) -> Rewriter:
        """Return the network, after running and saving any steps that its checkpoint lacks."""
        projections = self.projections(weights)
        rewriter = Rewriter(projections, self.options.rank, self._text.generator())
        optimiser = rewriter.optimiser(self.options.learning_rate)
        steps = range(self.options.training_steps)
        if stored := checkpoint.read():
            if stored["step"] > steps.stop:
                raise KprobeError(
                    f"{checkpoint.path} has had {stored['step']} steps, and training_steps is "
                    f"{steps.stop}. Raise that, or name another file as the option checkpoint."
                )
            rewriter.load_state_dict(stored["network"])
            if not (steps := steps[stored["step"] :]):
                return rewriter
            optimiser.load_state_dict(stored["optimiser"])
        log.info(
            f"Training MEND on {len(self._records)} records, from step {steps.start} of "
            f"{steps.stop}. It is kept in {checkpoint.path}."
        )
        texts = [t for text in self._text.texts(weights) for t in sliced(text, UNRELATED_TOKENS)]
        training = Training(weights, projections, self._records, texts, self.options.seed)
        if not stored:
            training.measure_statistics(rewriter)
            checkpoint.write(0, rewriter, optimiser)
        saved_at = time.monotonic()
        for done in training.run(rewriter, optimiser, steps, self.options.kl_weight):
            if done == steps.stop or time.monotonic() - saved_at >= _SECONDS_BETWEEN_SAVES:
                checkpoint.write(done, rewriter, optimiser)
                saved_at = time.monotonic()
        return rewriter


def _warn_of_rounding(projections: Sequence[Projection], matrices: Sequence[Tensor]) -> None:
    """Warn if rounding to the model's dtype undoes over 5% of the weight changes of an edit."""
    changed = kept = 0
    for projection, matrix in zip(projections, matrices, strict=True):
        changed += int((matrix != projection.weight).count_nonzero())
        kept += int((matrix.to(projection.weight) != projection.weight).count_nonzero())
    if changed - kept > _NOTABLE_SHARE_LOST * changed:
        dtype = str(projections[0].weight.dtype).removeprefix("torch.")
        log.warning(
            f"Rounding to {dtype} undoes MEND's first edit in {1 - kept / changed:.0%} of the "
            "weights that it changes. For the whole edit, load the model with dtype=float32."
        )
