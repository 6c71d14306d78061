"""One pass of rows through a model, with the output layer run only where it is read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from lm_eval_kprobe.scoring.rows import Row

_VOCABULARY_SLICE = 16_384


def forward(
    model: PreTrainedModel, rows: Sequence[Row], *, causal: bool, autocast: torch.dtype | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return float32 logits for the distinct columns that are read, and each read's place there."""
    width = max(len(row.tokens) for row in rows)
    read = np.concatenate([number * width + row.columns for number, row in enumerate(rows)])
    cells, places = map(torch.from_numpy, np.unique(read, return_inverse=True))
    inputs = _inputs(model, rows, width) | ({"use_cache": False} if causal else {})

    def select(states: torch.Tensor) -> torch.Tensor:
        # Columns count from the right, since prompt tuning adds positions on the left.
        return states[cells // width, cells % width - width]

    widen = _widens(model, autocast or model.dtype)
    with (
        torch.autocast(model.device.type, autocast, enabled=bool(autocast)),
        _narrowed(model.get_output_embeddings(), select, widen) as selected,
    ):
        logits: torch.Tensor = model(**inputs).logits
    return (logits[0] if selected else select(logits)).float(), places.to(logits.device)


def _inputs(model: PreTrainedModel, rows: Sequence[Row], width: int) -> dict[str, Any]:
    def padded(sequences: Sequence[Sequence[int]]) -> torch.Tensor:
        lines = [[*sequence, *[0] * (width - len(sequence))] for sequence in sequences]
        return torch.tensor(lines, device=model.device)

    input_ids = padded([row.tokens for row in rows])
    if rows[0].depths is None:
        mask = padded([[1] * len(row.tokens) for row in rows])
        return {"input_ids": input_ids, "attention_mask": mask}
    # Padding has depth 0, which makes each pad a root that nothing attends to.
    depths = padded([row.depths or () for row in rows])
    mask = _ancestor_mask(depths, model.dtype)
    return {"input_ids": input_ids, "attention_mask": mask, "position_ids": depths}


def _widens(model: PreTrainedModel, dtype: torch.dtype) -> bool:
    """Tell whether to compute the logits in float32, since half-precision ones often tie.

    An output layer that is quantised, adapted, sharded or offloaded keeps its own code.
    """
    layer = model.get_output_embeddings()
    return (
        dtype in (torch.float16, torch.bfloat16)
        and type(layer) is torch.nn.Linear
        and type(layer.weight) is torch.nn.Parameter
        and not layer.weight.is_meta
        and layer.out_features == model.config.get_text_config().vocab_size
    )


def _ancestor_mask(depths: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Let each token of a depth-first row attend to itself and its ancestors only."""
    order = torch.arange(depths.shape[1], device=depths.device)
    # A token's subtree ends at the first later token that is no deeper than it.
    outside = (order[:, None] > order) & (depths[:, :, None] <= depths[:, None, :])
    hidden = (order[:, None] < order) | outside.cummax(dim=1).values
    mask = torch.zeros(hidden.shape, dtype=dtype, device=depths.device)
    return mask.masked_fill_(hidden, torch.finfo(dtype).min)[:, None]


@contextmanager
def _narrowed(
    layer: torch.nn.Module | None, select: Callable[[torch.Tensor], torch.Tensor], widen: bool
) -> Iterator[list[torch.Tensor]]:
    """Make the output layer compute only the selected positions, in float32 if `widen`.

    Hooks keep whatever the model does to its logits afterwards, such as soft-capping. The yielded
    list stays empty if the model does not call the layer on a batch of rows.
    """
    selected: list[torch.Tensor] = []

    def before(_: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor | None:
        if args[0].dim() != 3:
            return None
        selected.append(select(args[0])[None])
        return selected[0][:, :1] if widen else selected[0]

    def after(linear: Any, *_: object) -> torch.Tensor | None:
        if not (widen and selected):
            return None
        states = selected[0].to(linear.weight.device, torch.float32)
        logits = states.new_empty((*states.shape[:2], linear.out_features))
        with torch.autocast(states.device.type, enabled=False):
            for start in range(0, linear.out_features, _VOCABULARY_SLICE):
                words = slice(start, start + _VOCABULARY_SLICE)
                logits[..., words] = states @ linear.weight[words].float().T
        return logits if linear.bias is None else logits.add_(linear.bias)

    with ExitStack() as hooks:
        if layer is not None:
            hooks.enter_context(layer.register_forward_pre_hook(before))
            hooks.enter_context(layer.register_forward_hook(after))
        yield selected
