"""Finds the matrices of a layer's MLP, and changes their weights for a while."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.local.forward import blocks
from lm_eval_kprobe.models.local.weights import Batch


@dataclass(frozen=True)
class Projection:
    """A linear layer of an MLP. Its input is called the key, and its output the value.

    Its matrices are [value, key], however the module stores them.
    """

    module: Any
    layer: int
    block: nn.Module
    """The whole layer."""

    @property
    def weight(self) -> Tensor:
        """The weight matrix as [value, key], without gradients."""
        return self._transposed_if_conv1d(self.module.weight.detach())

    def value_of(self, key: Tensor) -> Tensor:
        """Apply the layer, with its bias, to one key in float32."""
        value = self.weight.float() @ key
        return value if self.module.bias is None else value + self.module.bias.detach()

    @contextmanager
    def holding(self, weight: Tensor) -> Iterator[None]:
        """Swap in another weight matrix for the length of a `with` block."""
        original = self.module.weight
        stored = self._transposed_if_conv1d(weight).to(original.dtype).contiguous()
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

    def _transposed_if_conv1d(self, matrix: Tensor) -> Tensor:
        return matrix.T if isinstance(self.module, Conv1D) else matrix


def find_projection(model: PreTrainedModel, place: int | str) -> Projection:
    """Return a layer's MLP output projection."""
    return mlp_matrices(model, place)[-1]


def layer_number(model: PreTrainedModel, place: int | str) -> int:
    """Find a layer that is given by its number, or as a share of the depth: "25%"."""
    depth: int = model.config.get_text_config().num_hidden_layers
    if isinstance(place, str):
        return min(round(int(place.removesuffix("%")) * depth / 100), depth - 1)
    if place >= depth:
        raise KprobeError(
            f"There is no layer {place} to edit. This model has the layers 0 to {depth - 1}."
        )
    return place


def mlp_matrices(model: PreTrainedModel, place: int | str) -> list[Projection]:
    """Return the matrices that lead into a layer's MLP, and last the one that leads out."""
    config, layer = model.config.get_text_config(), layer_number(model, place)
    block = stack[layer] if (stack := blocks(model)) else nn.Module()
    named = f"Layer {layer} of this {config.model_type} model"
    if any("expert" in name for name, _ in block.named_parameters()):
        raise KprobeError(
            f"{named} is a mixture of experts, and a fact has no one place in it. Use a dense "
            "model, or edit in context: the editors prompt and ike change no weights."
        )
    matrices = [
        Projection(module, layer, block)
        for module in _mlp_parts(block)
        if isinstance(module, nn.Linear | Conv1D)
    ]
    size = config.hidden_size
    inward = [m for m in matrices if m.weight.shape[0] > m.weight.shape[1] == size]
    outward = [m for m in matrices if m.weight.shape[1] > m.weight.shape[0] == size]
    if len(outward) != 1:
        raise KprobeError(
            f"{named} has no single MLP output projection to edit. Name a layer that has one, "
            "or use a dense transformer, such as a GPT-2, GPT-NeoX or Llama-style one."
        )
    return inward + outward


def _mlp_parts(block: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules of a block's MLP, and none of attention or a state-space mixer."""
    if mlps := [part for part in block.children() if "MLP" in type(part).__name__.upper()]:
        yield from (module for mlp in mlps for module in mlp.modules())
    elif any(map(_is_attention, block.modules())):
        yield from _outside_attention(block)


def _is_attention(module: nn.Module) -> bool:
    return "Attention" in type(module).__name__


def _outside_attention(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a module and all of its parts that belong to no attention block."""
    # Some attention blocks are wider inside than the model, and would look like an MLP.
    if not _is_attention(module):
        yield module
        for child in module.children():
            yield from _outside_attention(child)


def gradients(loss: Tensor, variables: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return a loss's gradients for these tensors, and leave the model's own alone."""
    if not loss.isfinite():
        raise KprobeError("An edit's loss is not finite. Lower learning_rate, or avoid float16.")
    return torch.autograd.grad(loss, variables)


@dataclass(frozen=True)
class States:
    """What a layer read and wrote, with one line per token, in float32."""

    keys: Tensor
    """The projection's input."""
    outputs: Tensor
    """The whole layer's output."""


class _LayerDoneError(Exception):
    """Ends a pass early."""


@torch.no_grad()
def read_states(batch: Batch, projection: Projection) -> States:
    """Run a batch up to a projection's layer, and return that layer's states."""
    seen: list[Tensor] = []

    def finish(_: object, __: object, output: Tensor | tuple[Tensor, ...]) -> NoReturn:
        seen.append(output[0] if isinstance(output, tuple) else output)
        raise _LayerDoneError

    with (
        projection.module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])),
        projection.block.register_forward_hook(finish),
        suppress(_LayerDoneError),
    ):
        batch.logits()
    return States(*(states.flatten(end_dim=-2).float() for states in seen))
