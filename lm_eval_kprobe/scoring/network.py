"""Runs rows of tokens through a model, and reads log-probabilities only where they are wanted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from lm_eval_kprobe.scoring.base import Bools, Floats, Ints

DEFAULT_TOKENS_PER_PASS = 1024
# Bounds the logits of one pass: 1 GB for a vocabulary of 128,000.
_POSITIONS_PER_PASS = 2048
_VOCABULARY_SLICE = 16_384


@dataclass(frozen=True)
class Row:
    """One input sequence, and the question "how likely is this target at this column?"."""

    tokens: Sequence[int]
    columns: Ints
    targets: Ints
    depths: Sequence[int] | None = None
    """Set if the row is a tree in depth-first order: each token's distance from its root."""


@dataclass(frozen=True)
class Readout:
    logprobs: Floats
    is_greedy: Bools

    @staticmethod
    def join(parts: Sequence["Readout"]) -> "Readout":
        return Readout(
            np.concatenate([part.logprobs for part in parts]),
            np.concatenate([part.is_greedy for part in parts]),
        )

    def take(self, order: Ints) -> "Readout":
        return Readout(self.logprobs[order], self.is_greedy[order])

    def split(self, sizes: Sequence[int]) -> list["Readout"]:
        cuts = np.cumsum(sizes)[:-1]
        return list(map(Readout, np.split(self.logprobs, cuts), np.split(self.is_greedy, cuts)))


class Network:
    def __init__(
        self,
        model: PreTrainedModel,
        *,
        tokens_per_pass: int = DEFAULT_TOKENS_PER_PASS,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.model = model
        self.dtype: torch.dtype = autocast or model.dtype
        self._tokens_per_pass = tokens_per_pass
        self._autocast = autocast

    def settings(self) -> dict[str, str]:
        return {"dtype": str(self.dtype).removeprefix("torch.")}

    def read(self, rows: Sequence[Row], *, causal: bool) -> list[Readout]:
        """Answer the rows, which must be all trees or all plain."""
        readouts: dict[int, Readout] = {}
        # Padding on the right cannot reach a causal model's scores. Some masked models leak it.
        for batch in self._batches(rows, may_pad=causal):
            results = self._read_batch([rows[index] for index in batch], causal)
            readouts.update(zip(batch, results, strict=True))
        return [readouts[index] for index in range(len(rows))]

    def _batches(self, rows: Sequence[Row], *, may_pad: bool) -> Iterator[list[int]]:
        batch: list[int] = []
        width = positions = 0
        for index in sorted(range(len(rows)), key=lambda index: -len(rows[index].tokens)):
            length = len(rows[index].tokens)
            wanted = min(length, len(rows[index].columns))
            if batch and (
                length < (0.75 * width if may_pad else width)
                or width * (len(batch) + 1) > self._tokens_per_pass
                or positions + wanted > _POSITIONS_PER_PASS
            ):
                yield batch
                batch = []
            if not batch:
                width, positions = length, 0
            batch.append(index)
            positions += wanted
        if batch:
            yield batch

    @torch.no_grad()
    def _read_batch(self, rows: Sequence[Row], causal: bool) -> list[Readout]:
        width = len(rows[0].tokens)
        cells = np.concatenate([number * width + row.columns for number, row in enumerate(rows)])
        distinct_cells, position_of_read = np.unique(cells, return_inverse=True)
        inputs = self._inputs(rows, width) | ({"use_cache": False} if causal else {})
        logits = self._logits(inputs, torch.from_numpy(distinct_cells), width)

        positions = torch.from_numpy(position_of_read).to(logits.device)
        targets = torch.from_numpy(np.concatenate([row.targets for row in rows])).to(logits.device)
        chosen, best = logits[positions, targets], logits.amax(dim=-1)
        # In place, since the logits are the largest tensor of the pass.
        log_norm = logits.sub_(best[:, None]).exp_().sum(dim=-1).log()
        below_best = chosen - best[positions]
        logprobs = (below_best - log_norm[positions]).cpu().numpy().astype(np.float64)
        readout = Readout(logprobs, is_greedy=(below_best == 0).cpu().numpy())
        return readout.split([len(row.targets) for row in rows])

    def _inputs(self, rows: Sequence[Row], width: int) -> dict[str, Any]:
        def padded(sequences: Sequence[Sequence[int]]) -> torch.Tensor:
            lines = [[*sequence, *[0] * (width - len(sequence))] for sequence in sequences]
            return torch.tensor(lines, device=self.model.device)

        input_ids = padded([row.tokens for row in rows])
        if rows[0].depths is None:
            mask = padded([[1] * len(row.tokens) for row in rows])
            return {"input_ids": input_ids, "attention_mask": mask}
        # Padding has depth 0, which makes each pad a root that nothing attends to.
        depths = padded([row.depths or () for row in rows])
        mask = _ancestor_mask(depths, self.model.dtype)
        return {"input_ids": input_ids, "attention_mask": mask, "position_ids": depths}

    def _logits(self, inputs: dict[str, Any], cells: torch.Tensor, width: int) -> torch.Tensor:
        def select(states: torch.Tensor) -> torch.Tensor:
            # Columns count from the right, since prompt tuning adds positions on the left.
            return states[cells // width, cells % width - width]

        with (
            torch.autocast(self.model.device.type, self._autocast, enabled=bool(self._autocast)),
            _narrowed(self.model.get_output_embeddings(), select, self._widens()) as selected,
        ):
            logits: torch.Tensor = self.model(**inputs).logits
        return (logits[0] if selected else select(logits)).float()

    def _widens(self) -> bool:
        """Tell whether to compute the logits in float32, since half-precision ones often tie.

        An output layer that is quantised, adapted, sharded or offloaded keeps its own code.
        """
        layer = self.model.get_output_embeddings()
        return (
            self.dtype in (torch.float16, torch.bfloat16)
            and type(layer) is torch.nn.Linear
            and type(layer.weight) is torch.nn.Parameter
            and not layer.weight.is_meta
            and layer.out_features == self.model.config.get_text_config().vocab_size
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
