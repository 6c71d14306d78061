"""Commonsense triples by pointwise mutual information (Davison, Feldman and Rush 2019)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.triples import Triple
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Floats, HiddenSpan, Sentence
from lm_eval_kprobe.options import Size, expecting
from lm_eval_kprobe.probes.base import Fit, Item
from lm_eval_kprobe.probes.candidates import logp, per_token
from lm_eval_kprobe.probes.commonsense.base import (
    SentenceOptions,
    TripleProbe,
    TripleSetup,
    verdict,
)
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome
from lm_eval_kprobe.wording import Form, Role, Wording

DEFAULT_LAMBDA = 1.5

_AIC_LAMBDAS = [round(0.5 + 0.05 * step, 2) for step in range(90)]
_HIDDEN = Form("something")
_DIRECTIONS: tuple[tuple[Role, Role], ...] = (("tail", "head"), ("head", "tail"))


def pmi_terms(model: Model, wordings: Sequence[Wording]) -> tuple[Floats, Floats]:
    """Return log p(one entity | the other, r) and log p(one entity | r), as means of both ways."""
    return _terms_and_likelihoods(model, wordings)[:2]


def _terms_and_likelihoods(
    model: Model, wordings: Sequence[Wording]
) -> tuple[Floats, Floats, Floats]:
    """Return the two terms of `pmi_terms`, and each sentence's log-probability per token.

    Under a masked model the latter is that of the sentence's entities.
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
    """Scores a triple by how much its head and tail predict each other, and clusters the scores."""

    options_type = PmiOptions
    metrics = standard.PMI

    def __init__(self, setup: TripleSetup, options: PmiOptions, inputs: Inputs) -> None:
        super().__init__(setup, options, inputs)
        self._lambda, self._seed = options.lambda_, options.seed

    def cost(self, item: Item[Triple], model: Model) -> int:
        return 4

    def score(self, model: Model, items: Sequence[Item[Triple]], fit: Fit) -> list[Outcome]:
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
                items, wordings, *_terms_and_likelihoods(model, wordings), strict=True
            )
        ]

    def finish(self, outcomes: list[Outcome]) -> tuple[list[Outcome], Fit]:
        """Weigh the two terms, and split the scores into true and false without their labels."""
        conditional = np.array([outcome.values["conditional"] for outcome in outcomes])
        marginal = np.array([outcome.values["marginal"] for outcome in outcomes])
        weights = _AIC_LAMBDAS if isinstance(self._lambda, str) else [self._lambda]
        mixtures = {w: _two_gaussians(w * conditional - marginal, self._seed) for w in weights}
        # The authors keep the largest AIC. The smallest lands at the end of the range.
        weight = max(weights, key=lambda w: mixtures[w][0])
        predictions = mixtures[weight][1]
        finished = [
            _with_verdict(outcome, float(score), predicted)
            for outcome, score, predicted in zip(
                outcomes, weight * conditional - marginal, predictions, strict=True
            )
        ]
        return finished, Weighting(lambda_=weight, counts={"unclassified": predictions.count(None)})


def _two_gaussians(scores: Floats, seed: int) -> tuple[float, list[Any]]:
    """Fit two Gaussians. Return the AIC, and whether each score is in the upper one, or None."""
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
