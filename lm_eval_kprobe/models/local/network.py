"""Deals rows of tokens into passes that fit in memory, and reads their log-probabilities."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from transformers import PreTrainedModel

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.models.local.forward import forward
from lm_eval_kprobe.models.local.kernels import PackedWeights
from lm_eval_kprobe.models.local.narrowing import final_layers
from lm_eval_kprobe.models.local.rows import Readout, Row

DEFAULT_TOKENS_PER_PASS = 1024
# Bounds the logits of one pass: 1 GB for a vocabulary of 128,000.
_POSITIONS_PER_PASS = 2048
_MOST_PARAMETERS_TO_COPY = 400_000_000
# As a share of the largest logit.
_ROUNDING = {torch.float16: 2e-3, torch.bfloat16: 2e-2}
_FULL_PRECISION_ROUNDING = 1e-5


class RowTooLongError(KprobeError):
    def __init__(self, length: int) -> None:
        super().__init__(
            f"Out of memory on a single row of {length} tokens. Free some memory, or add "
            "dtype=bfloat16 or parallelize=True to --model_args."
        )
        self.length = length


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
        self._final_layers: list[torch.nn.Module] | None = None

    def settings(self) -> dict[str, str]:
        return {"dtype": str(self.dtype).removeprefix("torch.")}

    def read(self, rows: Sequence[Row], *, causal: bool) -> list[Readout]:
        """Answer the rows, which must be all trees or all plain."""
        readouts: dict[int, Readout] = {}
        # Packed weights live for one call only, in which nobody can change the model.
        packed: PackedWeights | None = {} if self._repays_a_copy(rows) else None
        while waiting := {i: row for i, row in enumerate(rows) if i not in readouts}:
            # Padding on the right cannot reach a causal model's scores. Some masked models leak it.
            for batch in self._batches(waiting, may_pad=causal):
                results = self._read_or_halve([rows[index] for index in batch], causal, packed)
                if results is None:
                    break
                readouts.update(zip(batch, results, strict=True))
        return [readouts[index] for index in range(len(rows))]

    def logits(self, rows: Sequence[Row]) -> torch.Tensor:
        """Return a line for each read, with gradients. Rows are plain, with rising columns."""
        return forward(self.model, rows, causal=True, autocast=self._autocast)[0]

    def _repays_a_copy(self, rows: Sequence[Row]) -> bool:
        return (
            sum(len(row.tokens) for row in rows) > 3 * self._tokens_per_pass
            and self.model.num_parameters() <= _MOST_PARAMETERS_TO_COPY
            # Offloaded weights are loaded anew for each pass, and would be copied as often.
            and not any(weight.is_meta for weight in self.model.parameters())
        )

    def _batches(self, rows: dict[int, Row], *, may_pad: bool) -> Iterator[list[int]]:
        batch: list[int] = []
        width = positions = 0
        for index in sorted(rows, key=lambda index: -len(rows[index].tokens)):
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

    def _read_or_halve(
        self, rows: Sequence[Row], causal: bool, packed: PackedWeights | None
    ) -> list[Readout] | None:
        try:
            return self._read_batch(rows, causal, packed)
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
                raise
        # Outside the handler, whose traceback keeps the failed pass's tensors alive.
        clear_device_cache(garbage_collection=True)
        width = len(rows[0].tokens)
        self._tokens_per_pass = min(self._tokens_per_pass, len(rows) * width // 2)
        if len(rows) == 1:
            raise RowTooLongError(width)
        log.warning("Out of memory. Going on with %d tokens per pass.", self._tokens_per_pass)
        return None

    def _checked_final_layers(self, causal: bool) -> list[torch.nn.Module]:
        """Return none if the model mixes positions after them, as a looped one does."""
        row = Row(range(10, 18), columns=np.array([7]), targets=np.array([0]))
        run = partial(forward, self.model, [row], causal=causal, autocast=self._autocast)
        layers = final_layers(self.model)
        whole, narrow = (run(final_layers=skipping)[0] for skipping in ((), layers))
        rounding = _ROUNDING.get(self.dtype, _FULL_PRECISION_ROUNDING) * whole.abs().max()
        if (whole - narrow).abs().max() <= rounding:
            return layers
        log.info("This model's last layer runs at every position: a self-check says that it must.")
        return []

    @torch.no_grad()
    def _read_batch(
        self, rows: Sequence[Row], causal: bool, packed: PackedWeights | None
    ) -> list[Readout]:
        if self._final_layers is None:
            self._final_layers = self._checked_final_layers(causal)
        logits, places = forward(
            self.model,
            rows,
            causal=causal,
            autocast=self._autocast,
            final_layers=self._final_layers,
            packed=packed,
        )
        targets = torch.from_numpy(np.concatenate([row.targets for row in rows])).to(logits.device)
        chosen, best = logits[places, targets], logits.amax(dim=-1)
        # In place, since the logits are the largest tensor of the pass.
        log_norm = logits.sub_(best[:, None]).exp_().sum(dim=-1).log()
        below_best = chosen - best[places]
        logprobs = (below_best - log_norm[places]).cpu().numpy().astype(np.float64)
        readout = Readout(logprobs, is_greedy=(below_best == 0).cpu().numpy())
        return readout.split([len(row.targets) for row in rows])


def cross_entropies(logits: torch.Tensor, rows: Sequence[Row]) -> torch.Tensor:
    """Return each row's mean loss per target, from what `Network.logits` gave for the rows."""
    targets = torch.from_numpy(np.concatenate([row.targets for row in rows])).to(logits.device)
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    sizes = [len(row.targets) for row in rows]
    return torch.stack([own.mean() for own in torch.split(losses, sizes)])
