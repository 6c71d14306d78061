"""Margin fine-tuning (Trinh and Le 2019), which adds no layer to the model."""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from more_itertools import chunked

from lm_eval_kprobe.common import KprobeError, digest, log
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.tables import Layout
from lm_eval_kprobe.data.triples import (
    Triple,
    read_labelled_triples,
    read_own_triples,
    read_training_triples,
)
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.local.weights import Weights
from lm_eval_kprobe.wording.sentences import Method, known_relations

_PARTS = ("head", "relation", "tail")
_ATTEMPTS = 1000
_WARM_UP_SHARE = 0.1
_MAX_GRADIENT_NORM = 1.0


def true_triples(
    path: Path | None, sentences: Method, inputs: Inputs, layout: Layout | None = None
) -> tuple[list[Triple], set[Triple]]:
    """Return a file's true training triples, or ConceptNet's, and those held out for testing."""
    if path is None:
        offered = read_training_triples(inputs)
        held_out = read_labelled_triples(inputs, "dev1", mini=False)
        held_out += read_labelled_triples(inputs, "test", mini=False)
    else:
        file, relations = inputs.open("triples", path), known_relations(sentences, inputs)
        offered = read_own_triples(file, relations, layout=layout)
        if layout and layout.columns:  # the file's hash does not say how it was read
            inputs.record("triples", digest(layout.columns))
        held_out = [triple for triple in offered if triple.split in ("dev", "test")]
        if not held_out:
            log.warning(
                "%s has no dev or test split, so all its true triples are trained on. Test the "
                "tuned model on other triples.",
                path,
            )
    excluded = set(map(_unlabelled, held_out))
    true = [_unlabelled(triple) for triple in offered if triple.is_true is not False]
    kept = [triple for triple in true if triple not in excluded]
    if not kept:
        raise KprobeError(f"{path} has no true triple to train on. Add some, in the split train.")
    log.info(
        f"Training on {len(kept)} triples. Left out: {len(offered) - len(true)} false ones, and "
        f"{len(true) - len(kept)} that are dev or test triples."
    )
    return kept, excluded


def with_corruptions(
    triples: Sequence[Triple], held_out: Collection[Triple], seed: int
) -> Iterator[tuple[Triple, Triple]]:
    """Yield (true, false) pairs without end, in a new order each epoch. None is held out."""
    generator, known = random.Random(seed), {*triples, *held_out}

    def corrupted(triple: Triple) -> Triple:
        """Take one part from another triple, as Li et al. 2016 made the false test triples."""
        for _ in range(_ATTEMPTS):
            part = generator.choice(_PARTS)
            changed = replace(triple, **{part: getattr(generator.choice(triples), part)})
            if changed not in known:
                return changed
        raise KprobeError(
            f"No false triple can be made from ({triple.head}, {triple.relation}, {triple.tail}): "
            "swapping in another head, relation or tail always gives a known triple. Add triples "
            "with other heads and tails."
        )

    while True:
        for triple in generator.sample(triples, len(triples)):
            yield triple, corrupted(triple)


def _unlabelled(triple: Triple) -> Triple:
    return replace(triple, is_true=None, split=None)


@dataclass(frozen=True)
class SentenceBatch:
    true: Sequence[str]
    false: Sequence[str]
    """One for each true sentence."""


def into_batches(pairs: Sequence[tuple[str, str]], size: int, seed: int) -> list[SentenceBatch]:
    """Put (true, false) pairs of like length together, to spare padding, in shuffled batches."""
    by_length = sorted(pairs, key=lambda pair: max(map(len, pair)))
    batches = [SentenceBatch(*zip(*group, strict=True)) for group in chunked(by_length, size)]
    return random.Random(seed).sample(batches, len(batches))


def margin_loss(weights: Weights, batch: SentenceBatch, margin: float | None) -> torch.Tensor:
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
    """Return a model's weights if `tune` can train them, or refuse the model."""
    model.require(["weights"], "kprobe tune")
    weights = model.weights
    if hasattr(weights.module, "peft_config"):
        raise KprobeError(
            "kprobe tune cannot train an adapter. Merge the adapter into its base model first."
        )
    if weights.module.dtype != torch.float32:
        raise KprobeError(
            "kprobe tune needs float32 weights, since small steps vanish in half precision. "
            "Remove dtype from --model-args. To train faster, give "
            "mixed_precision_dtype=bfloat16 there."
        )
    return weights


def tune(
    weights: Weights,
    batches: Sequence[SentenceBatch],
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

    def finite_loss(batch: SentenceBatch) -> torch.Tensor:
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
