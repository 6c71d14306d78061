"""ROME (Meng et al. 2022) and MEMIT (Meng et al. 2023).

Both change the value that an MLP gives for a subject's last token. ROME writes one fact into one
layer, and MEMIT spreads many facts over consecutive layers.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from lm_eval_kprobe.common import KprobeError, warn_once
from lm_eval_kprobe.data.cache import cached
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.base import NewFact
from lm_eval_kprobe.editors.cases import Cases
from lm_eval_kprobe.editors.moment import (
    OrdinaryText,
    TextOptions,
    moment_factor,
    sample_tokens,
    solve_moment,
)
from lm_eval_kprobe.editors.weights import (
    Layer,
    Layers,
    Projection,
    WeightEditor,
    find_projection,
    gradients,
    layer_range,
    read_states,
)
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.local.cpu_kernels import lacks_instructions
from lm_eval_kprobe.models.local.forward import ANY_ROW
from lm_eval_kprobe.models.local.network import evaluating
from lm_eval_kprobe.models.local.weights import Batch, Weights
from lm_eval_kprobe.options import Positive, Size

_PREFIX_LENGTHS = (5, 5, 10, 10)
_KL_WEIGHT = 0.0625
_DECAY = 0.5

# Far above the rounding of half precision, and far below what a norm or a scale does.
_ALLOWED_MISMATCH = 0.1


class SubjectOptions(TextOptions):
    steps: Positive = 20
    learning_rate: Size = 0.5


@dataclass(frozen=True)
class Contexts:
    """A batch with the fact behind each prefix (the first is empty), and "<subject> is a"."""

    batch: Batch
    cells: Tensor
    """Where the subject ends in each."""

    def keys(self, projection: Projection) -> Tensor:
        """Return a projection's input at the subject's last token, one row for each prefix."""
        keys, _ = read_states(self.batch, projection)
        return keys[self.cells[:-1]]

    def output(self, projection: Projection) -> Tensor:
        """Return the transformer block's output at the subject's last token, with no prefix."""
        _, outputs = read_states(self.batch, projection)
        return outputs[self.cells[0]]

    def shifted(self, projection: Projection, shift: Tensor) -> AbstractContextManager[None]:
        """In a `with` block, add the vector `shift` to a layer's output at the subject's end."""
        cells = (self.cells.to(shift.device),)
        return projection.intercepted(
            lambda _, values: values.float().index_put(cells, shift, accumulate=True)
        )


class SubjectEditor(WeightEditor):
    """An editor that changes what an MLP gives for the subject's last token."""

    name: ClassVar[str]
    largest_shift: ClassVar[float]
    """In norms of what is shifted."""
    good_enough_loss: ClassVar[float] = 0.0

    def __init__(self, options: SubjectOptions, cases: Cases, inputs: Inputs) -> None:
        super().__init__(options, cases, inputs)
        if nameless := cases.without_subject:
            raise KprobeError(
                f"{self.name} edits at the subject, and {len(nameless)} cases have none in their "
                f"prompt, such as case {nameless[0]}. Give each a 'subject', spelled as in the "
                "prompt."
            )
        self.text = OrdinaryText(options, inputs)

    def check(self, model: Model) -> None:
        """Raise if the model has no MLP to edit or the corpus is too short. Warn of slow dtypes."""
        super().check(model)
        width = max(p.weight.shape[1] for p in self.projections(model.weights))
        self.text.require(model.weights, width, self.name)
        if lacks_instructions(model.weights.module):
            warn_once(
                f"This CPU emulates half precision. {self.name} is faster with dtype=float32."
            )

    def prepare(self, weights: Weights) -> None:
        """Factorise the second moment of each layer's keys, and sample the prefixes."""
        projections = self.projections(weights)
        self.moment_factors = {p.layer: moment_factor(weights, p, self.text) for p in projections}
        self._prefix_texts = self._prefixes(weights)

    def contexts(self, weights: Weights, fact: NewFact) -> Contexts:
        """Batch a fact after several random prefixes, and find the subject's last token in each."""
        assert fact.subject
        start, end = fact.subject
        subject = fact.prompt[start:end]
        asked = [(text + fact.prompt, len(text) + end) for text in self._prefix_texts]
        asked.append((f"{subject} is a", len(subject)))
        rows = [weights.answer_row(prompt, fact.answer) for prompt, _ in asked]
        rows[-1] = rows[-1].first_read()
        batch = weights.batch(rows)
        columns = [weights.column_of(prompt, subject_end - 1) for prompt, subject_end in asked]
        return Contexts(batch, batch.starts + torch.tensor(columns))

    def shift(self, contexts: Contexts, projection: Projection, norm: float) -> Tensor:
        """Optimise a vector that, added to the MLP's output at the subject, gives the new answer.

        `norm` is the length of the shifted state. It scales the weight decay and caps the vector.
        """
        shift = projection.weight.new_zeros(len(projection.weight), dtype=torch.float32)
        optimiser = torch.optim.Adam([shift.requires_grad_()], self.options.learning_rate)
        with contexts.shifted(projection, shift):
            for step in range(self.options.steps):
                logits = contexts.batch.logits()
                essence = logits[-1].log_softmax(dim=-1)
                if step == 0:
                    essence_before = essence.detach()
                loss = contexts.batch.losses(logits)[:-1].mean()
                loss = loss + _KL_WEIGHT * (essence.exp() * (essence - essence_before)).sum()
                loss = loss + _DECAY * shift.norm().to(loss.device) / norm**2
                if loss < self.good_enough_loss:
                    break
                (shift.grad,) = gradients(loss, [shift])
                optimiser.step()
                shift.detach()[None].renorm_(2, 0, self.largest_shift * norm)
        return shift.detach()

    def _prefixes(self, weights: Weights) -> list[str]:
        """Sample the short texts that are put before a fact, so that the edit generalises."""
        generator = self.text.generator()
        drawn = sample_tokens(weights, len(_PREFIX_LENGTHS), max(_PREFIX_LENGTHS), generator)
        texts = (
            weights.decode(tokens[:length])
            for tokens, length in zip(drawn, _PREFIX_LENGTHS, strict=True)
        )
        return ["", *(f"{text.strip()}. " for text in texts)]


class RomeOptions(SubjectOptions):
    layer: Layer = "17%"


class Rome(SubjectEditor):
    """Writes one fact at a time into one MLP projection, by a rank-one update."""

    options_type = RomeOptions
    name, largest_shift, learns_one_by_one = "ROME", 4, True

    def edited_weights(self, weights: Weights, facts: Sequence[NewFact]) -> list[Tensor]:
        (projection,), (fact,) = self.projections(weights), facts
        contexts = self.contexts(weights, fact)
        key = contexts.keys(projection).mean(dim=0)
        shift = self.shift(contexts, projection, projection.value_of(key).norm().item())
        factor = self.moment_factors[projection.layer]
        return [rank_one_update(projection.weight, key, shift, factor)]


def rank_one_update(weight: Tensor, key: Tensor, shift: Tensor, moment_factor: Tensor) -> Tensor:
    """Return ROME's edited matrix, in which the value of `key` has moved by `shift`.

    It is W + shift (C⁻¹k)ᵀ / (kᵀC⁻¹k), which changes the values of ordinary keys least.
    """
    column = key.cpu().double()[:, None]  # Apple's GPUs have no float64
    direction = solve_moment(moment_factor, column)
    return weight + shift[:, None] * (direction / (column.T @ direction)).T.float().to(shift)


class MemitOptions(SubjectOptions):
    layers: Layers = ("17%", "33%")
    moment_weight: Size = 2000


class Memit(SubjectEditor):
    """Writes many facts at once into the MLP projections of consecutive layers."""

    options_type = MemitOptions
    name, largest_shift, good_enough_loss = "MEMIT", 0.75, 0.05

    def projections(self, weights: Weights) -> list[Projection]:
        layers = layer_range(weights.module, self.options.layers)
        return [find_projection(weights.module, layer) for layer in layers]

    def check(self, model: Model) -> None:
        """Run the base checks, and raise an error if the model normalises or scales MLP outputs."""
        super().check(model)
        weights = model.weights
        with evaluating(weights.module):
            if not _adds_values_as_they_are(weights, self.projections(weights)[-1]):
                raise KprobeError(
                    f"This {weights.module.config.model_type} model normalises or scales an MLP's "
                    "output, and MEMIT needs it added to the layer's as it is. Use the editor rome."
                )

    def edited_weights(self, weights: Weights, facts: Sequence[NewFact]) -> list[Tensor]:
        each = [self.contexts(weights, fact) for fact in facts]
        projections, matrices = self.projections(weights), []
        top = projections[-1]
        targets = self._targets(weights, each, top)
        with ExitStack() as held:
            for done, projection in enumerate(projections):
                keys = torch.stack([_mean_key(contexts.keys(projection)) for contexts in each])
                missing = targets - torch.stack([contexts.output(top).cpu() for contexts in each])
                gains = missing / (len(projections) - done)
                factor = self.moment_factors[projection.layer]
                change = least_change(keys, gains, factor, self.options.moment_weight)
                matrices.append((projection.weight + change.to(keys.device)).to(projection.weight))
                held.enter_context(projection.holding(matrices[-1]))
        return matrices

    def _targets(self, weights: Weights, each: Sequence[Contexts], top: Projection) -> Tensor:
        """Optimise what the top layer should output at each fact's subject, and cache it."""

        def optimise_layer_output(contexts: Contexts) -> NDArray[np.float32]:
            output = contexts.output(top)
            return (output + self.shift(contexts, top, output.norm().item())).cpu().numpy()

        options = self.options
        shared = [weights.identity(), top.layer, options.steps, options.learning_rate]
        targets = []
        for contexts in tqdm(each, "Finding targets", leave=False, disable=len(each) < 2):
            rows = [(row.tokens, row.targets.tolist()) for row in contexts.batch.rows]
            key = [shared, rows, contexts.cells.tolist()]
            targets.append(cached("targets", key, partial(optimise_layer_output, contexts)))
        return torch.from_numpy(np.stack(targets))


def least_change(keys: Tensor, gains: Tensor, moment_factor: Tensor, weight: float) -> Tensor:
    """Return MEMIT's update: the least change of weights that adds `gains` to the keys' values.

    It is R Kᵀ (λC + K Kᵀ)⁻¹, where the columns of K and R are the lines of the arguments. That
    equals R (λI + Kᵀ C⁻¹ K)⁻¹ Kᵀ C⁻¹, which needs no new factor of C.
    """
    columns = keys.cpu().double().T  # Apple's GPUs have no float64
    directions = solve_moment(moment_factor, columns)
    overlaps = columns.T @ directions
    overlaps.diagonal().add_(weight)
    amounts: Tensor = torch.linalg.solve(overlaps, gains.cpu().double())
    # The two factors are far smaller than their product, so they are what goes to the device.
    device = "cpu" if keys.is_mps else keys.device
    return (amounts.T.to(device) @ directions.T.to(device)).float()


def _mean_key(keys: Tensor) -> Tensor:
    """Average a fact's keys: half the unprefixed prompt's (row 0), half the mean of the others."""
    return (keys[0] + keys[1:].mean(dim=0)) / 2


def _adds_values_as_they_are(weights: Weights, projection: Projection) -> bool:
    """Tell whether the MLP's output is added to the layer's without a norm or a scale."""
    contexts = Contexts(weights.batch([ANY_ROW]), torch.tensor(ANY_ROW.columns))
    before = contexts.output(projection)
    with contexts.shifted(projection, before):
        gained = contexts.output(projection) - before
    return bool((gained - before).norm() <= _ALLOWED_MISMATCH * before.norm())
