"""The training loop that both methods of `kprobe tune` share."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer
from tqdm import tqdm

from lm_eval_kprobe.common import KprobeError

_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Settings:
    """The flags of `kprobe tune` that both methods take. Without `steps`, the method decides."""

    steps: int | None
    batch_size: int
    learning_rate: float
    seed: int


def minimise(
    losses: Iterable[Tensor], steps: int, optimiser: Optimizer, schedule: LRScheduler | None = None
) -> list[float]:
    """Take a gradient step on each of the lazily computed `losses`, and return their values."""
    values = []
    for loss in tqdm(losses, total=steps, unit="step", leave=False):
        values.append(finite_value(loss))
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], _MAX_GRADIENT_NORM)
        optimiser.step()
        if schedule:
            schedule.step()
        optimiser.zero_grad()
    return values


def finite_value(loss: Tensor) -> float:
    """Return a loss as a number, or stop the training if it has diverged."""
    if not loss.isfinite():
        raise KprobeError("The loss is not finite any more. Lower --learning-rate.")
    return loss.item()
