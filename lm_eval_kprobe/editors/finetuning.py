"""FT and FT+L: fine-tuning one projection on the new answer (Meng et al. 2022; Zhu et al. 2020)."""

import torch
from torch import Tensor

from lm_eval_kprobe.editors.demonstrations import NewFact
from lm_eval_kprobe.editors.projection import Projection, gradient
from lm_eval_kprobe.editors.weights import Layer, WeightEditor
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
    options_type = FineTuningOptions

    def edited_weight(self, weights: Weights, projection: Projection, fact: NewFact) -> Tensor:
        row = weights.answer_row(fact.prompt, fact.answer)
        # The change is kept apart, in float32, since half precision would round small steps away.
        change = torch.zeros_like(projection.weight, dtype=torch.float32, requires_grad=True)
        optimiser = torch.optim.Adam([change], self.options.learning_rate)
        with projection.intercepted(lambda keys, values: values + keys.float() @ change.T):
            for _ in range(self.options.steps):
                (loss,) = weights.losses([row])
                if loss < _GOOD_ENOUGH_LOSS:
                    break
                change.grad = gradient(loss, change)
                optimiser.step()
                self._constrain(change.detach())
        return projection.weight + change.detach()

    def _constrain(self, change: Tensor) -> None:
        pass


class ConstrainedFineTuning(FineTuning):
    """No weight moves by more than `radius` in one edit."""

    options_type = ConstrainedOptions

    def edited_weight(self, weights: Weights, projection: Projection, fact: NewFact) -> Tensor:
        before = projection.weight
        after = super().edited_weight(weights, projection, fact).to(before.dtype)
        # Rounding to the weights' own precision can carry one just out of the ball.
        moved = (after.cpu().double() - before.cpu().double()).abs()  # Apple's GPUs lack float64
        outside = (moved > self.options.radius).to(after.device)
        return torch.where(outside, after.nextafter(before), after)

    def _constrain(self, change: Tensor) -> None:
        change.clamp_(-self.options.radius, self.options.radius)
