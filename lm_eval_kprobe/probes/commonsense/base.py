"""What the probes that tell true triples from false ones share."""

from collections.abc import Sequence
from pathlib import Path

from more_itertools import interleave_longest, map_reduce

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import interleave_groups, unique_ids
from lm_eval_kprobe.data.triples import (
    PublishedSplit,
    Triple,
    read_labelled_triples,
    read_own_triples,
)
from lm_eval_kprobe.models.auxiliary import DEFAULT_COHERENCY_MODEL
from lm_eval_kprobe.options import FileOptions
from lm_eval_kprobe.probes.base import Item, Probe, Setup
from lm_eval_kprobe.wording import Method, SentenceMaker, known_relations


class TripleSetup(Setup):
    """Which published split of the triples to test."""

    split: PublishedSplit = "test"


class SentenceOptions(FileOptions):
    """A file of the user's own triples, and how triples are worded."""

    triples: Path | None = None
    sentences: Method = "coherency"
    coherency_model: str = DEFAULT_COHERENCY_MODEL


class TripleProbe(Probe[Triple]):
    """Reads labelled triples, and words each as a sentence to be judged true or false."""

    setup_type = TripleSetup
    batch_size = 128

    def __init__(self, setup: TripleSetup, options: SentenceOptions, inputs: Inputs) -> None:
        if options.triples:
            file = inputs.open("triples", options.triples)
            relations = known_relations(options.sentences, inputs)
            triples = read_own_triples(file, relations, labelled=True, layout=options.layout())
            self.counts = inputs.counts()
            rule = (
                "the column 'split' says which are tested" if triples[0].split else "all are tested"
            )
            log.info("%s has %d triples: %s.", options.triples.name, len(triples), rule)
        else:
            triples = read_labelled_triples(inputs, setup.split, mini=setup.data == "mini")
        self.items = as_items([triple for triple in triples if triple.split in (None, "test")])
        self._untested = [triple for triple in triples if triple.split in ("train", "dev")]
        self._maker = SentenceMaker(options.sentences, options.coherency_model, inputs)


def as_items(triples: Sequence[Triple]) -> list[Item[Triple]]:
    """Turn triples into items, ordered so that labels alternate and relations take turns."""
    ids = unique_ids(f"{triple.relation}/{triple.head}/{triple.tail}" for triple in triples)
    items = (
        Item(name, t.relation, f"({t.head}, {t.relation}, {t.tail})", verdict(t.is_true), t)
        for name, t in zip(ids, triples, strict=True)
    )
    by_label = map(interleave_groups, map_reduce(items, lambda item: item.gold).values())
    return list(interleave_longest(*by_label))


def verdict(is_true: bool | None) -> str:
    """Return a triple's label as the word that samples show."""
    return "true" if is_true else "false"
