"""Margin fine-tuning (Trinh and Le 2019), which adds no layer to the model."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.ordering import batched
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.local.weights import Weights

_WARM_UP_SHARE = 0.1
_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Batch:
    true: Sequence[str]
    false: Sequence[str]
    """One for each true sentence."""


def into_batches(pairs: Sequence[tuple[str, str]], size: int, seed: int) -> list[Batch]:
    """Put (true, false) pairs of like length together, to spare padding, in shuffled batches."""
    by_length = sorted(pairs, key=lambda pair: max(map(len, pair)))
    batches = [Batch(*zip(*group, strict=True)) for group in batched(by_length, size)]
    return random.Random(seed).sample(batches, len(batches))


def margin_loss(weights: Weights, batch: Batch, margin: float | None) -> torch.Tensor:
    """Return the mean of log ppl(true) + max(0, log ppl(true) - log ppl(false) + margin).

    Without a margin, that is the language-modelling loss alone.
    """
    texts = batch.true if margin is None else [*batch.true, *batch.false]
    log_perplexities = weights.losses(weights.sentence_rows(texts))
    if margin is None:
        return log_perplexities.mean()
    true, false = log_perplexities.chunk(2)
    return (true + (true - false + margin).relu()).mean()


def tunable(model: Model) -> Weights:
    model.require(["weights"], "kprobe tune")
    weights = model.weights
    if hasattr(weights.module, "peft_config"):
        raise KprobeError("kprobe tune trains and saves a whole model. Merge the adapter in first.")
    if weights.module.dtype != torch.float32:
        raise KprobeError(
            "kprobe tune needs float32 weights, since small steps vanish in half precision. Remove "
            "dtype from --model-args; mixed_precision_dtype=bfloat16 is the way to go faster."
        )
    return weights


def tune(
    weights: Weights,
    batches: Sequence[Batch],
    *,
    margin: float | None,
    learning_rate: float,
    seed: int,
) -> Iterator[float]:
    """Change all of the model's weights, one step per batch, and yield each step's loss."""
    from transformers import get_linear_schedule_with_warmup

    model = weights.module.requires_grad_().train()
    optimiser = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    warm_up = int(_WARM_UP_SHARE * len(batches))
    schedule = get_linear_schedule_with_warmup(optimiser, warm_up, len(batches))
    torch.manual_seed(seed % 2**64)  # for dropout

    def finite_loss(batch: Batch) -> torch.Tensor:
        if not (loss := margin_loss(weights, batch, margin)).isfinite():
            raise KprobeError("The loss is not finite any more. Lower --learning-rate.")
        return loss

    for batch in batches:
        torch.autograd.backward(loss := finite_loss(batch))
        torch.nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        yield loss.item()
    finite_loss(batches[-1])  # the last step, too, may have ruined the model
    model.eval()
