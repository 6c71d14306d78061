"""Hashes a model's weights, to tell one checkpoint from another.

There are two hashes, because stored fingerprints and MEND checkpoints hold the fast one, and
stored signatures hold the other.
"""

import hashlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

# A CPU is quickest on blocks that fit its cores' caches, and a GPU on fewer, larger ones.
_NUMBERS_PER_THREAD = 2**17
_NUMBERS_ON_A_GPU = 2**20


def checksum(module: nn.Module) -> str:
    """Hash the sums of each tensor's rows and columns, with its bits read as whole numbers.

    Whole numbers sum exactly, so every device agrees. Only the sums leave the device.
    """
    content = hashlib.sha256()
    for part in module.modules():
        with align_module_device(part):  # loads weights that are offloaded
            for weight in chain(part.parameters(recurse=False), _own_saved_buffers(part)):
                for tensor in _plain_tensors(weight.detach()):
                    content.update(_row_and_column_sums(tensor).cpu().numpy().tobytes())
    return content.hexdigest()[:16]


def signature_hash(module: nn.Module) -> str:
    """Return the SHA-256 of a module's parameters in float32, to identify a helper model."""
    content = hashlib.sha256()
    for parameter in module.parameters():
        content.update(parameter.detach().float().contiguous().numpy().data)
    return content.hexdigest()


def _own_saved_buffers(module: nn.Module) -> Iterator[Tensor]:
    """Yield the persistent buffers registered directly on `module`, not on its submodules."""
    # They hold some quantised weights. Those that are not saved are caches, and change with use.
    unsaved = module._non_persistent_buffers_set
    return (buffer for name, buffer in module.named_buffers(recurse=False) if name not in unsaved)


def _plain_tensors(tensor: Any) -> Iterator[Tensor]:
    """Yield the non-empty ordinary tensors inside a sharded or quantised one, or itself."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_tensors(getattr(tensor, name))
    elif isinstance(tensor, Tensor) and tensor.numel():
        yield tensor.as_subclass(Tensor)


def _row_and_column_sums(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1).contiguous()
    numbers = rows.view(torch.uint8 if rows.element_size() == 1 else torch.int16)
    by_row, by_column = [], numbers.new_zeros(numbers.shape[1], dtype=torch.int32)
    at_once = _NUMBERS_PER_THREAD * torch.get_num_threads() if tensor.is_cpu else _NUMBERS_ON_A_GPU
    for block in torch.split(numbers, max(1, at_once // numbers.shape[1])):
        wide = block.int()
        by_row.append(wide.sum(dim=1, dtype=torch.int32))
        by_column += wide.sum(dim=0, dtype=torch.int32)
    return torch.cat([*by_row, by_column])
