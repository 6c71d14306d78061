"""Faster kernels for the same arithmetic, on a CPU. KPROBE_CPU_KERNELS=0 turns them off."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter, functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

_PRODUCTS = (torch.addmm, functional.linear, functional.scaled_dot_product_attention)
# In a shorter pass, converting the weights takes longer than the faster products save.
_TOKENS_WORTH_WIDENING = 64


@contextmanager
def faster_kernels(module: PreTrainedModel, tokens: int = 1) -> Iterator[None]:
    """Use faster CPU kernels for a pass of so many tokens, inside a `with` block."""
    with ExitStack() as stack:
        if module.device.type == "cpu" and os.environ.get("KPROBE_CPU_KERNELS") != "0":
            for part in module.modules():
                # GPT-2's activation is written as eight operations, and torch has it as one.
                if type(part) is NewGELUActivation and "forward" not in vars(part):
                    part.forward = partial(functional.gelu, approximate="tanh")
                    stack.callback(delattr, part, "forward")
            dtype, is_long = module.dtype, tokens >= _TOKENS_WORTH_WIDENING
            is_slow = _is_emulated(dtype) or (is_long and _is_emulated_with_avx512(dtype))
            if is_slow and not torch.is_autocast_enabled("cpu"):
                stack.enter_context(_Widening(dtype))
        yield


def lacks_instructions(module: PreTrainedModel) -> bool:
    """Tell whether the model is on a CPU that has no instructions for its precision."""
    dtype = module.dtype
    return module.device.type == "cpu" and (_is_emulated(dtype) or _is_emulated_with_avx512(dtype))


class _Widening(TorchFunctionMode):
    """Sums half-precision products in float32 and rounds them, as a GPU does."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Run matrix products and attention in float32 and cast back. Pass other calls on."""
        kwargs = kwargs or {}
        if func in _PRODUCTS and all(map(self._is_plain, (*args, *kwargs.values()))):
            wide = {name: _widened(value) for name, value in kwargs.items()}
            return func(*map(_widened, args), **wide).to(self._dtype)
        return func(*args, **kwargs)

    def _is_plain(self, value: object) -> bool:
        """Tell whether an argument is safe to upcast: no tensor subclass, no other float dtype."""
        if not isinstance(value, Tensor):
            return True
        if not value.numel():  # as the output layer's own call, whose work is done elsewhere
            return False
        return type(value) in (Tensor, Parameter) and value.dtype in (self._dtype, torch.bool)


def _widened(value: object) -> object:
    """Convert a floating-point tensor to float32, and leave anything else alone."""
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


@cache
def _is_emulated(dtype: torch.dtype) -> bool:
    """Tell whether this CPU lacks instructions for a half-precision type."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    is_native = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", None)
    return is_native is not None and not is_native()


@cache
def _is_emulated_with_avx512(dtype: torch.dtype) -> bool:
    """Tell whether `dtype` is bfloat16 on an AVX-512 CPU without native bfloat16 support."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return dtype == torch.bfloat16 and has_avx512 and not torch.cpu._is_avx512_bf16_supported()
