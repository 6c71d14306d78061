"""The second moment of a projection's keys over ordinary text, cached on disk."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lm_eval_kprobe.common import KprobeError, digest, log
from lm_eval_kprobe.data.cache import (
    array_from_bytes,
    array_to_bytes,
    cache_folder,
    read_cached,
    write_atomically,
)
from lm_eval_kprobe.data.ordering import batched, grouped
from lm_eval_kprobe.editors.projection import Projection
from lm_eval_kprobe.editors.sampling import sample_tokens
from lm_eval_kprobe.models.local.causal import CausalScorer
from lm_eval_kprobe.models.local.rows import Row

_TOKENS_PER_TEXT = 64
_TEXTS_SAMPLED_AT_ONCE = 128
_TEXTS_PER_PASS = 16


@dataclass(frozen=True)
class OrdinaryText:
    """The first `tokens` tokens of the passages, or as many that the model samples itself."""

    tokens: int
    seed: int
    passages: Sequence[str] | None = None

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed % 2**64)

    def count(self, scorer: CausalScorer) -> int:
        """Return how many tokens there are, without sampling any."""
        return self.tokens if self.passages is None else sum(map(len, self.texts(scorer)))

    def texts(self, scorer: CausalScorer) -> list[Sequence[int]]:
        length = min(_TOKENS_PER_TEXT, scorer.window - len(scorer.prefix))
        if self.passages is None:
            stream = self._sampled(scorer, length)
        else:
            stream = [token for text in scorer.encoder.encode(self.passages) for token in text]
        return list(batched(stream[: self.tokens], length))

    def _sampled(self, scorer: CausalScorer, length: int) -> list[int]:
        path = _cache_file(scorer, ".json", self.tokens, self.seed, length)
        if (stream := read_cached(path, json.loads)) is None:
            generator, stream = self.generator(), []
            count = math.ceil(self.tokens / length)
            for done in tqdm(range(0, count, _TEXTS_SAMPLED_AT_ONCE), "Sampling text", leave=False):
                texts = min(count - done, _TEXTS_SAMPLED_AT_ONCE)
                for text in sample_tokens(scorer, texts, length, generator):
                    stream += text
            write_atomically(path, json.dumps(stream).encode())
        return list(stream)


def second_moment(scorer: CausalScorer, projection: Projection, text: OrdinaryText) -> Tensor:
    """Return the mean of k kᵀ over the keys k of the text's tokens."""
    path = _cache_file(scorer, ".npy", projection.layer, text.tokens, text.seed, text.passages)
    moment = read_cached(path, array_from_bytes)
    if moment is None:
        log.info("Measuring the keys of layer %d for ROME. This is cached.", projection.layer)
        moment = _measure(scorer, projection, text.texts(scorer)).cpu().numpy()
        write_atomically(path, array_to_bytes(moment))
    return torch.from_numpy(moment)


class _KeysSeenError(Exception):
    """Ends a pass, since the layers above have no say in the keys."""


@torch.no_grad()
def _measure(
    scorer: CausalScorer, projection: Projection, texts: Sequence[Sequence[int]]
) -> Tensor:
    width, count = projection.weight.shape[1], sum(map(len, texts))
    total = projection.weight.new_zeros((width, width), dtype=torch.float32)

    def add(texts_in_pass: int, keys: Tensor, _: Tensor) -> NoReturn:
        own = keys.view(texts_in_pass, -1, width)[:, len(scorer.prefix) :].flatten(0, 1).float()
        total.addmm_(own.T, own)
        raise _KeysSeenError

    # Equal lengths need no padding, whose keys would count too.
    alike = grouped(texts, len).values()
    passes = [batch for group in alike for batch in batched(group, _TEXTS_PER_PASS)]
    for batch in tqdm(passes, "Measuring keys", leave=False):
        rows = [Row.continuing((*scorer.prefix, *text), (0,)) for text in batch]
        with projection.intercepted(partial(add, len(rows))), suppress(_KeysSeenError):
            scorer.network.logits(rows)
    if not total.isfinite().all():
        raise KprobeError(f"The keys of layer {projection.layer} are not finite. Avoid float16.")
    return total / count


def _cache_file(scorer: CausalScorer, suffix: str, *settings: object) -> Path:
    # Whole numbers sum exactly, so this checksum is the same on every device, and it is quick.
    weights = [
        sum(int(part.sum()) for part in weight.detach().flatten().view(torch.int16).split(2**22))
        for weight in scorer.network.model.parameters()
    ]
    return cache_folder() / "rome" / f"v1-{digest([weights, scorer.prefix, settings])}{suffix}"
