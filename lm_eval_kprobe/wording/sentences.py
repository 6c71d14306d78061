"""The four ways to turn a triple into a sentence (Davison, Feldman and Rush 2019)."""

import json
from collections.abc import Collection, Sequence
from itertools import islice, product
from typing import Literal

from lm_eval_kprobe.common import digest, log
from lm_eval_kprobe.data.cache import cache_folder, read_cached, write_atomically
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.triples import Triple
from lm_eval_kprobe.models.auxiliary import load_coherency_model
from lm_eval_kprobe.models.base import Sentence
from lm_eval_kprobe.wording.patterns import (
    Form,
    Pattern,
    Role,
    Slot,
    Wording,
    name_pattern,
    read_patterns,
)

Method = Literal["concat", "template", "grammar", "coherency"]

_LENGTH_EXPONENT = 0.2


def known_relations(method: Method, inputs: Inputs) -> Collection[str] | None:
    """Return the relations that a method can word, or None if it can word any."""
    return None if method == "concat" else read_patterns(inputs)


class SentenceMaker:
    def __init__(self, method: Method, coherency_model: str, inputs: Inputs) -> None:
        self._patterns = None if method == "concat" else read_patterns(inputs)
        self._method = method
        self._judge = _CoherencyJudge(coherency_model, inputs) if method == "coherency" else None

    def word(self, triples: Sequence[Triple]) -> list[Wording]:
        candidates = [self._candidates(triple) for triple in triples]
        if self._judge:
            return self._judge.choose(candidates)
        return [wordings[0] for wordings in candidates]

    def _candidates(self, triple: Triple) -> list[Wording]:
        """List the wordings, with the first template and the likeliest forms by rule in front."""
        patterns = (
            self._patterns[triple.relation] if self._patterns else [name_pattern(triple.relation)]
        )
        return [
            Wording(pattern, head, tail)
            for pattern in patterns
            for head, tail in product(
                self._forms(triple.head, "head", pattern), self._forms(triple.tail, "tail", pattern)
            )
        ]

    def _forms(self, phrase: str, role: Role, pattern: Pattern) -> Sequence[Form]:
        if self._method in ("concat", "template") or Slot(role) not in pattern:
            return [Form(phrase)]
        # Imported here, since its libraries take seconds to load.
        from lm_eval_kprobe.wording.word_forms import forms

        return forms(phrase)


class _CoherencyJudge:
    """Picks the wording that a fixed model finds likeliest, and remembers the choice on disk."""

    def __init__(self, model: str, inputs: Inputs) -> None:
        helper = load_coherency_model(model)
        inputs.record("coherency_model", helper.weights_hash)
        log.info("%s words each new triple, on the CPU. Its choices are cached.", model)
        self._scorer = helper.model
        self._path = cache_folder() / "sentences" / f"v1-{helper.weights_hash[:16]}.json"

    def choose(self, candidates: Sequence[Sequence[Wording]]) -> list[Wording]:
        texts = [[wording.text for wording in wordings] for wordings in candidates]
        keys = [digest(options) for options in texts]
        chosen = self._remembered()
        if missing := {
            k: options for k, options in zip(keys, texts, strict=True) if k not in chosen
        }:
            found = dict(zip(missing, self._likeliest(list(missing.values())), strict=True))
            # Read again, to keep what other processes added meanwhile.
            chosen = found | self._remembered()
            write_atomically(self._path, json.dumps(chosen).encode())
        return [wordings[chosen[key]] for wordings, key in zip(candidates, keys, strict=True)]

    def _remembered(self) -> dict[str, int]:
        chosen: dict[str, int] = read_cached(self._path, json.loads) or {}
        return chosen

    def _likeliest(self, groups: Sequence[Sequence[str]]) -> list[int]:
        sentences = [Sentence((text,)) for texts in groups for text in texts]
        coherencies = (
            float(scores.totals[0] / scores.lengths[0] ** _LENGTH_EXPONENT)
            for scores in self._scorer.score_sentences(sentences)
        )
        values = [list(islice(coherencies, len(texts))) for texts in groups]
        return [group.index(max(group)) for group in values]
