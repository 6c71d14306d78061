"""What the editors that change weights share: finding an MLP's matrices, and swapping them."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn

import torch
from more_itertools import chunked
from pydantic import AfterValidator, Field
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.editors.base import Edit, Editor, NewFact
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.models.local.forward import blocks
from lm_eval_kprobe.models.local.weights import Batch, Weights
from lm_eval_kprobe.options import expecting

Layer = Annotated[
    Annotated[int, Field(ge=0, strict=True)] | Annotated[str, Field(pattern=r"^(100|\d\d?)%$")],
    expecting('a layer\'s number, counted from 0, or a share of the depth such as "25%"'),
]

EDITS_PER_PASS = 16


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
        """Replace the layer's outputs by `change(inputs, outputs)` in a `with` block.

        The inputs and the outputs are matrices with one row per token.
        """

        def swap_output(_: nn.Module, inputs: tuple[Tensor, ...], values: Tensor) -> Tensor:
            changed = change(inputs[0].flatten(end_dim=-2), values.flatten(end_dim=-2))
            return changed.to(values.dtype).view_as(values)

        with self.module.register_forward_hook(swap_output):
            yield

    def _transposed_if_conv1d(self, matrix: Tensor) -> Tensor:
        """Convert a matrix to or from the module's layout. GPT-2's Conv1D stores [key, value]."""
        return matrix.T if isinstance(self.module, Conv1D) else matrix


def find_projection(model: PreTrainedModel, place: int | str) -> Projection:
    """Return a layer's MLP output projection."""
    return mlp_matrices(model, place)[-1]


def layer_number(model: PreTrainedModel, place: int | str) -> int:
    """Return the number of a layer that is given by number, or as a share of the depth: "25%"."""
    depth: int = model.config.get_text_config().num_hidden_layers
    if isinstance(place, str):
        return min(round(int(place.removesuffix("%")) * depth / 100), depth - 1)
    if place >= depth:
        raise KprobeError(
            f"There is no layer {place} to edit. This model has the layers 0 to {depth - 1}."
        )
    return place


def mlp_matrices(model: PreTrainedModel, place: int | str) -> list[Projection]:
    """Return a layer's MLP input projections, then its output projection. Raise for MoE layers."""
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
    """Return d loss / d variables, without setting any `.grad`. Raise if the loss is not finite."""
    if not loss.isfinite():
        raise KprobeError("An edit's loss is not finite. Lower learning_rate, or avoid float16.")
    return torch.autograd.grad(loss, variables)


class _LayerDoneError(Exception):
    """Ends a pass early."""


@torch.no_grad()
def read_states(batch: Batch, projection: Projection) -> tuple[Tensor, Tensor]:
    """Run a batch up to a projection's block. Return the projection's input and the block's output.

    Both have one row per token, in float32.
    """
    seen: list[Tensor] = []

    def save_and_stop(_: object, __: object, output: Tensor | tuple[Tensor, ...]) -> NoReturn:
        """Forward hook: keep the block's output, and abort the rest of the pass."""
        seen.append(output[0] if isinstance(output, tuple) else output)
        raise _LayerDoneError

    with (
        projection.module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])),
        projection.block.register_forward_hook(save_and_stop),
        suppress(_LayerDoneError),
    ):
        batch.logits()
    keys, outputs = (states.flatten(end_dim=-2).float() for states in seen)
    return keys, outputs


def _first_and_last(layers: tuple[int | str, ...]) -> tuple[int | str, ...]:
    """Return the first and last layer. Raise ValueError if three or more are not consecutive."""
    start = layers[0]
    is_run = isinstance(start, int) and layers == tuple(range(start, start + len(layers)))
    if len(layers) > 2 and not is_run:
        raise ValueError
    return layers[0], layers[-1]


Layers = Annotated[
    tuple[Layer, ...],
    Field(min_length=1),
    AfterValidator(_first_and_last),
    expecting('the first and the last of consecutive layers, such as [2, 4] or ["17%", "33%"]'),
]


def layer_range(module: PreTrainedModel, layers: Sequence[int | str]) -> range:
    """Return the numbers of the layers from the first of `layers` to the last."""
    first, last = sorted(layer_number(module, place) for place in layers)
    return range(first, last + 1)


class WeightEditor(Editor):
    """Writes each batch of facts into some matrices, on top of the batches before it."""

    needs = ("weights",)
    learns_one_by_one = False
    """Set if the method has no way to learn several facts at once."""
    # A weak reference, so that the editor keeps no model in memory.
    _prepared_for: weakref.ref[PreTrainedModel] | None = None

    @abstractmethod
    def edited_weights(self, weights: Weights, facts: Sequence[NewFact]) -> list[Tensor]:
        """Return new matrices that teach the facts, one per projection. Leave the model as is."""

    def projections(self, weights: Weights) -> list[Projection]:
        """Return the matrices that the editor changes."""
        return [find_projection(weights.module, self.options.layer)]

    def prepare(self, weights: Weights) -> None:
        """Precompute what edits need from the unedited model, before a run's first edit of it."""

    def check(self, model: Model) -> None:
        """Raise if the model lacks the matrices to edit, and discard precomputed statistics."""
        self.projections(model.weights)
        self._prepared_for = None  # a run begins, and the weights may have changed since the last

    @contextmanager
    def apply(self, model: Model, edit: Edit) -> Iterator[EditedModel]:
        weights = model.weights
        projections = self.projections(weights)
        if not (self._prepared_for and self._prepared_for() is weights.module):
            with weights.fixed_output_layer():
                self.prepare(weights)
            self._prepared_for = weakref.ref(weights.module)
        batches = list(chunked(edit.facts, 1 if self.learns_one_by_one else edit.at_once))
        with ExitStack() as held:
            for facts in tqdm(batches, "Editing", leave=False, disable=len(batches) < 2):
                with weights.fixed_output_layer():
                    matrices = self.edited_weights(weights, facts)
                held.close()  # or a long sequence would keep every matrix on the way
                for projection, matrix in zip(projections, matrices, strict=True):
                    held.enter_context(projection.holding(matrix))
            layers = sorted({projection.layer for projection in projections})
            details = {"layers": layers} if layers[1:] else {"layer": layers[0]}
            yield EditedModel(model, details=details)
