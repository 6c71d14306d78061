"""Chooses the device of a local model, and how much work it gets at once."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM

from lm_eval_kprobe.common import log
from lm_eval_kprobe.models.generation import Decoding, Reply
from lm_eval_kprobe.models.local.network import (
    DEFAULT_TOKENS_PER_PASS,
    RowTooLongError,
    unless_out_of_memory,
)

Send = Callable[[Sequence[str], Decoding], Iterable[Reply]]

_LARGEST_BATCH = 16
# A pass's logits take four bytes for each token and word. They may have a third of what is free.
_BYTES_PER_LOGIT = 3 * 4


def placed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `hf` arguments with a device chosen, and `parallelize` for a CUDA `device_map`."""
    chosen = dict(arguments)
    if chosen.get("device", "auto") == "auto":
        chosen["device"] = _best_device()
    if chosen.get("device_map") and torch.cuda.is_available():
        chosen["parallelize"] = True  # or the harness would move all layers to one device
    return chosen


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def tokens_per_pass(lm: HFLM) -> int:
    """Return the most tokens that a pass may hold: by the batch size, or else by free memory."""
    batch = lm.batch_size
    if batch == "auto" and lm.device.type == "cpu":
        batch = 1
    elif batch == "auto":
        words = len(lm.tokenizer)
        batch = _free_bytes(lm.device) // (DEFAULT_TOKENS_PER_PASS * words * _BYTES_PER_LOGIT)
    return int(min(max(batch, 1), _LARGEST_BATCH)) * DEFAULT_TOKENS_PER_PASS


def _free_bytes(device: torch.device) -> int:
    """Return the free memory of a CUDA or MPS device, or `sys.maxsize` for any other."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return sys.maxsize


class BatchedGeneration:
    """Generates in batches that suit the prompts' lengths, and shrink if memory runs out.

    Left to itself under `batch_size="auto"`, the harness tries 64 texts that fill the whole
    window, in every call.
    """

    def __init__(self, lm: HFLM, send: Send) -> None:
        self._lm, self._send = lm, send
        self._tokens = tokens_per_pass(lm) if lm.batch_size == "auto" else sys.maxsize

    def __call__(self, texts: Sequence[str], decoding: Decoding) -> list[Reply]:
        """Generate for the longest prompts first, and return the replies in the given order."""
        lengths = [len(self._lm.tok_encode(text)) + decoding.max_tokens for text in texts]
        waiting = sorted(range(len(texts)), key=lambda place: -lengths[place])
        most_rows = sys.maxsize if self._lm.batch_size == "auto" else self._lm.batch_size
        replies: dict[int, Reply] = {}
        while waiting:
            width = lengths[waiting[0]]
            batch = waiting[: min(max(1, self._tokens // width), most_rows)]
            if written := self._try_batch([texts[place] for place in batch], decoding):
                replies.update(zip(batch, written, strict=True))
                del waiting[: len(batch)]
                continue
            if len(batch) == 1:
                raise RowTooLongError(width)
            self._tokens = len(batch) * width // 2
            log.warning("Out of memory. Going on with %d tokens per batch.", self._tokens)
        return [replies[place] for place in range(len(texts))]

    def _try_batch(self, texts: list[str], decoding: Decoding) -> list[Reply] | None:
        """Generate for all the texts at once. Return None if memory runs out."""
        usual, self._lm.batch_size_per_gpu = self._lm.batch_size_per_gpu, len(texts)
        try:
            return unless_out_of_memory(lambda: list(self._send(texts, decoding)))
        finally:
            self._lm.batch_size_per_gpu = usual
