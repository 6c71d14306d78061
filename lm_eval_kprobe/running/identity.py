"""Identifies a model by what it is or does, since paths and server names get reused."""

import json
from collections.abc import Sequence
from functools import partial

import numpy as np

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Floats, Gap
from lm_eval_kprobe.models.transcript import Transcript
from lm_eval_kprobe.running.cache import CacheSection, Store

# The first has no context, so its score depends on the prefix token.
_GAPS = (
    Gap("", ("Boats",), " float."),
    Gap("The ferry to the island leaves at ", ("noon", "half past six"), "."),
    Gap("The capital of Australia is ", ("Canberra", "Sydney, New South Wales"), "."),
    Gap("Marie Curie was born in ", ("Warsaw in 1867", "Paris"), "."),
    Gap("A hammer is used for ", ("driving nails into wood", "eating soup"), "."),
    Gap("The chemical symbol of gold is ", ("Au", "Ag, and that of iron is Fe"), "."),
    Gap("Seventeen times 23 equals ", ("391", "401 minus 10"), "."),
    Gap("def area(radius): return ", ("math.pi * radius ** 2", "None"), ""),
    Gap("Der Zug nach Hamburg hat ", ("zehn Minuten Verspätung", "Hunger"), "."),
    Gap("She could not lift the box because it was too ", ("heavy", "polite to ask"), "."),
    Gap("The native language of Pablo Neruda is ", ("Spanish", "English or French"), "."),
    Gap("Sorry, but I ", ("cannot help with that request", "ate your sandwich"), "."),
)
_GAPS_BESIDE_WEIGHTS = 2
_ROUNDING = 1e-3
_NOISE_ALLOWED = 3


def fingerprint(model: Model, store: Store | None) -> str:
    if isinstance(model, Transcript):  # it stands in for a model, and would list these questions
        return ""
    if weights := model.weights_hash():
        # Scores too, since a configuration or an adapter can change them with the same weights.
        return digest([weights, _scores(model, _GAPS[:_GAPS_BESIDE_WEIGHTS]).round(3).tolist()])
    scores = _scores(model, _GAPS)
    if store is not None:
        scores = _as_first_seen(model, scores, store)
    return digest(scores.round(3).tolist())


def _as_first_seen(model: Model, scores: Floats, store: Store) -> Floats:
    """Return the scores that the cache knows this model by: a server's vary with its batches."""
    alone = np.concatenate([_scores(model, [gap]) for gap in _GAPS])
    allowed = _ROUNDING + _NOISE_ALLOWED * _distance(scores, alone)
    section: CacheSection[list[list[float]]] = CacheSection(store, "models", json.dumps, json.loads)
    seen = section.get(name := [model.name, model.settings(), len(scores)]) or []
    nearest = min(map(np.array, seen), key=partial(_distance, scores), default=None)
    if nearest is not None and _distance(scores, nearest) <= allowed:
        return nearest
    section.put(name, [*seen, scores.tolist()])
    return scores


def _scores(model: Model, gaps: Sequence[Gap]) -> Floats:
    return np.concatenate([scores.totals for scores in model.score_answers(gaps)])


def _distance(one: Floats, other: Floats) -> float:
    return float(np.sqrt(np.mean((one - other) ** 2)))
