"""Commonsense triples by the likelihood of their sentences (Trinh and Le 2019)."""

from collections.abc import Sequence

import numpy as np

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.triples import Triple, read_labelled_triples
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Bools, Floats, Pll, Sentence
from lm_eval_kprobe.probes.base import Fit, Item, Measured, Measurement
from lm_eval_kprobe.probes.commonsense.base import (
    SentenceOptions,
    TripleProbe,
    TripleSetup,
    as_items,
    verdict,
)
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome


class LikelihoodOptions(SentenceOptions):
    pll: Pll = "original"


class Threshold(Fit):
    """The score above which a triple is called true, and how many triples chose it."""

    threshold: float
    dev_triples: int


class Likelihood(TripleProbe):
    """Calls a triple true if its sentence is likelier than a threshold fitted on dev triples."""

    options_type = LikelihoodOptions
    fit_type = Threshold
    needs = ("scores", "tokenizer")
    metrics = standard.LIKELIHOOD

    def __init__(self, setup: TripleSetup, options: LikelihoodOptions, inputs: Inputs) -> None:
        super().__init__(setup, options, inputs)
        self._pll = options.pll
        if options.triples and not self._untested:
            log.info(
                "No triple has the split train or dev, so the threshold is chosen on "
                "ConceptNet's development set."
            )
        self._dev = as_items(
            self._untested or read_labelled_triples(inputs, "dev1", mini=setup.data == "mini")
        )

    def training_items(self, part: str) -> Sequence[Item[Triple]]:
        return self._dev

    def measure(self, model: Model, training: Sequence[Item[Triple]]) -> list[Measurement]:
        return [np.array([score]) for _, score in self._scored_sentences(model, training)]

    def fit(self, model: Model, part: str, measured: Measured[Triple]) -> Threshold:
        items, scores = zip(*measured, strict=True)
        labels = np.array([item.record.is_true for item in items])
        threshold = best_threshold(np.concatenate(scores), labels)
        return Threshold(threshold=threshold, dev_triples=len(items))

    def score(self, model: Model, items: Sequence[Item[Triple]], fit: Threshold) -> list[Outcome]:
        outcomes = []
        for item, (text, score) in zip(items, self._scored_sentences(model, items), strict=True):
            label, predicted = bool(item.record.is_true), score > fit.threshold
            tied = score == fit.threshold
            values = {"score": score, "label": label, "predicted": predicted}
            values["acc"] = predicted == label and not tied
            if label:
                values["logp"] = score
            prediction = None if tied else verdict(predicted)
            outcomes.append(item.outcome(prediction, values, {"tied": tied}, {"sentence": text}))
        return outcomes

    def _scored_sentences(
        self, model: Model, items: Sequence[Item[Triple]]
    ) -> list[tuple[str, float]]:
        """Word each triple, and return the sentence with its log-probability per token."""
        texts = [wording.text for wording in self._maker.word([item.record for item in items])]
        scored = model.score_sentences([Sentence((text,)) for text in texts], self._pll)
        return [(text, scores.overall_mean) for text, scores in zip(texts, scored, strict=True)]


def best_threshold(scores: Floats, labels: Bools) -> float:
    """Return the threshold, halfway between two scores, that classifies the most correctly."""
    distinct = np.unique(scores)
    cuts = (distinct[:-1] + distinct[1:]) / 2 if len(distinct) > 1 else distinct
    true, false = (np.searchsorted(np.sort(scores[s]), cuts, "right") for s in (labels, ~labels))
    # Each counts the scores up to a cut: the false ones are right there, and the true ones wrong.
    return float(cuts[(false - true).argmax()])
