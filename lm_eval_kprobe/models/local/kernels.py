"""Faster kernels for the same arithmetic, on a CPU."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

PackedWeights = dict[Tensor, Tensor]
"""Copies of weights in oneDNN's own layout. They go stale if the weights are written to."""

_QUERIES_PER_BLOCK = 128
_PACKED_FOR_TOKENS = 1024
_SMALLEST_VOCABULARY = 25_000


@contextmanager
def cpu_kernels(
    model: PreTrainedModel, *, looks_left_only: bool, packed: PackedWeights | None = None
) -> Iterator[None]:
    """Use them inside the `with` block, and fill `packed`. The model is left as it was."""
    with ExitStack() as stack:
        if model.device.type == "cpu":
            for module in model.modules():
                # GPT-2's activation is written as eight operations, and torch has it as one.
                if type(module) is NewGELUActivation and "forward" not in vars(module):
                    module.forward = partial(functional.gelu, approximate="tanh")
                    stack.callback(delattr, module, "forward")
            if not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")):
                stack.enter_context(_Inference(looks_left_only, packed))
        yield


class _Inference(TorchFunctionMode):
    def __init__(self, looks_left_only: bool, packed: PackedWeights | None) -> None:
        attend = functional.scaled_dot_product_attention
        self._kernels: dict[object, Callable[..., Tensor]] = {
            torch.addmm: _addmm,
            functional.gelu: _gelu,
            functional.linear: partial(_onednn_linear, packed)
            if _prefers_onednn()
            else functional.linear,
            attend: _leftward_attention if looks_left_only else attend,
        }

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if kernel := self._kernels.get(func):
            tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
            dtypes = {tensor.dtype for tensor in tensors} - {torch.bool}
            if all(map(_is_plain, tensors)) and len(dtypes) == 1:
                if (dtype := dtypes.pop()) == torch.float32:
                    return kernel(*args, **kwargs)
                if _is_emulated(dtype):
                    # As a GPU does: sum in float32, and round the result.
                    widened = {name: _widened(value) for name, value in kwargs.items()}
                    return kernel(*map(_widened, args), **widened).to(dtype)
        return func(*args, **kwargs)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu


def _widened(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


@cache
def _is_emulated(dtype: torch.dtype) -> bool:
    """Tell whether this processor lacks a half-precision type, which torch then runs slowly."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    is_native = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
    return is_native is not None and not is_native()


@cache
def _prefers_onednn() -> bool:
    """Decide by the maker, not by a race, so that a machine always gives the same digits.

    torch's default, MKL, is tuned for Intel's processors.
    """
    name = (
        torch.cpu.get_capabilities()["cpu_name"] if hasattr(torch.cpu, "get_capabilities") else ""
    )
    return "AMD" in name and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _onednn_linear(
    packed: PackedWeights | None, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    is_usual = input.dim() > 1 and input.numel() and weight.dim() == 2 and weight.is_contiguous()
    # oneDNN's longer sums round more. In GPT-2's large logits, that passes 1e-4 per token.
    if not is_usual or len(weight) >= _SMALLEST_VOCABULARY:
        return functional.linear(input, weight, bias)
    if packed is not None and isinstance(weight, nn.Parameter):
        if weight not in packed:
            packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKED_FOR_TOKENS)
        weight = packed[weight]
    product: Tensor = torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return product


def _addmm(bias: Tensor, states: Tensor, weight: Tensor, **scales: Any) -> Tensor:
    return torch.addmm(bias, states, weight, **scales) if scales else (states @ weight).add_(bias)


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Use (1 + tanh z) / 2 = sigmoid 2z, since torch's tanh is slow."""
    if approximate != "tanh":
        return functional.gelu(input)
    slope = 2 * math.sqrt(2 / math.pi)
    factor = torch.addcmul(input.new_tensor(slope), input, input, value=0.044715 * slope)
    return factor.mul_(input).sigmoid_().mul_(input)


def _leftward_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Skip the keys to the right of each block of queries, which a dense mask only hides."""
    attend, length = functional.scaled_dot_product_attention, query.shape[-2]
    if attn_mask is None or attn_mask.shape[-2:] != (length, length):
        return attend(query, key, value, attn_mask, *args, **kwargs)
    blocks = []
    for start in range(0, length, _QUERIES_PER_BLOCK):
        own, seen = slice(start, end := start + _QUERIES_PER_BLOCK), slice(end)
        visible = (key[..., seen, :], value[..., seen, :], attn_mask[..., own, seen])
        blocks.append(attend(query[..., own, :], *visible, *args, **kwargs))
    return torch.cat(blocks, dim=-2)
