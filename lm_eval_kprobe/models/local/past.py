"""What a model has cached of some rows, for other rows to go on from."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from lm_eval_kprobe.models.local.device import upload

# transformers renamed it within version 5.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class Past:
    name: str
    """The argument under which the model takes its cache."""
    cache: Any
    length: int
    """The number of tokens behind each of the cache's lines."""

    @staticmethod
    def left_by(output: Any, length: int) -> "Past":
        for name in _CACHE_NAMES:
            if name in output:
                return Past(name, output[name], length)
        raise ValueError("the model returns no cache")

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield what the cache's layers hold for their lines, each under the name of its kind."""
        for layer in getattr(self.cache, "layers", ()):
            for kind, field in vars(layer).items():
                for value in field.values() if isinstance(field, dict) else (field,):
                    if isinstance(value, torch.Tensor) and value.dim() > 1:
                        yield kind, value

    def branch(self, lines: Sequence[int], device: torch.device) -> Self:
        """Return a copy with the given lines, which may repeat. A pass uses up its copy."""
        # Reordering replaces these tensors, so they need not be copied first.
        cache = deepcopy(self.cache, {id(tensor): tensor for _, tensor in self.tensors()})
        cache.reorder_cache(upload(np.array(lines), device))
        return replace(self, cache=cache)
