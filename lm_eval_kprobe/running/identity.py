"""Identifies a model by what it is or does, since paths and server names get reused."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import numpy as np

from lm_eval_kprobe.common import digest, warn_once
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.generation import Decoding, Reply
from lm_eval_kprobe.models.queries import Gap
from lm_eval_kprobe.probes.base import Probe
from lm_eval_kprobe.results.format import ModelRecord, ModelSource
from lm_eval_kprobe.running.outcome_cache import CacheSection, Store

T = TypeVar("T")
Vet = Callable[[Sequence[Reply]], None]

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
# Open questions, on which even two close models soon part ways, and one that needs no thought.
_PROMPTS = (
    "Three unusual uses of a brick are",
    "The old lighthouse keeper opened the letter and",
    "A good name for a bakery on the moon would be",
    "Das Beste an einer langen Zugfahrt ist",
    "The next line of the poem 'Rain on a tin roof' is",
    "The opposite of cold is",
)
_BESIDE_WEIGHTS = 2
_ROUNDING = 1e-3
_NOISE_ALLOWED = 3


def describe_model(model: Model, probe: Probe[Any], store: Store | None) -> ModelRecord:
    """Build the results file's `ModelRecord`: name, fingerprint and settings for this probe."""
    decoding = probe.decoding(model)
    backend, arguments = model.origin.backend, model.origin.arguments
    return ModelRecord(
        name=model.name,
        kind="generative" if decoding else model.kind,
        fingerprint=fingerprint(model, store, decoding, probe.require_answers),
        settings=model.settings() | (model.generator.settings(decoding) if decoding else {}),
        parameters=model.parameters(),
        makeup=model.origin.describe(),
        source=None if arguments is None else ModelSource(backend=backend, arguments=arguments),
    )


def fingerprint(
    model: Model, store: Store | None, decoding: Decoding | None = None, vet: Vet | None = None
) -> str:
    """Hash a model's weights and a few of its answers, or the answers alone for a server.

    `decoding` says how to ask a model that gives no scores, and `vet` may refuse its replies.
    """
    if model.is_dry_run:  # it would record these questions
        return ""
    weights = model.weights_hash()
    if not model.lacks("reading"):
        return digest(weights)
    if decoding and model.lacks("scores"):
        if weights:
            return digest([weights, _reply_texts(model, _PROMPTS[:_BESIDE_WEIGHTS], decoding)])
        return _fingerprint_of_replies(model, store, decoding, vet)
    if weights:
        # Scores too, since a configuration or an adapter can change them with the same weights.
        return digest([weights, np.round(_gap_scores(model, _GAPS[:_BESIDE_WEIGHTS]), 3).tolist()])
    scores = _gap_scores(model, _GAPS)
    if store is not None:
        alone = [score for gap in _GAPS for score in _gap_scores(model, [gap])]
        allowed = _ROUNDING + _NOISE_ALLOWED * _rms_difference(scores, alone)
        name = [model.name, model.settings(), len(scores)]
        scores = _as_first_seen(store, name, scores, _rms_difference, allowed)
    return digest(np.round(scores, 3).tolist())


def _fingerprint_of_replies(
    model: Model, store: Store | None, decoding: Decoding, vet: Vet | None
) -> str:
    """Identify an API model by a hash of its replies to fixed prompts, tolerating small noise."""
    replies = model.generator.write(_PROMPTS, decoding)
    if vet:
        vet(replies)
    texts = [reply.text for reply in replies]
    if store is not None:
        allowed = _NOISE_ALLOWED * _count_differing(texts, _reply_texts(model, _PROMPTS, decoding))
        if allowed >= len(texts):
            warn_once(
                f"{model.name} words its replies anew each time, so the cache knows it by its "
                "name alone. Use another cache when another model takes that name."
            )
        name = [model.name, model.settings(), asdict(decoding)]
        texts = _as_first_seen(store, name, texts, _count_differing, allowed)
    return digest(texts)


def _as_first_seen(
    store: Store,
    name: object,
    answers: list[T],
    distance: Callable[[list[T], list[T]], float],
    allowed: float,
) -> list[T]:
    """Return a server's cached fingerprint answers if `answers` are near them, else store these."""
    section: CacheSection[list[list[T]]] = CacheSection(store, "models", json.dumps, json.loads)
    seen = section.get(name) or []
    nearest = min(seen, key=partial(distance, answers), default=None)
    if nearest is not None and distance(answers, nearest) <= allowed:
        return nearest
    section.put(name, [*seen, answers])
    return answers


def _gap_scores(model: Model, gaps: Sequence[Gap]) -> list[float]:
    """Return the log-probabilities of all answers of the gaps, as one flat list."""
    return [float(total) for scores in model.score_answers(gaps) for total in scores.totals]


def _reply_texts(model: Model, prompts: Sequence[str], decoding: Decoding) -> list[str]:
    return [reply.text for reply in model.generator.write(prompts, decoding)]


def _rms_difference(one: list[float], other: list[float]) -> float:
    return float(np.sqrt(np.mean(np.subtract(one, other) ** 2)))


def _count_differing(one: list[str], other: list[str]) -> int:
    """Count the positions at which two lists of replies differ, skipping empty replies."""
    return sum(bool(a and b and a != b) for a, b in zip(one, other, strict=True))
