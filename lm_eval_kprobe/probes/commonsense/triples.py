"""Tells true commonsense triples from false ones, by the sentences that word them.

One method is the sentence's likelihood (Trinh and Le 2019). The other is the pointwise mutual
information (PMI) of head and tail (Davison, Feldman and Rush 2019).
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from more_itertools import interleave_longest, map_reduce
from pydantic import Field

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
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Bools, Floats, HiddenSpan, Pll, Sentence
from lm_eval_kprobe.options import FileOptions, Size, expecting
from lm_eval_kprobe.probes.base import Fit, Item, Measured, Measurement, Probe, Setup
from lm_eval_kprobe.probes.candidates import logp, per_token
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome
from lm_eval_kprobe.wording import Form, Method, Role, SentenceMaker, Wording, known_relations

DEFAULT_LAMBDA = 1.5

_AIC_LAMBDAS = [round(0.5 + 0.05 * step, 2) for step in range(90)]
_HIDDEN = Form("something")
_DIRECTIONS: tuple[tuple[Role, Role], ...] = (("tail", "head"), ("head", "tail"))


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
    tokens_per_item = 16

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
    """Return "true" if `is_true` is true, and otherwise (also for None) "false"."""
    return "true" if is_true else "false"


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
        """Return the log-probability per token of each training triple's sentence."""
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


def pmi_terms(model: Model, wordings: Sequence[Wording]) -> tuple[Floats, Floats, Floats]:
    """Return the two terms of each triple's PMI, and its sentence's log-probability per token.

    The terms are log p(one entity | the other, r) and log p(one entity | r), as means of both
    ways. Under a masked model, the third array is for the sentence's entities alone.
    """
    if model.kind == "masked":
        queries = [
            HiddenSpan(wording.text, wording.span(asked), also_hidden)
            for wording in wordings
            for asked, other in _DIRECTIONS
            for also_hidden in (None, wording.span(other))
        ]
        conditional, marginal = model.unmask(queries).reshape(-1, 2, 2).mean(axis=1).T
        if model.encoder is None:
            return conditional, marginal, np.full(len(wordings), np.nan)
        entities = model.encoder.spell([query.text[slice(*query.span)] for query in queries[::2]])
        lengths = np.array([len(tokens) if tokens else np.nan for tokens in entities])
        return conditional, marginal, conditional / lengths.reshape(-1, 2).mean(axis=1)
    sentences = [
        Sentence((replace(wording, head=head, tail=tail).text,))
        for wording in wordings
        for head in (wording.head, _HIDDEN)
        for tail in (wording.tail, _HIDDEN)
    ]
    scored = model.score_sentences(sentences)
    totals = np.concatenate([scores.totals for scores in scored])
    both, head_only, tail_only, neither = totals.reshape(-1, 4).T
    one_only = (head_only + tail_only) / 2
    return both - one_only, one_only - neither, np.concatenate(list(map(per_token, scored[::4])))


class PmiOptions(SentenceOptions):
    """The weight of the conditional term, and the seed of the split into true and false."""

    lambda_: Annotated[
        Size | Literal["aic"], expecting('a positive number up to a million, or "aic"')
    ] = Field(DEFAULT_LAMBDA, alias="lambda")
    seed: int = 0


class Weighting(Fit):
    """The weight that the conditional term was given."""

    lambda_: float = Field(serialization_alias="lambda")


class Pmi(TripleProbe):
    """Judges triples true or false by the pointwise mutual information of head and tail."""

    options_type = PmiOptions
    metrics = standard.PMI

    def __init__(self, setup: TripleSetup, options: PmiOptions, inputs: Inputs) -> None:
        super().__init__(setup, options, inputs)
        self._lambda, self._seed = options.lambda_, options.seed

    def cost(self, item: Item[Triple], model: Model) -> int:
        return 4

    def score(self, model: Model, items: Sequence[Item[Triple]], fit: Fit) -> list[Outcome]:
        """Return outcomes with each triple's PMI terms and label. `finish` adds the predictions."""
        wordings = self._maker.word([item.record for item in items])
        return [
            item.outcome(
                values={
                    "label": bool(item.record.is_true),
                    "conditional": conditional,
                    "marginal": marginal,
                    "pmi": conditional - marginal,
                    **logp(likelihood if item.record.is_true else []),
                },
                details={"sentence": wording.text},
            )
            for item, wording, conditional, marginal, likelihood in zip(
                items, wordings, *pmi_terms(model, wordings), strict=True
            )
        ]

    def finish(self, outcomes: list[Outcome]) -> tuple[list[Outcome], Fit]:
        """Compute each triple's weighted PMI, and label it by a two-Gaussian mixture of all."""
        conditional = np.array([outcome.values["conditional"] for outcome in outcomes])
        marginal = np.array([outcome.values["marginal"] for outcome in outcomes])
        weights = _AIC_LAMBDAS if isinstance(self._lambda, str) else [self._lambda]
        mixtures = {w: _two_gaussians(w * conditional - marginal, self._seed) for w in weights}
        # The authors keep the largest AIC. The smallest lands at the end of the range.
        weight = max(weights, key=lambda w: mixtures[w][0])
        scores, predictions = (weight * conditional - marginal).tolist(), mixtures[weight][1]
        finished = list(map(_with_verdict, outcomes, scores, predictions))
        return finished, Weighting(lambda_=weight, counts={"unclassified": predictions.count(None)})


def _two_gaussians(scores: Floats, seed: int) -> tuple[float, list[Any]]:
    """Fit two Gaussians. Return the AIC, and if each score is in the upper (None if all tie)."""
    from sklearn.mixture import GaussianMixture

    if not np.ptp(scores):
        return -np.inf, [None] * len(scores)
    points = ((scores - scores.mean()) / scores.std())[:, None]
    # Sorted, so that the fit does not depend on the order of the items.
    mixture = GaussianMixture(2, random_state=seed % 2**32).fit(np.sort(points, axis=0))
    return mixture.aic(points), (mixture.predict(points) == mixture.means_.argmax()).tolist()


def _with_verdict(outcome: Outcome, score: float, predicted: bool | None) -> Outcome:
    """Add a triple's final score to its outcome and, if it was classified, the prediction."""
    values = outcome.values | {"score": score}
    if predicted is None:
        return replace(outcome, values=values)
    values["predicted"] = float(predicted)
    return replace(outcome, prediction=verdict(predicted), values=values)
