"""Margin fine-tuning (Trinh and Le 2019), which adds no layer to the model."""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice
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
from lm_eval_kprobe.training.loop import Settings, finite_value, minimise
from lm_eval_kprobe.wording import Method, SentenceMaker, known_relations

_PARTS = ("head", "relation", "tail")
_ATTEMPTS = 1000
_DEFAULT_STEPS = 200
_WARM_UP_SHARE = 0.1


def true_triples(
    path: Path | None, sentences: Method, inputs: Inputs, layout: Layout | None = None
) -> tuple[list[Triple], set[Triple]]:
    """Return the true triples to train on, from `path` or ConceptNet, and the dev and test set."""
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
    """Yield each true triple with a false one made from it, endlessly, reshuffled each epoch.

    A false triple is never one of `triples` or of `held_out`.
    """
    generator, known = random.Random(seed), {*triples, *held_out}

    def corrupted(triple: Triple) -> Triple:
        """Return a false triple, made by taking the head, relation or tail from another triple."""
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


def draw_pairs(
    triples: Sequence[Triple], held_out: Collection[Triple], settings: Settings
) -> list[tuple[Triple, Triple]]:
    """Draw as many (true, false) pairs as the whole training needs."""
    pairs = with_corruptions(triples, held_out, settings.seed)
    return list(islice(pairs, (settings.steps or _DEFAULT_STEPS) * settings.batch_size))


def _unlabelled(triple: Triple) -> Triple:
    return replace(triple, is_true=None, split=None)


def margin_loss(
    weights: Weights, batch: Sequence[Sequence[str]], margin: float | None
) -> torch.Tensor:
    """Return the mean of log ppl(true) + max(0, log ppl(true) - log ppl(false) + margin).

    `batch` holds (true, false) pairs of sentences. Without a margin, only the first term counts.
    """
    true_texts, false_texts = zip(*batch, strict=True)
    if margin is None:
        return weights.losses(weights.sentence_rows(true_texts)).mean()
    true, false = weights.losses(weights.sentence_rows(true_texts + false_texts)).chunk(2)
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


def train(
    weights: Weights,
    pairs: Sequence[tuple[Triple, Triple]],
    maker: SentenceMaker,
    margin: float | None,
    settings: Settings,
) -> list[float]:
    """Train all weights in one pass over the (true, false) pairs, and return each step's loss."""
    from transformers import get_linear_schedule_with_warmup

    texts = [wording.text for wording in maker.word([triple for pair in pairs for triple in pair])]
    # Pairs of like length share a batch, to spare padding.
    by_length = sorted(chunked(texts, 2), key=lambda pair: max(map(len, pair)))
    batches = list(chunked(by_length, settings.batch_size))
    batches = random.Random(settings.seed).sample(batches, steps := len(batches))

    model = weights.module.requires_grad_().train()
    optimiser = torch.optim.AdamW(model.parameters(), settings.learning_rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimiser, int(_WARM_UP_SHARE * steps), steps)
    torch.manual_seed(settings.seed % 2**64)  # for dropout
    losses = (margin_loss(weights, batch, margin) for batch in batches)
    values = minimise(losses, steps, optimiser, schedule)
    finite_value(margin_loss(weights, batches[-1], margin))  # the last step may have ruined it too
    model.eval()
    return values
