"""FT and FT+L: fine-tuning one projection on the new answer (Meng et al. 2022; Zhu et al. 2020)."""

from collections.abc import Sequence

import torch
from more_itertools import chunked
from torch import Tensor

from lm_eval_kprobe.editors.base import NewFact
from lm_eval_kprobe.editors.weights import EDITS_PER_PASS, Layer, WeightEditor, gradients
from lm_eval_kprobe.models.local.weights import Weights
from lm_eval_kprobe.options import Options, Positive, Size

_GOOD_ENOUGH_LOSS = 0.01


class FineTuningOptions(Options):
    layer: Layer = "10%"
    steps: Positive = 25
    learning_rate: Size = 5e-4


class ConstrainedOptions(FineTuningOptions):
    layer: Layer = 0
    radius: Size = 1e-3


class FineTuning(WeightEditor):
    """FT: trains one MLP projection on the new answers, with Adam."""

    options_type = FineTuningOptions

    def edited_weights(self, weights: Weights, facts: Sequence[NewFact]) -> list[Tensor]:
        """Return, in a list, a copy of the MLP output matrix fine-tuned on the facts with Adam."""
        (projection,) = self.projections(weights)
        rows = [weights.answer_row(fact.prompt, fact.answer) for fact in facts]
        batches = [weights.batch(part) for part in chunked(rows, EDITS_PER_PASS)]
        # The change is kept apart, in float32, since half precision would round small steps away.
        change = torch.zeros_like(projection.weight, dtype=torch.float32, requires_grad=True)
        optimiser = torch.optim.Adam([change], self.options.learning_rate)
        with projection.intercepted(lambda keys, values: values + keys.float() @ change.T):
            for _ in range(self.options.steps):
                change.grad, worst = torch.zeros_like(change), 0.0
                for losses in (batch.losses() for batch in batches):
                    change.grad += gradients(losses.sum() / len(rows), [change])[0]
                    worst = max(worst, losses.max().item())
                if worst < _GOOD_ENOUGH_LOSS:
                    break
                optimiser.step()
                self._constrain(change.detach())
        return [projection.weight + change.detach()]

    def _constrain(self, change: Tensor) -> None:
        """Limit the weight change in place, after each step. Plain fine-tuning has no limit."""


class ConstrainedFineTuning(FineTuning):
    """FT+L: fine-tuning in which no weight moves by more than `radius` in a batch of edits."""

    options_type = ConstrainedOptions

    def edited_weights(self, weights: Weights, facts: Sequence[NewFact]) -> list[Tensor]:
        """Return the fine-tuned matrix in the model's dtype, each weight moved at most `radius`."""
        before = self.projections(weights)[0].weight
        after = super().edited_weights(weights, facts)[0].to(before.dtype)
        # Rounding to the weights' own precision can carry one just out of the ball.
        moved = (after.cpu().double() - before.cpu().double()).abs()  # Apple's GPUs lack float64
        outside = (moved > self.options.radius).to(after.device)
        return [torch.where(outside, after.nextafter(before), after)]

    def _constrain(self, change: Tensor) -> None:
        """Clamp each entry of the weight change to plus or minus `radius`, in place."""
        change.clamp_(-self.options.radius, self.options.radius)
