"""Deals rows of tokens into passes that fit in memory, and reads their log-probabilities."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from transformers import PreTrainedModel

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.models.local.forward import forward
from lm_eval_kprobe.models.local.narrowing import final_layers
from lm_eval_kprobe.models.local.rows import Readout, Row

DEFAULT_TOKENS_PER_PASS = 1024
# As a share of the largest logit.
_ROUNDING = {torch.float16: 2e-3, torch.bfloat16: 2e-2}
_FULL_PRECISION_ROUNDING = 1e-5


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Turn dropout off, and afterwards give each part of the module the mode that it had."""
    training = [part for part in module.modules() if part.training]
    if training:
        module.eval()
    try:
        yield
    finally:
        for part in training:
            part.training = True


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
        module: PreTrainedModel,
        *,
        tokens_per_pass: int = DEFAULT_TOKENS_PER_PASS,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.module = module
        self.dtype: torch.dtype = autocast or module.dtype
        self._tokens_per_pass = tokens_per_pass
        self._autocast = autocast
        self._final_layers: list[torch.nn.Module] | None = None

    def settings(self) -> dict[str, str]:
        return {"dtype": str(self.dtype).removeprefix("torch.")}

    def parameters(self) -> int:
        return int(self.module.num_parameters())

    def read(self, rows: Sequence[Row], *, causal: bool) -> list[Readout]:
        """Answer the rows, which must be all trees or all plain."""
        readouts: dict[int, Readout] = {}
        with evaluating(self.module):
            while waiting := {i: row for i, row in enumerate(rows) if i not in readouts}:
                # Padding on the right cannot reach a causal model's scores. A masked one may leak.
                for batch in self._batches(waiting, may_pad=causal):
                    results = self._read_or_halve([rows[index] for index in batch], causal)
                    if results is None:
                        break
                    readouts.update(zip(batch, results, strict=True))
        return [readouts[index] for index in range(len(rows))]

    def logits(self, rows: Sequence[Row]) -> torch.Tensor:
        """Return a line for each read, with gradients. Rows are plain, with rising columns."""
        return forward(self.module, rows, causal=True, autocast=self._autocast)[0]

    def _batches(self, rows: dict[int, Row], *, may_pad: bool) -> Iterator[list[int]]:
        batch: list[int] = []
        width = 0
        for index in sorted(rows, key=lambda index: -len(rows[index].tokens)):
            length = len(rows[index].tokens)
            if batch and (
                length < (0.75 * width if may_pad else width)
                or width * (len(batch) + 1) > self._tokens_per_pass
            ):
                yield batch
                batch = []
            if not batch:
                width = length
            batch.append(index)
        if batch:
            yield batch

    def _read_or_halve(self, rows: Sequence[Row], causal: bool) -> list[Readout] | None:
        try:
            return self._read_batch(rows, causal)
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
        run = partial(forward, self.module, [row], causal=causal, autocast=self._autocast)
        layers = final_layers(self.module)
        whole, narrow = (run(final_layers=skipping)[0] for skipping in ((), layers))
        rounding = _ROUNDING.get(self.dtype, _FULL_PRECISION_ROUNDING) * whole.abs().max()
        if (whole - narrow).abs().max() <= rounding:
            return layers
        log.info("This model's last layer runs at every position: a self-check says that it must.")
        return []

    @torch.no_grad()
    def _read_batch(self, rows: Sequence[Row], causal: bool) -> list[Readout]:
        if self._final_layers is None:
            self._final_layers = self._checked_final_layers(causal)
        logits, places = forward(
            self.module,
            rows,
            causal=causal,
            autocast=self._autocast,
            final_layers=self._final_layers,
        )
        targets = torch.from_numpy(np.concatenate([row.targets for row in rows])).to(logits.device)
        chosen, best = logits[places, targets], logits.amax(dim=-1)
        # In place, since the logits are the largest tensor of the pass.
        log_norm = logits.sub_(best[:, None]).exp_().sum(dim=-1).log()
        below_best = chosen - best[places]
        logprobs = (below_best - log_norm[places]).cpu().numpy().astype(np.float64)
        readout = Readout(logprobs, is_greedy=(below_best == 0).cpu().numpy())
        return readout.split([len(row.targets) for row in rows])
