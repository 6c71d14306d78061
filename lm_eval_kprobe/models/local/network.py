"""Groups rows of tokens into passes that fit in memory, and reads their log-probabilities."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from more_itertools import map_reduce
from transformers import PreTrainedModel

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.models.local.checksum import checksum
from lm_eval_kprobe.models.local.cpu_kernels import faster_kernels
from lm_eval_kprobe.models.local.forward import (
    ANY_ROW,
    Forward,
    KvCache,
    Readout,
    Row,
    autocasting,
    final_layers,
    input_device,
    runs_ahead,
    unwrapped,
    waits_for_mask,
)
from lm_eval_kprobe.models.local.logits import OutputLayer, is_plain, target_scores

T = TypeVar("T")

DEFAULT_TOKENS_PER_PASS = 1024
_TOKENS_PER_RUNNING_STATE = 16
_CACHED_TOKENS_PER_TOKEN = 8
# As a share of the largest logit.
_ROUNDING = {torch.float16: 2e-3, torch.bfloat16: 2e-2}
_FULL_PRECISION_ROUNDING = 1e-5


def quantisation(model: PreTrainedModel) -> str | None:
    """Return the quantisation method's name, or None for a model that has none."""
    if not (config := getattr(model.config, "quantization_config", None)):
        return None
    method = (config if isinstance(config, dict) else vars(config)).get("quant_method", "unknown")
    return str(getattr(method, "value", method))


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


def unless_out_of_memory(work: Callable[..., T], *arguments: object) -> T | None:
    """Return `work(*arguments)`. If memory runs out, free what it took and return None."""
    try:
        return work(*arguments)
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
            raise
    clear_device_cache(garbage_collection=True)
    return None


class RowTooLongError(KprobeError):
    """Memory ran out on a single input sequence, so a smaller batch cannot help."""

    def __init__(self, length: int) -> None:
        super().__init__(
            f"Out of memory on a single row of {length} tokens. Free some memory, or add "
            "dtype=bfloat16 or parallelize=True to --model_args."
        )
        self.length = length


class Network:
    """Runs a transformers model on rows of tokens, in batches that shrink if memory runs out."""

    def __init__(
        self,
        module: PreTrainedModel,
        *,
        causal: bool = True,
        tokens_per_pass: int = DEFAULT_TOKENS_PER_PASS,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.module, self._causal = module, causal
        self.dtype: torch.dtype = autocast or module.dtype
        self.has_sound_cache = False
        """Set once a self-check has shown that the model scores rightly with its cache."""
        self.tokens_per_pass = tokens_per_pass
        self._autocast = autocast
        self._shared_forward: Forward | None = None

    def settings(self) -> dict[str, str]:
        """Describe the precision and any quantisation, for the results file."""
        settings = {"dtype": str(self.dtype).removeprefix("torch.")}
        if method := quantisation(self.module):
            settings["quantisation"] = method
        return settings

    def parameters(self) -> int:
        """Count the parameters. A quantised model counts as its original."""
        if not quantisation(self.module):
            return int(self.module.num_parameters())
        base = unwrapped(self.module)
        with torch.device("meta"):  # packed weights and their scales would miscount
            return int(type(base)(deepcopy(base.config)).num_parameters())

    def weights_hash(self) -> str:
        """Hash the weights, after a pass that makes a quantised model unpack them."""
        if quantisation(self.module):  # some formats unpack their weights in the first pass
            self.read([ANY_ROW])
        return checksum(self.module)

    @torch.no_grad()
    def read(self, rows: Sequence[Row]) -> list[Readout]:
        """Run token sequences, all trees or all plain, in batches, and score their targets."""
        if not rows:
            return []
        with evaluating(self.module):
            forward = self.forward(self._final_layers, self._output_layer_is_last)
            following = map_reduce(range(len(rows)), lambda index: rows[index].parent)
            passes = self._run_passes(forward, rows, following, [None], None)
            batches, scores = zip(*passes, strict=True)
        # Only this waits for the device. So far, each pass was prepared while the last one ran.
        logprobs, below_best = torch.cat(scores, dim=1).cpu().numpy().astype(np.float64)
        order = list(chain.from_iterable(batches))
        found = Readout(logprobs, below_best == 0).split([len(rows[i].targets) for i in order])
        return [found[place] for place in np.argsort(order)]

    def logits(self, rows: Sequence[Row]) -> torch.Tensor:
        """Run one pass, and return logits with gradients at the rows' ascending `columns`."""
        return (self._shared_forward or self.forward())(rows).logits()

    @contextmanager
    def fixed_output_layer(self) -> Iterator[None]:
        """In a `with` block, reuse one float32 copy of the LM head, which must not change."""
        self._shared_forward = self.forward()
        try:
            yield
        finally:
            self._shared_forward = None

    def forward(
        self, final_layers: Sequence[torch.nn.Module] = (), output_layer_is_last: bool = False
    ) -> Forward:
        """Build a `Forward`, the callable that runs forward passes on the current weights."""
        dtype = self._autocast or self.module.dtype
        output_layer = OutputLayer(self.module, dtype, is_last_step=output_layer_is_last)
        # Only a causal pass with a cache and no mask makes transformers read nothing back.
        would_wait = runs_ahead(self.module) and waits_for_mask(self.module)
        caches = would_wait and self.has_sound_cache and not torch.is_grad_enabled()
        return Forward(
            self.module, output_layer, self._causal, self._autocast, final_layers, caches
        )

    def _run_passes(
        self,
        forward: Forward,
        rows: Sequence[Row],
        following: Mapping[int | None, Sequence[int]],
        parents: Sequence[int | None],
        kv_cache: KvCache | None,
    ) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Run the sequences that continue `parents` from a KV cache, recursively. Yield scores."""
        line_of = {row: line for line, parent in enumerate(parents) for row in following[parent]}
        cached = kv_cache.length if kv_cache else 0
        # The memory that a row's state takes, in tokens of a pass.
        state_load = _TOKENS_PER_RUNNING_STATE + cached // _CACHED_TOKENS_PER_TOKEN

        def score(batch: list[int], keep: bool) -> tuple[torch.Tensor, KvCache | None]:
            """Run the rows of these numbers in one pass, and return their scores and cache."""
            lines = [line_of[index] for index in batch]
            branch = kv_cache and kv_cache.branch(lines, input_device(self.module))
            done = forward([rows[index] for index in batch], branch, keep)
            targets = np.concatenate([rows[index].targets for index in batch])
            return target_scores(done.logit_blocks, done.places, targets), done.kv_cache

        for keep, alike in map_reduce(line_of, following.__contains__).items():
            waiting = sorted(alike, key=lambda index: -len(rows[index].tokens))
            # Padding on the right cannot reach a causal model's scores, but it spoils its state.
            # A masked model may leak.
            least_share = 0.75 if self._causal and not keep else 1
            has_state = kv_cache or keep or forward.always_caches
            while waiting:
                width = len(rows[waiting[0]].tokens)
                load = width + (state_load if has_state else 0)
                fitting = waiting[: max(1, self.tokens_per_pass // load)]
                batch = [i for i in fitting if len(rows[i].tokens) >= least_share * width]
                if (done := unless_out_of_memory(score, batch, keep)) is None:
                    self._halve_batch(len(batch), width, load)
                    continue
                del waiting[: len(batch)]
                yield batch, done[0]
                if keep:
                    yield from self._run_passes(forward, rows, following, batch, done[1])
                del done  # or its state would stay in memory during the next pass

    def _halve_batch(self, rows: int, width: int, load: int) -> None:
        """Halve the tokens per pass after memory ran out, or raise if it was one row."""
        self.tokens_per_pass = min(self.tokens_per_pass, rows * load // 2)
        if rows == 1:
            raise RowTooLongError(width)
        log.warning("Out of memory. Going on with %d tokens per pass.", self.tokens_per_pass)

    @cached_property
    def _final_layers(self) -> list[torch.nn.Module]:
        """The last layers that can run only where logits are wanted. Empty if that alters them."""
        whole = self.forward()([ANY_ROW]).logits()
        layers = final_layers(self.module)
        narrow = self.forward(layers)([ANY_ROW]).logits()
        rounding = _ROUNDING.get(self.dtype, _FULL_PRECISION_ROUNDING) * whole.abs().max()
        if (whole - narrow).abs().max() <= rounding:
            return layers
        log.debug("This model's last layer runs at every position: a self-check says that it must.")
        return []

    @cached_property
    def _output_layer_is_last(self) -> bool:
        """Whether the model returns its output layer's result unchanged, with no soft-capping."""
        if not is_plain(layer := self.module.get_output_embeddings()):
            return False
        marks = torch.linspace(-100, 100, len(layer.weight)).round()
        marking = layer.register_forward_hook(lambda *call: call[-1].copy_(marks))
        tokens = torch.tensor([ANY_ROW.tokens], device=input_device(self.module))
        no_cache = {"use_cache": False} if self._causal else {}
        with marking, autocasting(self.module, self._autocast), faster_kernels(self.module):
            logits = self.module(input_ids=tokens, **no_cache).logits
        return torch.equal(logits[0, -1].float().cpu(), marks)
