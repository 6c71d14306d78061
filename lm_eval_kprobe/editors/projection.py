"""Finds a layer's MLP output projection, and changes its weights for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.local.narrowing import blocks


@dataclass(frozen=True)
class Projection:
    """Maps keys to values. Its matrices are [value, key], however the module stores them."""

    module: Any
    layer: int

    @property
    def weight(self) -> Tensor:
        return self._turned(self.module.weight.detach())

    def value_of(self, key: Tensor) -> Tensor:
        value = self.weight.float() @ key
        return value if self.module.bias is None else value + self.module.bias.detach()

    @contextmanager
    def holding(self, weight: Tensor) -> Iterator[None]:
        """Put other weights in. The originals are set aside and never written to."""
        original = self.module.weight
        stored = self._turned(weight).to(original.dtype).contiguous()
        try:
            self.module.weight = nn.Parameter(stored, original.requires_grad)
            yield
        finally:
            self.module.weight = original

    @contextmanager
    def intercepted(self, change: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
        """Replace the values by `change(keys, values)`. Both have one line per token."""

        def hook(_: nn.Module, inputs: tuple[Tensor, ...], values: Tensor) -> Tensor:
            changed = change(inputs[0].flatten(end_dim=-2), values.flatten(end_dim=-2))
            return changed.to(values.dtype).view_as(values)

        with self.module.register_forward_hook(hook):
            yield

    def _turned(self, matrix: Tensor) -> Tensor:
        return matrix.T if isinstance(self.module, Conv1D) else matrix


def find_projection(model: PreTrainedModel, place: int | str) -> Projection:
    """Return the projection of a layer, given by its number or as a share of the depth: "25%"."""
    config = model.config.get_text_config()
    depth: int = config.num_hidden_layers
    if isinstance(place, int):
        layer = place
    else:
        layer = min(round(int(place.removesuffix("%")) * depth / 100), depth - 1)
    if layer >= depth:
        raise KprobeError(
            f"The option layer is {layer}. This model has the layers 0 to {depth - 1}."
        )
    block = stack[layer] if (stack := blocks(model)) else nn.Module()
    narrowing = [
        projection
        for module in _outside_attention(block)
        if isinstance(module, nn.Linear | Conv1D)
        and (projection := Projection(module, layer)).weight.shape[0] == config.hidden_size
        and projection.weight.shape[1] > config.hidden_size
    ]
    has_experts = any("expert" in name for name, _ in block.named_parameters())
    if len(narrowing) != 1 or has_experts or not any(map(_is_attention, block.modules())):
        raise KprobeError(
            f"Layer {layer} of this {config.model_type} model has no single MLP output projection "
            "to edit. Use a dense transformer, such as a GPT-2, GPT-NeoX or Llama-style one."
        )
    return narrowing[0]


def _is_attention(module: nn.Module) -> bool:
    return "Attention" in type(module).__name__


def _outside_attention(module: nn.Module) -> Iterator[nn.Module]:
    # Some attention blocks are wider inside than the model, and would look like an MLP.
    if not _is_attention(module):
        yield module
        for child in module.children():
            yield from _outside_attention(child)


def gradient(loss: Tensor, variable: Tensor) -> Tensor:
    """Differentiate for one tensor only, so that the model's own gradients stay as they are."""
    if not loss.isfinite():
        raise KprobeError("An edit's loss is not finite. Lower learning_rate, or avoid float16.")
    return torch.autograd.grad(loss, variable)[0]
