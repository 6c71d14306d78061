"""Runs the output layer only where a score is read, and gives logits in float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lm_eval_kprobe.models.local.narrowing import Selection, is_plain

_HALF = (torch.float16, torch.bfloat16)


class OutputLayer:
    """Serves any number of passes, as long as the weights stay as they are."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        self._layer: Any = model.get_output_embeddings()
        # Half-precision logits often tie. A quantised, adapted, sharded or offloaded layer keeps
        # its own code all the same.
        self._widens = (
            dtype in _HALF
            and is_plain(self._layer)
            and not self._layer.weight.is_meta
            and len(self._layer.weight) == model.config.get_text_config().vocab_size
        )

    @contextmanager
    def narrowed(self, selection: Selection) -> Iterator[list[Tensor]]:
        """Compute only the selected positions.

        Hooks keep whatever the model does to its logits afterwards, such as soft-capping. The
        yielded list stays empty if the model does not call the layer on a batch of rows.
        """
        selected: list[Tensor] = []

        def before(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
            if args[0].dim() != 3:
                return None
            selected.append(selection.of(args[0]))
            return selected[0][None, :0] if self._widens else selected[0][None]

        def after(*_: object) -> Tensor | None:
            return self._wide_logits(selected[0])[None] if self._widens and selected else None

        with ExitStack() as hooks:
            if self._layer is not None:
                hooks.enter_context(self._layer.register_forward_pre_hook(before))
                hooks.enter_context(self._layer.register_forward_hook(after))
            yield selected

    def _wide_logits(self, states: Tensor) -> Tensor:
        weight, bias = self._layer.weight, self._layer.bias
        with torch.autocast(weight.device.type, enabled=False):
            if not torch.is_grad_enabled() and _gives_float32(weight.device, weight.dtype):
                logits = torch.mm(states.to(weight), weight.T, out_dtype=torch.float32)
            else:
                logits = states.to(self._wide_weight) @ self._wide_weight.T
        return logits if bias is None else logits.add_(bias)

    @cached_property
    def _wide_weight(self) -> Tensor:
        weight: Tensor = self._layer.weight
        return weight.float()


@cache
def _gives_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether a half-precision product can keep its float32 sums, as CUDA's can."""
    ones = torch.ones((8, 8), device=device, dtype=dtype)
    try:
        torch.mm(ones, ones, out_dtype=torch.float32)
    except (RuntimeError, TypeError):  # another device, or a torch before 2.8
        return False
    return dtype in _HALF
