"""One pass of rows through a model, with the output layer run only where it is read."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from lm_eval_kprobe.models.local.cpu_kernels import faster_kernels
from lm_eval_kprobe.models.local.device import input_device, upload
from lm_eval_kprobe.models.local.narrowing import Selection, narrowed_layers
from lm_eval_kprobe.models.local.output_layer import OutputLayer
from lm_eval_kprobe.models.local.past import Past
from lm_eval_kprobe.models.local.rows import Row
from lm_eval_kprobe.models.queries import Ints


@dataclass(frozen=True)
class Pass:
    logits: torch.Tensor
    """In float32, for the distinct columns that are read."""
    places: Ints
    """Each read's line of the logits."""
    past: Past | None


class Forward:
    """Runs passes, as long as the weights stay as they are."""

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        causal: bool,
        autocast: torch.dtype | None,
        final_layers: Sequence[torch.nn.Module] = (),
    ) -> None:
        """No other column depends on what `final_layers` give for one, so they skip unread ones."""
        self.causal = causal
        self._model, self._autocast, self._final_layers = model, autocast, final_layers
        self._output_layer = OutputLayer(model, autocast or model.dtype)

    def __call__(self, rows: Sequence[Row], past: Past | None = None, keep: bool = False) -> Pass:
        """Go on from `past`, which has a line for each row. `keep` needs rows of one length."""
        model, width = self._model, max(len(row.tokens) for row in rows)
        start = past.length if past else 0
        read = np.concatenate([number * width + row.columns for number, row in enumerate(rows)])
        cells, places = np.unique(read, return_inverse=True)
        if not len(cells):  # some kernels take no empty input
            cells = np.zeros(1, dtype=np.intp)
        selection = Selection(cells // width, cells % width - width)
        mostly_unread = 2 * len(cells) < len(rows) * width
        tokens = _padded([row.tokens for row in rows], width, input_device(model))
        if past or keep:
            inputs = _continuing(model, len(rows), range(start, start + width), past)
        else:
            inputs = _layout(model, rows, width) | ({"use_cache": False} if self.causal else {})
        with (
            torch.autocast(input_device(model).type, self._autocast)
            if self._autocast
            else nullcontext(),
            faster_kernels(model, len(rows) * width),
            narrowed_layers(self._final_layers if mostly_unread else (), selection),
            self._output_layer.narrowed(selection) as selected,
        ):
            output = model(input_ids=tokens, **inputs)
        logits = output.logits[0] if selected else selection.of(output.logits)
        return Pass(logits.float(), places, Past.left_by(output, start + width) if keep else None)


def takes_positions(model: PreTrainedModel) -> bool:
    # A PEFT wrapper hides the signature.
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return "position_ids" in inspect.signature(base.forward).parameters


def _padded(sequences: Sequence[Sequence[int]], width: int, device: torch.device) -> torch.Tensor:
    lines = np.zeros((len(sequences), width), dtype=np.int64)
    for line, sequence in zip(lines, sequences, strict=True):
        line[: len(sequence)] = sequence
    return upload(lines, device)


def _continuing(
    model: PreTrainedModel, rows: int, positions: range, past: Past | None
) -> dict[str, Any]:
    """No mask is needed, since padding on the right reaches no score."""
    inputs = {"use_cache": True} | ({past.name: past.cache} if past else {})
    if takes_positions(model):  # not every model counts on from its cache
        inputs["position_ids"] = upload(np.tile(positions, (rows, 1)), input_device(model))
    return inputs


def _layout(model: PreTrainedModel, rows: Sequence[Row], width: int) -> dict[str, Any]:
    if rows[0].depths is None:
        ones = [[1] * len(row.tokens) for row in rows]
        return {"attention_mask": _padded(ones, width, input_device(model))}
    depths = [row.depths or () for row in rows]
    ends = _padded([_subtree_ends(own, width) for own in depths], width, input_device(model))
    positions = _padded(depths, width, input_device(model))
    return {"attention_mask": _ancestor_mask(ends, model.dtype), "position_ids": positions}


def _subtree_ends(depths: Sequence[int], width: int) -> list[int]:
    """For each token of a depth-first row, find the first later one that is no deeper."""
    ends, path = [len(depths)] * len(depths), list[int]()
    for column, depth in enumerate(depths):
        while len(path) > depth:
            ends[path.pop()] = column
        path.append(column)
    return [*ends, *range(len(depths) + 1, width + 1)]  # a pad attends to itself alone


def _ancestor_mask(ends: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Let each token attend to itself and its ancestors only."""
    order = torch.arange(ends.shape[1], device=ends.device)
    hidden = (order[:, None] < order) | (order[:, None] >= ends[:, None, :])
    mask = torch.zeros(hidden.shape, dtype=dtype, device=ends.device)
    return mask.masked_fill_(hidden, torch.finfo(dtype).min)[:, None]
