"""Runs the end of a model only at the positions whose scores are read."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

_VOCABULARY_SLICE = 16_384
# What decoders and BERT's family call a block's MLP, and its attention's query and output.
_OWN_POSITION_ONLY = {"mlp", "intermediate", "output", "query", "q_proj", "o_proj", "c_proj"}


@dataclass(frozen=True)
class Selection:
    rows: Tensor
    columns: Tensor
    """Counted from the right, since prompt tuning adds positions on the left."""

    def of(self, states: Tensor) -> Tensor:
        return states[self.rows, self.columns]


def blocks(model: PreTrainedModel) -> nn.ModuleList:
    """Return the model's stack of layers, or an empty one if it has no such thing."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    stacks = (m for m in model.get_decoder().modules() if isinstance(m, nn.ModuleList))
    return next((stack for stack in stacks if len(stack) == depth), nn.ModuleList())


def final_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the last block's plain linear layers whose results no other position reads."""
    return [
        module
        for block in blocks(model)[-1:]
        for name, module in block.named_modules()
        if _OWN_POSITION_ONLY.intersection(name.split("."))
        and type(module) in (nn.Linear, Conv1D)
        and type(module.weight) is nn.Parameter
    ]


@contextmanager
def narrowed_layers(layers: Sequence[nn.Module], selection: Selection) -> Iterator[None]:
    """Make linear layers compute only the selected positions, and give zero at the others."""
    shapes: dict[nn.Module, torch.Size] = {}

    def before(layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
        if args[0].dim() != 3:
            return None
        shapes[layer] = args[0].shape[:2]
        return selection.of(args[0])

    def after(layer: nn.Module, _: object, output: Tensor) -> Tensor:
        if layer not in shapes:
            return output
        whole = output.new_zeros((*shapes.pop(layer), output.shape[-1]))
        whole[selection.rows, selection.columns] = output
        return whole

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before))
            hooks.enter_context(layer.register_forward_hook(after))
        yield


@contextmanager
def narrowed_head(
    model: PreTrainedModel, selection: Selection, dtype: torch.dtype
) -> Iterator[list[Tensor]]:
    """Make the output layer compute only the selected positions.

    Hooks keep whatever the model does to its logits afterwards, such as soft-capping. The yielded
    list stays empty if the model does not call the layer on a batch of rows.
    """
    layer, widen = model.get_output_embeddings(), _widens(model, dtype)
    selected: list[Tensor] = []

    def before(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
        if args[0].dim() != 3:
            return None
        selected.append(selection.of(args[0])[None])
        return selected[0][:, :1] if widen else selected[0]

    def after(linear: Any, *_: object) -> Tensor | None:
        if not (widen and selected):
            return None
        states = selected[0].to(linear.weight.device, torch.float32)
        logits = states.new_empty((*states.shape[:2], linear.out_features))
        with torch.autocast(states.device.type, enabled=False):
            for start in range(0, linear.out_features, _VOCABULARY_SLICE):
                words = slice(start, start + _VOCABULARY_SLICE)
                logits[..., words] = states @ linear.weight[words].float().T
        return logits if linear.bias is None else logits.add_(linear.bias)

    with ExitStack() as hooks:
        if layer is not None:
            hooks.enter_context(layer.register_forward_pre_hook(before))
            hooks.enter_context(layer.register_forward_hook(after))
        yield selected


def _widens(model: PreTrainedModel, dtype: torch.dtype) -> bool:
    """Tell whether to compute the logits in float32, since half-precision ones often tie.

    An output layer that is quantised, adapted, sharded or offloaded keeps its own code.
    """
    layer = model.get_output_embeddings()
    return (
        dtype in (torch.float16, torch.bfloat16)
        and type(layer) is nn.Linear
        and type(layer.weight) is nn.Parameter
        and not layer.weight.is_meta
        and layer.out_features == model.config.get_text_config().vocab_size
    )
