"""The true triples to tune on, and a corrupted one for each."""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lm_eval_kprobe.common import KprobeError, digest, log
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.tables import Layout
from lm_eval_kprobe.data.triples import (
    Triple,
    read_labelled_triples,
    read_own_triples,
    read_training_triples,
)
from lm_eval_kprobe.wording.sentences import Method, known_relations

_PARTS = ("head", "relation", "tail")
_ATTEMPTS = 1000


def true_triples(
    path: Path | None, sentences: Method, inputs: Inputs, layout: Layout | None = None
) -> tuple[list[Triple], set[Triple]]:
    """Return a file's true training triples, or ConceptNet's, and those held out for testing."""
    if path is None:
        offered = read_training_triples(inputs)
        held_out = [
            *read_labelled_triples(inputs, "dev1", mini=False),
            *read_labelled_triples(inputs, "test", mini=False),
        ]
    else:
        file, relations = inputs.open("triples", path), known_relations(sentences, inputs)
        offered = read_own_triples(file, relations, layout=layout)
        if layout and layout.columns:  # the file's hash does not say how it was read
            inputs.record("triples", digest(layout.columns))
        held_out = [triple for triple in offered if triple.split in ("dev", "test")]
        if not held_out:
            log.warning("%s has no dev or test split. Test on other triples than these.", path)
    excluded = set(map(_bare, held_out))
    true = [_bare(triple) for triple in offered if triple.is_true is not False]
    kept = [triple for triple in true if triple not in excluded]
    if not kept:
        raise KprobeError(f"{path} has no true triple to train on. Add some, in the split train.")
    log.info(
        "Training on %d triples. Left out: %d false ones, and %d that are dev or test triples.",
        *(len(kept), len(offered) - len(true), len(true) - len(kept)),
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
            "every swap gives a known one. Add triples with other heads and tails."
        )

    while True:
        for triple in generator.sample(triples, len(triples)):
            yield triple, corrupted(triple)


def _bare(triple: Triple) -> Triple:
    return replace(triple, is_true=None, split=None)
