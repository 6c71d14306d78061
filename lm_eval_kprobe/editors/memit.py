"""MEMIT (Meng et al. 2023): many facts at once, spread over consecutive layers."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.cache import cached
from lm_eval_kprobe.editors.base import NewFact
from lm_eval_kprobe.editors.moment import solve_moment
from lm_eval_kprobe.editors.projection import Projection, find_projection, read_states
from lm_eval_kprobe.editors.subject import Contexts, SubjectEditor, SubjectOptions, shifting
from lm_eval_kprobe.editors.weights import Layers, layer_range
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.local.forward import ANY_ROW
from lm_eval_kprobe.models.local.network import evaluating
from lm_eval_kprobe.models.local.weights import Weights
from lm_eval_kprobe.options import Size

# Far above the rounding of half precision, and far below what a norm or a scale does.
_ALLOWED_MISMATCH = 0.1


class MemitOptions(SubjectOptions):
    layers: Layers = ("17%", "33%")
    moment_weight: Size = 2000


class Memit(SubjectEditor):
    """Writes many facts at once into the MLP projections of consecutive layers."""

    options_type = MemitOptions
    name, largest_shift, good_enough_loss = "MEMIT", 0.75, 0.05

    def projections(self, module: PreTrainedModel) -> list[Projection]:
        return [find_projection(module, n) for n in layer_range(module, self.options.layers)]

    def check(self, model: Model) -> None:
        """Also refuse a model that normalises or scales its MLPs' output."""
        super().check(model)
        weights = model.weights
        with evaluating(weights.module):
            if not _adds_values_as_they_are(weights, self.projections(weights.module)[-1]):
                raise KprobeError(
                    f"This {weights.module.config.model_type} model normalises or scales an MLP's "
                    "output, and MEMIT needs it added to the layer's as it is. Use the editor rome."
                )

    def edited_weights(
        self, weights: Weights, projections: Sequence[Projection], facts: Sequence[NewFact]
    ) -> list[Tensor]:
        each = [self.contexts(weights, fact) for fact in facts]
        top, matrices = projections[-1], []
        targets = self._targets(weights, each, top)
        with ExitStack() as held:
            for done, projection in enumerate(projections):
                keys = torch.stack([_subject_key(contexts, projection) for contexts in each])
                missing = targets - torch.stack(
                    [_subject_output(contexts, top).cpu() for contexts in each]
                )
                gains = missing / (len(projections) - done)
                factor = self.moment_factors[projection.layer]
                change = least_change(keys, gains, factor, self.options.moment_weight)
                matrices.append((projection.weight + change.to(keys.device)).to(projection.weight))
                held.enter_context(projection.holding(matrices[-1]))
        return matrices

    def _targets(self, weights: Weights, each: Sequence[Contexts], top: Projection) -> Tensor:
        """Optimise the top layer's output for each subject. This is slow, so it is cached."""

        def target(contexts: Contexts) -> NDArray[np.float32]:
            output = _subject_output(contexts, top)
            return (output + self.shift(contexts, top, output.norm().item())).cpu().numpy()

        options = self.options
        shared = [weights.identity(), top.layer, options.steps, options.learning_rate]
        targets = []
        for contexts in tqdm(each, "Finding targets", leave=False, disable=len(each) < 2):
            rows = [(row.tokens, row.targets.tolist()) for row in contexts.batch.rows]
            key = [shared, rows, contexts.cells.tolist()]
            targets.append(cached("targets", key, partial(target, contexts)))
        return torch.from_numpy(np.stack(targets))


def least_change(keys: Tensor, gains: Tensor, moment_factor: Tensor, weight: float) -> Tensor:
    """Return R Kᵀ (λC + K Kᵀ)⁻¹, where the columns of K and R are the lines of the arguments.

    That equals R (λI + Kᵀ C⁻¹ K)⁻¹ Kᵀ C⁻¹, which needs no new factor of C.
    """
    columns = keys.cpu().double().T  # Apple's GPUs have no float64
    directions = solve_moment(moment_factor, columns)
    overlaps = columns.T @ directions
    overlaps.diagonal().add_(weight)
    amounts: Tensor = torch.linalg.solve(overlaps, gains.cpu().double())
    # The two factors are far smaller than their product, so they are what goes to the device.
    device = "cpu" if keys.is_mps else keys.device
    return (amounts.T.to(device) @ directions.T.to(device)).float()


def _subject_key(contexts: Contexts, projection: Projection) -> Tensor:
    """Return the subject's key: the mean of the bare prompt's and the prefixed prompts'."""
    bare, *prefixed, _ = read_states(contexts.batch, projection).keys[contexts.cells]
    key: Tensor = (bare + torch.stack(prefixed).mean(dim=0)) / 2
    return key


def _subject_output(contexts: Contexts, projection: Projection) -> Tensor:
    """Return the layer's output at the subject's last token, in the bare prompt."""
    return read_states(contexts.batch, projection).outputs[contexts.cells[0]]


def _adds_values_as_they_are(weights: Weights, projection: Projection) -> bool:
    """Tell whether the MLP's output is added to the layer's without a norm or a scale."""
    contexts = Contexts(weights.batch([ANY_ROW]), torch.tensor(ANY_ROW.columns))
    before = _subject_output(contexts, projection)
    with projection.intercepted(shifting(contexts.cells, before)):
        gained = _subject_output(contexts, projection) - before
    return bool((gained - before).norm() <= _ALLOWED_MISMATCH * before.norm())
