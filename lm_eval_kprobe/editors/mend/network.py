"""The network that rewrites a gradient, and the gradients that it is given."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lm_eval_kprobe.editors.projection import Projection, gradients
from lm_eval_kprobe.models.local.weights import Batch

_DEPTH = 2
# Negative, so that the untrained edit is a step downhill.
_FIRST_RATE = -1e-4
# A rate is so small that at the full step size, noise would soon flip its sign.
_SLOWER_FOR_RATES = 0.2
_LEAST_SPREAD = 1e-7


@dataclass(frozen=True)
class Factors:
    """A matrix's gradient, or its change, as a sum of one outer product per token."""

    keys: Tensor
    values: Tensor
    owners: Tensor
    """Each token's row."""

    def joined(self) -> Tensor:
        """Return each token's key and value side by side, as the network's input."""
        return torch.cat([self.keys, self.values], dim=1)


def gradient_factors(batch: Batch, projections: Sequence[Projection]) -> list[Factors]:
    """Differentiate each row's own loss, and keep the tokens that add to a matrix's gradient."""
    keys: dict[int, Tensor] = {}
    taps: dict[int, Tensor] = {}

    def tap(place: int, own_keys: Tensor, values: Tensor) -> Tensor:
        keys[place] = own_keys.detach().float()
        taps[place] = torch.zeros_like(values, requires_grad=True)
        return values + taps[place]

    with ExitStack() as hooks:
        for place, projection in enumerate(projections):
            hooks.enter_context(projection.intercepted(partial(tap, place)))
        slopes = gradients(batch.losses().sum(), [taps[place] for place in range(len(projections))])
    factors = []
    for place, slope in enumerate(slopes):
        adds = keys[place].any(dim=1) & slope.any(dim=1)
        owners = batch.owners.to(adds.device)
        factors.append(Factors(keys[place][adds], slope[adds].float(), owners[adds]))
    return factors


class _LowRankLayer(nn.Module):
    def __init__(self, width: int, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(width, rank, generator=generator))
        self.up = nn.Parameter(torch.zeros(rank, width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, z: Tensor) -> Tensor:
        return z @ self.down @ self.up + self.bias


class _MatrixPart(nn.Module):
    """The network's parameters that each edited matrix has for itself."""

    mean: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.scales = nn.Parameter(torch.ones(_DEPTH, width))
        self.offsets = nn.Parameter(torch.zeros(_DEPTH, width))
        self.rate = nn.Parameter(torch.tensor(_FIRST_RATE))


class Rewriter(nn.Module):
    """MEND's network, which turns gradients into edits. Matrices of one shape share layers."""

    def __init__(
        self, projections: Sequence[Projection], rank: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        shapes = [projection.weight.shape for projection in projections]
        stacks = {
            shape: nn.ModuleList(_LowRankLayer(sum(shape), rank, generator) for _ in range(_DEPTH))
            for shape in dict.fromkeys(shapes)
        }
        self._stacks = [stacks[shape] for shape in shapes]
        self._parts = [_MatrixPart(sum(shape)) for shape in shapes]
        self.pieces = nn.ModuleList([*stacks.values(), *self._parts])
        self.to(projections[-1].weight.device)

    def optimiser(self, learning_rate: float) -> torch.optim.Adam:
        """Return an Adam optimiser that changes the edits' step sizes more slowly."""
        rates = [part.rate for part in self._parts]
        others = [weight for name, weight in self.named_parameters() if not name.endswith("rate")]
        slower: dict[str, Any] = {"params": rates, "lr": _SLOWER_FOR_RATES * learning_rate}
        return torch.optim.Adam([{"params": others}, slower], learning_rate)

    def standardise_by(self, samples: Sequence[Sequence[Factors]]) -> None:
        """Set each matrix's input mean and spread from sample gradients."""
        for part, own in zip(self._parts, zip(*samples, strict=True), strict=True):
            z = torch.cat([factors.joined() for factors in own])
            part.mean.copy_(z.mean(dim=0))
            part.spread.copy_(z.std(dim=0, correction=0) + _LEAST_SPREAD)

    def changes(self, found: Sequence[Factors]) -> list[Factors]:
        """Turn each matrix's gradient into its change."""
        changes = []
        for factors, stack, part in zip(found, self._stacks, self._parts, strict=True):
            z = (factors.joined().to(part.mean.device) - part.mean) / part.spread
            for layer, scale, offset in zip(stack, part.scales, part.offsets, strict=True):
                z = z + _positive_part(scale * layer(z) + offset)
            width, device = factors.keys.shape[1], factors.keys.device
            keys, values = z[:, :width].to(device), (part.rate * z[:, width:]).to(device)
            changes.append(Factors(keys, values, factors.owners))
        return changes


def _positive_part(x: Tensor) -> Tensor:
    # Training starts at exactly 0, where ReLU has no gradient.
    return torch.where(x >= 0, x, 0)
