"""Ordinary text, from a corpus or sampled from the model, and the second moment of keys over it."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from more_itertools import chunked, map_reduce, sliced
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from lm_eval_kprobe.common import KprobeError, digest, log, warn_once
from lm_eval_kprobe.data.cache import cached
from lm_eval_kprobe.data.corpus import opening_passages
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.weights import Projection, read_states
from lm_eval_kprobe.models.local.cpu_kernels import faster_kernels
from lm_eval_kprobe.models.local.forward import KvCache, Row
from lm_eval_kprobe.models.local.weights import Weights
from lm_eval_kprobe.models.queries import Ints
from lm_eval_kprobe.models.tokens import Tokens
from lm_eval_kprobe.options import Options, Positive

_TOKENS_PER_TEXT = 64
_TEXTS_SAMPLED_AT_ONCE = 128
_TEXTS_PER_PASS = 16
# Twice what common tokenizers need, so that every model is offered the same passages.
_CHARACTERS_PER_TOKEN = 10
# Keeps the moment invertible where a unit never fires. It is a share of the mean diagonal.
_RIDGE = 1e-4


class TextOptions(Options):
    """The options that choose the ordinary text on which an editor measures a model."""

    corpus: Path | None = None
    corpus_tokens: Positive = 100_000
    seed: int = 0


class OrdinaryText:
    """The text on which an editor measures a model's usual behaviour.

    It is the start of the options' corpus. Without a corpus, the model samples the text itself.
    """

    def __init__(self, options: TextOptions, inputs: Inputs) -> None:
        self.tokens, self.seed = options.corpus_tokens, options.seed
        self.passages: list[str] | None = None
        if options.corpus:
            self.passages = opening_passages(options.corpus, _CHARACTERS_PER_TOKEN * self.tokens)
            inputs.record("corpus", digest(self.passages))

    def generator(self) -> torch.Generator:
        """Return a new torch random generator, seeded with the option `seed`."""
        return torch.Generator().manual_seed(self.seed % 2**64)

    def require(self, weights: Weights, fewest: int, editor: str) -> None:
        """Raise an error naming `editor` if the text has under `fewest` tokens. Warn if short."""
        count = self.tokens if self.passages is None else sum(map(len, self.texts(weights)))
        if count < fewest:
            raise KprobeError(
                f"{editor} needs at least {fewest} tokens of text for this model, and has {count}. "
                "Raise corpus_tokens, or give a longer corpus."
            )
        if count < self.tokens:
            warn_once(f"The corpus gives {count} of the {self.tokens} tokens asked for.")

    def texts(self, weights: Weights) -> list[Sequence[int]]:
        """Return the corpus, or text sampled from the model, as token ids in pieces of up to 64."""
        length = min(_TOKENS_PER_TEXT, weights.window - len(weights.prefix))
        if self.passages is None:
            key = [weights.identity(), weights.prefix, self.tokens, self.seed, length]
            sample = partial(self._sample_from_model, weights, length)
            stream = cached("samples", key, sample).tolist()
        else:
            stream = [token for text in weights.encoder.encode(self.passages) for token in text]
        return list(sliced(stream[: self.tokens], length))

    def _sample_from_model(self, weights: Weights, length: int) -> Ints:
        """Sample texts of `length` tokens from the model, and return all token ids in one array."""
        generator, texts = self.generator(), []
        count = math.ceil(self.tokens / length)
        for done in tqdm(range(0, count, _TEXTS_SAMPLED_AT_ONCE), "Sampling text", leave=False):
            at_once = min(count - done, _TEXTS_SAMPLED_AT_ONCE)
            texts += sample_tokens(weights, at_once, length, generator)
        return np.ravel(texts)


def moment_factor(weights: Weights, projection: Projection, text: OrdinaryText) -> Tensor:
    """Return the Cholesky factor of the keys' second moment, in float64.

    It stays on disk, since the factors of a large model's layers would fill the main memory.
    """
    texts = text.texts(weights)

    def measure_moment_and_cholesky() -> NDArray[np.float64]:
        log.info("Measuring the keys of layer %d. This is cached.", projection.layer)
        moment = second_moment(weights, projection, texts).cpu().double()
        moment.diagonal().add_(_RIDGE * moment.diagonal().mean())
        return np.asarray(torch.linalg.cholesky(moment))

    key = [weights.identity(), weights.prefix, projection.layer, texts, _RIDGE]
    return torch.from_numpy(cached("factors", key, measure_moment_and_cholesky, mapped=True))


def solve_moment(factor: Tensor, keys: Tensor) -> Tensor:
    """Return C⁻¹ K for the columns K, from the Cholesky factor of C."""
    # `torch.cholesky_solve` does the same, but first copies the factor, which takes far longer.
    halfway = torch.linalg.solve_triangular(factor, keys, upper=False)
    solved: Tensor = torch.linalg.solve_triangular(factor.T, halfway, upper=True)
    return solved


@torch.no_grad()
def second_moment(
    weights: Weights, projection: Projection, texts: Sequence[Sequence[int]]
) -> Tensor:
    """Return the mean of k kᵀ over a projection's inputs k, one for each token of the texts."""
    width, count = projection.weight.shape[1], sum(map(len, texts))
    total = projection.weight.new_zeros((width, width), dtype=torch.float32)
    # Equal lengths need no padding, whose keys would count too.
    alike = map_reduce(texts, len).values()
    passes = [batch for group in alike for batch in chunked(group, _TEXTS_PER_PASS)]
    for batch in tqdm(passes, "Measuring keys", leave=False):
        rows = [Row.continuing((*weights.prefix, *text), (0,)) for text in batch]
        keys, _ = read_states(weights.batch(rows, packed=False), projection)
        own = keys.view(len(rows), -1, width)[:, len(weights.prefix) :].flatten(0, 1)
        total.addmm_(own.T, own)
    if not total.isfinite().all():
        raise KprobeError(f"The keys of layer {projection.layer} are not finite. Avoid float16.")
    return total / count


@torch.no_grad()
def sample_tokens(
    weights: Weights,
    texts: int,
    length: int,
    generator: torch.Generator,
    *,
    start: Tokens = (),
    top_k: int | None = None,
) -> list[list[int]]:
    """Sample token ids for `texts` continuations of `start`, each `length` long (with `top_k`).

    Not `generate`, which obeys the checkpoint's settings and uses the global random generator.
    """
    model, start = weights.module, start or weights.prefix
    latest = torch.tensor([start] * texts, device=model.device)
    drawn = []
    cache: dict[str, object] = {}
    for place in range(length):
        seen = latest.new_ones((texts, len(start) + place))
        with faster_kernels(model):
            output = model(input_ids=latest, attention_mask=seen, use_cache=True, **cache)
        logits = output.logits[:, -1].float()
        if top_k:
            logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
        cumulative = logits.softmax(dim=-1).cumsum(dim=-1)
        shares = torch.rand((texts, 1), generator=generator).to(cumulative.device)
        latest = torch.searchsorted(cumulative, shares * cumulative[:, -1:]).to(model.device)
        drawn.append(latest)
        left = KvCache.left_by(output, len(start) + place)
        cache = {left.name: left.cache}
    return torch.cat(drawn, dim=1).tolist()
