"""FT and FT+L: fine-tuning one projection on the new answer (Meng et al. 2022; Zhu et al. 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lm_eval_kprobe.editors.demonstrations import NewFact
from lm_eval_kprobe.editors.projection import Projection, gradient
from lm_eval_kprobe.editors.weights import WeightEditor, answer_row
from lm_eval_kprobe.models.local.causal import CausalScorer
from lm_eval_kprobe.models.local.network import cross_entropies

_GOOD_ENOUGH_LOSS = 0.01


class FineTuning(WeightEditor):
    name = "FT"

    def edited_weight(self, scorer: CausalScorer, projection: Projection, fact: NewFact) -> Tensor:
        row = answer_row(scorer, fact.prompt, fact.answer)
        # The change is kept apart, in float32, since half precision would round small steps away.
        change = torch.zeros_like(projection.weight, dtype=torch.float32, requires_grad=True)
        optimiser = torch.optim.Adam([change], self.learning_rate)
        with projection.intercepted(lambda keys, values: values + keys.float() @ change.T):
            for _ in range(self.steps):
                (loss,) = cross_entropies(scorer.network.logits([row]), [row])
                if loss < _GOOD_ENOUGH_LOSS:
                    break
                change.grad = gradient(loss, change)
                optimiser.step()
                self._constrain(change.detach())
        return projection.weight + change.detach()

    def _constrain(self, change: Tensor) -> None:
        pass


@dataclass
class ConstrainedFineTuning(FineTuning):
    """No weight moves by more than `radius` in one edit."""

    name = "FT+L"

    radius: float

    def edited_weight(self, scorer: CausalScorer, projection: Projection, fact: NewFact) -> Tensor:
        before = projection.weight
        after = super().edited_weight(scorer, projection, fact).to(before.dtype)
        # Rounding to the weights' own precision can carry one just out of the ball.
        outside = (after.double() - before.double()).abs() > self.radius
        return torch.where(outside, after.nextafter(before), after)

    def _constrain(self, change: Tensor) -> None:
        change.clamp_(-self.radius, self.radius)
