"""Faster kernels for the same arithmetic, for float32 models on a CPU."""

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

_QUERIES_PER_BLOCK = 128


@contextmanager
def cpu_kernels(model: PreTrainedModel, *, looks_left_only: bool) -> Iterator[None]:
    """Use them inside the `with` block. The model is left as it was."""
    with ExitStack() as stack:
        if model.device.type == "cpu" and model.dtype == torch.float32:
            for module in model.modules():
                # GPT-2's activation is written as eight operations, and torch has it as one.
                if type(module) is NewGELUActivation and "forward" not in vars(module):
                    module.forward = partial(functional.gelu, approximate="tanh")
                    stack.callback(delattr, module, "forward")
            if not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")):
                stack.enter_context(_Inference(looks_left_only))
        yield


class _Inference(TorchFunctionMode):
    def __init__(self, looks_left_only: bool) -> None:
        self._kernels: dict[object, Callable[..., Tensor]] = {torch.addmm: _addmm}
        if _prefers_onednn():
            self._kernels[functional.linear] = _onednn_linear
        if looks_left_only:
            self._kernels[functional.scaled_dot_product_attention] = _leftward_attention

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kernel = self._kernels.get(func)
        if kernel is None or not all(_is_plain(arg) for arg in args if isinstance(arg, Tensor)):
            kernel = func
        return kernel(*args, **(kwargs or {}))


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
    )


@cache
def _prefers_onednn() -> bool:
    """Decide by the maker, not by a race, so that a machine always gives the same digits.

    torch's default, MKL, is tuned for Intel's processors.
    """
    name = str(getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name"))
    return "AMD" in name and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (input.dim() > 1 and input.numel() and weight.dim() == 2 and weight.is_contiguous()):
        return functional.linear(input, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return product


def _addmm(bias: Tensor, states: Tensor, weight: Tensor, **scales: Any) -> Tensor:
    return torch.addmm(bias, states, weight, **scales) if scales else (states @ weight).add_(bias)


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
