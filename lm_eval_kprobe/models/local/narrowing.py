"""Runs the end of a model's last block only at the positions whose scores are read."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lm_eval_kprobe.models.local.device import upload
from lm_eval_kprobe.models.queries import Ints

# What decoders and BERT's family call a block's MLP, and its attention's query and output.
_OWN_POSITION_ONLY = {"mlp", "intermediate", "output", "query", "q_proj", "o_proj", "c_proj"}


class Selection:
    def __init__(self, rows: Ints, columns: Ints) -> None:
        """Columns count from the right, since prompt tuning adds positions on the left."""
        self._cells = np.stack([rows, columns])
        self._uploaded: dict[torch.device, tuple[Tensor, ...]] = {}

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        if device not in self._uploaded:  # a model's layers may lie on several
            self._uploaded[device] = tuple(upload(self._cells, device))
        return self._uploaded[device]

    def of(self, states: Tensor) -> Tensor:
        return states[self.on(states.device)]


def is_plain(layer: nn.Module | None) -> bool:
    """Tell a linear layer from a quantised or adapted one, which may not even have a `weight`."""
    weight = getattr(layer, "weight", None)
    return (
        type(layer) in (nn.Linear, Conv1D)
        and type(weight) is nn.Parameter
        and weight.is_floating_point()
        and not hasattr(layer, "quantization_scheme")
    )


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
        if _OWN_POSITION_ONLY.intersection(name.split(".")) and is_plain(module)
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
        whole[selection.on(whole.device)] = output
        return whole

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before))
            hooks.enter_context(layer.register_forward_hook(after))
        yield
