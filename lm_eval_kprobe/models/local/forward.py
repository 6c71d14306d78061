"""One pass of rows through a model, with the output layer run only where it is read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from lm_eval_kprobe.models.local.half_precision import widened_products
from lm_eval_kprobe.models.local.narrowing import Selection, narrowed_head, narrowed_layers
from lm_eval_kprobe.models.local.rows import Row


def forward(
    model: PreTrainedModel,
    rows: Sequence[Row],
    *,
    causal: bool,
    autocast: torch.dtype | None,
    final_layers: Sequence[torch.nn.Module] = (),
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return float32 logits for the distinct columns that are read, and each read's place there.

    No other column depends on what `final_layers` give for a column, so they may skip unread ones.
    """
    width = max(len(row.tokens) for row in rows)
    read = np.concatenate([number * width + row.columns for number, row in enumerate(rows)])
    cells, places = map(torch.from_numpy, np.unique(read, return_inverse=True))
    selection = Selection(cells // width, cells % width - width)
    mostly_unread = 2 * len(cells) < len(rows) * width
    inputs = _inputs(model, rows, width) | ({"use_cache": False} if causal else {})
    with (
        torch.autocast(model.device.type, autocast, enabled=bool(autocast)),
        widened_products(model),
        narrowed_layers(final_layers if mostly_unread else (), selection),
        narrowed_head(model, selection, autocast or model.dtype) as selected,
    ):
        logits: torch.Tensor = model(**inputs).logits
    return (logits[0] if selected else selection.of(logits)).float(), places.to(logits.device)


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


def _ancestor_mask(depths: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Let each token of a depth-first row attend to itself and its ancestors only."""
    order = torch.arange(depths.shape[1], device=depths.device)
    # A token's subtree ends at the first later token that is no deeper than it.
    outside = (order[:, None] > order) & (depths[:, :, None] <= depths[:, None, :])
    hidden = (order[:, None] < order) | outside.cummax(dim=1).values
    mask = torch.zeros(hidden.shape, dtype=dtype, device=depths.device)
    return mask.masked_fill_(hidden, torch.finfo(dtype).min)[:, None]
