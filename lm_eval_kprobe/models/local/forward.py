"""One forward pass: its rows of tokens, its KV cache, and the scores that are read from it."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lm_eval_kprobe.models.local.cpu_kernels import faster_kernels
from lm_eval_kprobe.models.local.logits import (
    OutputLayer,
    Selection,
    is_plain,
    narrowed_layers,
    upload,
)
from lm_eval_kprobe.models.queries import Bools, Floats, Ints
from lm_eval_kprobe.models.tokens import Tokens

# transformers renamed it within version 5.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")

# What decoders and BERT's family call a block's MLP, and its attention's query and output.
_OWN_POSITION_ONLY = {"mlp", "intermediate", "output", "query", "q_proj", "o_proj", "c_proj"}


def input_device(model: PreTrainedModel) -> torch.device:
    """Return the device for a model's input, even if its first layers are offloaded."""
    hooks = (getattr(part, "_hf_hook", None) for part in model.modules())
    runs_on = (getattr(hook, "execution_device", None) for hook in hooks)
    if model.device.type == "meta":
        return torch.device(next((device for device in runs_on if device is not None), "meta"))
    return torch.device(model.device)


@dataclass(frozen=True)
class Row:
    """One input sequence, and the question "how likely is this target at this column?"."""

    tokens: Sequence[int]
    columns: Ints
    targets: Ints
    depths: Sequence[int] | None = None
    """Set if the row is a tree in depth-first order: each token's distance from its root."""
    parent: int | None = None
    """The number of the row that this one continues, from the state that the model cached."""

    @staticmethod
    def continuing(context: Tokens, answer: Tokens) -> "Row":
        """Build the row that scores each token of `answer` after `context` in a causal model."""
        columns = len(context) - 1 + np.arange(len(answer))
        return Row(context + answer[:-1], columns, np.array(answer))

    def first_read(self) -> "Row":
        """Return a copy that scores only the first target token, without the input after it."""
        return Row(self.tokens[: self.columns[0] + 1], self.columns[:1], self.targets[:1])


ANY_ROW = Row.continuing(tuple(range(10, 18)), (0,))
"""For self-checks in which the words do not matter."""


@dataclass(frozen=True)
class Readout:
    """For each token that was asked for, its score and whether no other token has a higher."""

    logprobs: Floats
    is_greedy: Bools

    @staticmethod
    def join(parts: Sequence["Readout"]) -> "Readout":
        """Concatenate several sets of per-token scores into one."""
        return Readout(
            np.concatenate([part.logprobs for part in parts]),
            np.concatenate([part.is_greedy for part in parts]),
        )

    def take(self, order: Ints) -> "Readout":
        """Return the per-token scores at the indices `order`."""
        return Readout(self.logprobs[order], self.is_greedy[order])

    def split(self, sizes: Sequence[int]) -> list["Readout"]:
        """Cut the per-token scores into consecutive parts of these sizes."""
        spans = pairwise(accumulate(sizes, initial=0))
        return [Readout(self.logprobs[a:b], self.is_greedy[a:b]) for a, b in spans]


@dataclass(frozen=True)
class KvCache:
    """The keys, values or recurrent states that a pass leaves, with one line per row."""

    name: str
    """The argument under which the model takes its cache."""
    cache: Any
    length: int
    """The number of tokens behind each of the cache's lines."""

    @staticmethod
    def left_by(output: Any, length: int) -> "KvCache":
        """Take the cache out of a model's output, or raise ValueError if it has none."""
        for name in _CACHE_NAMES:
            if name in output:
                return KvCache(name, output[name], length)
        raise ValueError("the model returns no cache")

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield (attribute name, tensor) for each layer's keys, values and recurrent states."""
        for layer in getattr(self.cache, "layers", ()):
            for kind, field in vars(layer).items():
                for value in field.values() if isinstance(field, dict) else (field,):
                    if isinstance(value, torch.Tensor) and value.dim() > 1:
                        yield kind, value

    def branch(self, lines: Sequence[int], device: torch.device) -> Self:
        """Return a copy of the cache with only the batch rows `lines`, which may repeat."""
        # Reordering replaces these tensors, so they need not be copied first.
        cache = deepcopy(self.cache, {id(tensor): tensor for _, tensor in self.tensors()})
        cache.reorder_cache(upload(np.array(lines), device))
        return replace(self, cache=cache)


def blocks(model: PreTrainedModel) -> nn.ModuleList:
    """Return the model's stack of layers, or an empty one if it has no such thing."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    decoder = model.get_decoder()
    if decoder is model.get_output_embeddings():  # which ModernBERT calls its decoder
        decoder = model.base_model
    stacks = (m for m in decoder.modules() if isinstance(m, nn.ModuleList))
    return next((stack for stack in stacks if len(stack) == depth), nn.ModuleList())


def final_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the last block's linear layers that need to run only where logits are wanted."""
    return [
        module
        for block in blocks(model)[-1:]
        for name, module in block.named_modules()
        if _OWN_POSITION_ONLY.intersection(name.split(".")) and is_plain(module)
    ]


@dataclass(frozen=True)
class Pass:
    """What one forward pass gives."""

    logit_blocks: Iterable[Tensor]
    """Float32 logits of the distinct columns that are read, in parts of the vocabulary."""
    places: Ints
    """Each read's line of the logits."""
    kv_cache: KvCache | None

    def logits(self) -> Tensor:
        """Return the logits of the whole vocabulary. They can be taken only once."""
        return torch.cat(list(self.logit_blocks), dim=-1)


@dataclass(frozen=True)
class Forward:
    """Runs forward passes on rows. Valid while the output layer stays as it is."""

    model: PreTrainedModel
    output_layer: OutputLayer
    causal: bool
    autocast: torch.dtype | None
    final_layers: Sequence[nn.Module]
    """Layers that may skip unread columns, since no other column depends on their results."""
    always_caches: bool
    """Whether plain rows are run with a cache, even if no row goes on from it."""

    def __call__(
        self, rows: Sequence[Row], kv_cache: KvCache | None = None, keep: bool = False
    ) -> Pass:
        """Run one pass, going on from `kv_cache`. With `keep`, return the rows' new cache."""
        width, device = max(len(row.tokens) for row in rows), input_device(self.model)
        start = kv_cache.length if kv_cache else 0
        read = np.concatenate([number * width + row.columns for number, row in enumerate(rows)])
        cells, places = np.unique(read, return_inverse=True)
        if not len(cells):  # some kernels take no empty input
            cells = np.zeros(1, dtype=np.intp)
        selection = Selection(cells // width, cells % width - width)
        mostly_unread = 2 * len(cells) < len(rows) * width
        tokens = _padded([row.tokens for row in rows], device)
        if kv_cache or keep or (self.always_caches and rows[0].depths is None):
            # Right padding needs no mask.
            inputs = {"use_cache": True} | ({kv_cache.name: kv_cache.cache} if kv_cache else {})
            if takes_positions(self.model):  # not every model counts on from its cache
                positions = np.tile(range(start, start + width), (len(rows), 1))
                inputs["position_ids"] = upload(positions, device)
        else:
            inputs = self._inputs_without_cache(rows, width, device)
        with (
            autocasting(self.model, self.autocast),
            faster_kernels(self.model, len(rows) * width),
            narrowed_layers(self.final_layers if mostly_unread else (), selection),
            self.output_layer.narrowed(selection) as selected,
        ):
            output = self.model(input_ids=tokens, **inputs)
        blocks: Iterable[Tensor] = (
            self.output_layer.logit_blocks(selected[0], output.logits)
            if selected
            else [selection.of(output.logits).float()]
        )
        return Pass(blocks, places, KvCache.left_by(output, start + width) if keep else None)

    def _inputs_without_cache(
        self, rows: Sequence[Row], width: int, device: torch.device
    ) -> dict[str, Any]:
        """Return the attention mask, if a pass needs one, and for packed rows the position ids."""
        inputs: dict[str, Any] = {"use_cache": False} if self.causal else {}
        is_padded = any(len(row.tokens) < width for row in rows)
        if rows[0].depths is not None:
            depths = [row.depths or () for row in rows]
            ends = _padded([_subtree_ends(own, width) for own in depths], device)
            inputs["attention_mask"] = _ancestor_mask(ends, self.model.dtype)
            inputs["position_ids"] = _padded(depths, device)
        elif self.causal or is_padded or not waits_for_mask(self.model):
            inputs["attention_mask"] = _padded([[1] * len(row.tokens) for row in rows], device)
        return inputs


def autocasting(model: PreTrainedModel, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Run a model in mixed precision inside a `with` block, if a `dtype` is given."""
    return torch.autocast(input_device(model).type, dtype) if dtype else nullcontext()


def unwrapped(model: Any) -> Any:
    """Return the transformers model inside a PEFT wrapper, or else the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def takes_positions(model: PreTrainedModel) -> bool:
    """Tell whether a model can be given each token's position."""
    return "position_ids" in inspect.signature(unwrapped(model).forward).parameters


def waits_for_mask(model: PreTrainedModel) -> bool:
    """Tell whether passing an attention mask makes the CPU wait for the GPU, as under SDPA."""
    return bool(model.config.get_text_config()._attn_implementation != "eager")


def runs_ahead(model: PreTrainedModel) -> bool:
    """Tell whether the model is on an accelerator, which computes while Python goes on."""
    return input_device(model).type != "cpu"


def _padded(sequences: Sequence[Sequence[int]], device: torch.device) -> torch.Tensor:
    """Return sequences as one tensor, padded with zeros on the right."""
    lines = np.zeros((len(sequences), max(map(len, sequences))), dtype=np.int64)
    for line, sequence in zip(lines, sequences, strict=True):
        line[: len(sequence)] = sequence
    return upload(lines, device)


def _subtree_ends(depths: Sequence[int], width: int) -> list[int]:
    """For each token of a depth-first row, find the first later one that is no deeper."""
    ends, path = [len(depths)] * len(depths), list[int]()
    for column, depth in enumerate(depths):
        while len(path) > depth:
            ends[path.pop()] = column
        path.append(column)
    return [*ends, *range(len(depths) + 1, width + 1)]  # a pad attends to itself alone


def _ancestor_mask(ends: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Build the additive 4D mask in which each token sees only itself and its ancestors."""
    order = torch.arange(ends.shape[1], device=ends.device)
    hidden = (order[:, None] < order) | (order[:, None] >= ends[:, None, :])
    mask = torch.zeros(hidden.shape, dtype=dtype, device=ends.device)
    return mask.masked_fill_(hidden, torch.finfo(dtype).min)[:, None]
