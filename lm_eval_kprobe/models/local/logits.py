"""Computes logits only at the positions that are read, and turns them into log-probabilities."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lm_eval_kprobe.models.queries import Ints

_HALF = (torch.float16, torch.bfloat16)
# A block of this size reuses the memory of the one before, and stays in a processor's cache.
_LOGITS_PER_BLOCK = 2**22
_FEWEST_WORDS_PER_BLOCK = 4096


def upload(numbers: Ints, device: torch.device) -> torch.Tensor:
    """Copy integers to a device without waiting for its earlier work."""
    tensor = torch.from_numpy(numbers)
    if device.type == "cuda":  # a copy from ordinary memory would wait for every earlier pass
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Selection:
    """The (row, column) positions of a batch at which logits are needed."""

    def __init__(self, rows: Ints, columns: Ints) -> None:
        """Store the positions. Columns count from the right, as prompt tuning pads the left."""
        self._cells = np.stack([rows, columns])
        self._uploaded: dict[torch.device, tuple[Tensor, ...]] = {}

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        """Return the row and column indices, on a device."""
        if device not in self._uploaded:  # a model's layers may lie on several
            self._uploaded[device] = tuple(upload(self._cells, device))
        return self._uploaded[device]

    def of(self, states: Tensor) -> Tensor:
        """Pick the selected positions out of a batch's states."""
        return states[self.on(states.device)]


def is_plain(layer: nn.Module | None) -> bool:
    """Tell whether a layer is an ordinary Linear or Conv1D, neither quantised nor adapted."""
    weight = getattr(layer, "weight", None)
    return (
        type(layer) in (nn.Linear, Conv1D)
        and type(weight) is nn.Parameter
        and weight.is_floating_point()
        and not hasattr(layer, "quantization_scheme")
    )


@contextmanager
def narrowed_layers(layers: Sequence[nn.Module], selection: Selection) -> Iterator[None]:
    """Make linear layers compute only the selected positions, and give zero at the others."""
    shapes: dict[nn.Module, torch.Size] = {}

    def keep_selected_inputs(layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
        if args[0].dim() != 3:
            return None
        shapes[layer] = args[0].shape[:2]
        return selection.of(args[0])

    def scatter_outputs_back(layer: nn.Module, _: object, output: Tensor) -> Tensor:
        if layer not in shapes:
            return output
        whole = output.new_zeros((*shapes.pop(layer), output.shape[-1]))
        whole[selection.on(whole.device)] = output
        return whole

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(keep_selected_inputs))
            hooks.enter_context(layer.register_forward_hook(scatter_outputs_back))
        yield


class OutputLayer:
    """Computes logits only where they are read, in float32. Valid while the weights stay."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, *, is_last_step: bool) -> None:
        """Wrap the model's LM head. `is_last_step` says that nothing alters its logits later."""
        self._layer: Any = model.get_output_embeddings()
        # A quantised, adapted, sharded or offloaded layer keeps its own code.
        is_ours = (
            is_plain(self._layer)
            and not self._layer.weight.is_meta
            and len(self._layer.weight) == model.config.get_text_config().vocab_size
        )
        self._in_blocks = is_ours and is_last_step and not _is_hooked(model, self._layer)
        self._widens = is_ours and dtype in _HALF  # half-precision logits often tie

    @contextmanager
    def narrowed(self, selection: Selection) -> Iterator[list[Tensor]]:
        """In a `with` block, run the LM head only at the selected positions of the batch.

        The yielded list receives their hidden states. It stays empty if the model does not call its
        head on a batch. What the model does to its logits afterwards, such as soft-capping, is
        kept.
        """
        selected: list[Tensor] = []

        def keep_selected_states(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
            if args[0].dim() != 3:
                return None
            selected.append(selection.of(args[0]))
            return selected[0][None, :0] if self._widens or self._in_blocks else selected[0][None]

        def replace_by_float32_logits(*_: object) -> Tensor | None:
            is_due = selected and self._widens and not self._in_blocks
            return self._float32_logits(selected[0])[None] if is_due else None

        with ExitStack() as hooks:
            if self._layer is not None:
                hooks.enter_context(self._layer.register_forward_pre_hook(keep_selected_states))
                hooks.enter_context(self._layer.register_forward_hook(replace_by_float32_logits))
            yield selected

    def logit_blocks(self, states: Tensor, model_logits: Tensor) -> Iterator[Tensor]:
        """Yield the selected positions' float32 logits, in vocabulary slices where possible."""
        if not self._in_blocks:
            yield model_logits[0].float()
            return
        size = max(_FEWEST_WORDS_PER_BLOCK, _LOGITS_PER_BLOCK // len(states))
        for start in range(0, len(self._layer.weight), size):
            yield self._float32_logits(states, slice(start, start + size))

    def _float32_logits(self, states: Tensor, words: slice = slice(None)) -> Tensor:
        """Multiply hidden states by the output layer, or by its rows for some `words`."""
        weight, bias = self._layer.weight, self._layer.bias
        with torch.autocast(weight.device.type, enabled=False):
            if not torch.is_grad_enabled() and _gives_float32(weight.device, weight.dtype):
                logits = torch.mm(states.to(weight), weight[words].T, out_dtype=torch.float32)
            else:
                logits = states.to(self._float32_weight) @ self._float32_weight[words].T
        return (logits if bias is None else logits.add_(bias[words])).float()

    @cached_property
    def _float32_weight(self) -> Tensor:
        """The layer's matrix in float32, or as it is if it is in float64."""
        weight: Tensor = self._layer.weight
        return weight.to(torch.promote_types(weight.dtype, torch.float32))


def _is_hooked(model: nn.Module, layer: nn.Module) -> bool:
    """Tell whether `layer` has a patched `forward`, or it or a parent has a forward hook."""
    hooked = (part for part in model.modules() if part._forward_hooks)
    return "forward" in vars(layer) or any(layer in part.modules() for part in hooked)


@cache
def _gives_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether `dtype` is half precision and `torch.mm` on `device` can output float32."""
    ones = torch.ones((8, 8), device=device, dtype=dtype)
    try:
        torch.mm(ones, ones, out_dtype=torch.float32)
    except (RuntimeError, TypeError):  # another device, or a torch before 2.8
        return False
    return dtype in _HALF


def target_scores(logit_blocks: Iterable[Tensor], places: Ints, targets: Ints) -> Tensor:
    """Return each target token's log-probability, and how far its logit is below the highest.

    `logit_blocks` are consecutive slices of the vocabulary. `places` has each target's row in them.
    """
    start, maxima, sums = 0, [], []
    for block in logit_blocks:
        if not start:
            lines, tokens = upload(np.stack([places, targets]), block.device)
            chosen = block.new_empty(len(targets))
        # A target takes a value from each block up to its own, and keeps the last.
        found = block[lines, (tokens - start).clamp(0, block.shape[1] - 1)]
        chosen = torch.where(tokens >= start, found, chosen)
        # The floor is for a block of padding words that are all minus infinity.
        maxima.append(block.amax(dim=-1).clamp(min=torch.finfo(block.dtype).min))
        sums.append(block.sub_(maxima[-1][:, None]).exp_().sum(dim=-1))
        start += block.shape[1]
    best = torch.stack(maxima).amax(dim=0)
    log_norm = (torch.stack(sums) * (torch.stack(maxima) - best).exp()).sum(dim=0).log()
    below_best = chosen - best[lines]
    return torch.stack([below_best - log_norm[lines], below_best])
