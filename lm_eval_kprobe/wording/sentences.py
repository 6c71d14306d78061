"""The four ways to turn a triple into a sentence (Davison, Feldman and Rush 2019)."""

from collections.abc import Collection, Sequence
from functools import cache
from itertools import islice, product
from typing import Literal

import inflect
import numpy as np
from lemminflect import getAllLemmas, getInflection

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.cache import cached_each
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.triples import Triple
from lm_eval_kprobe.models.auxiliary import load_coherency_model
from lm_eval_kprobe.models.queries import Sentence
from lm_eval_kprobe.wording.patterns import (
    Form,
    Pattern,
    Role,
    Slot,
    Wording,
    name_pattern,
    read_patterns,
)

_DETERMINERS = frozenset(
    {"a", "all", "an", "any", "each", "every", "her", "his", "it", "its", "many", "much", "my"}
    | {"no", "not", "our", "some", "that", "the", "their", "this", "your"}
)
_PRONOUNS = frozenset(
    {"anyone", "anything", "everyone", "everything", "he", "i", "nobody", "nothing", "she"}
    | {"somebody", "someone", "something", "they", "we", "you"}
)
_NUMBERS = frozenset(
    {"two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"}
    | {"twenty", "thirty", "forty", "fifty", "sixty", "hundred", "thousand", "million"}
)
_ENGLISH = inflect.engine()

Method = Literal["concat", "template", "grammar", "coherency"]

_LENGTH_EXPONENT = 0.2


@cache
def forms(phrase: str) -> tuple[Form, ...]:
    """Return every form, the likeliest by rule first. The bare phrase is always among them."""
    first, *rest = phrase.split()
    lower, bare = first.lower(), Form(phrase)
    if rest and _is_plural_number(lower):
        return _distinct(Form(" ".join([first, *rest[:-1], _plural(rest[-1])])), bare)
    if lower in _DETERMINERS | _PRONOUNS or not first[0].isalpha():
        return (bare,)

    # The lexicon lists each part of speech that a word can have. A word that it lacks is a noun.
    parts = set(getAllLemmas(lower)) or {"NOUN"}
    with_article, as_gerund = [], []
    if parts & {"NOUN", "ADJ"}:
        indefinite = _ENGLISH.a(first).split()[0]
        with_article = [Form(phrase, f"{indefinite} "), Form(phrase, "the ")]
    if parts & {"VERB", "AUX"} and not lower.endswith("ing"):
        as_gerund = [Form(" ".join([getInflection(first, "VBG")[0], *rest]))]
    # "play" alone is taken for a noun, "play chess" for a verb, and "light bulb" for an adjective.
    if rest and "ADJ" not in parts:
        return _distinct(*as_gerund, *with_article, bare)
    return _distinct(*with_article, *as_gerund, bare)


def _is_plural_number(word: str) -> bool:
    return word.partition("-")[0] in _NUMBERS or (word.isdigit() and word != "1")


def _plural(noun: str) -> str:
    lemma = getAllLemmas(noun, "NOUN").get("NOUN", (noun,))[0]
    return _ENGLISH.plural_noun(lemma)


def _distinct(*candidates: Form) -> tuple[Form, ...]:
    return tuple(dict.fromkeys(candidates))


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
        from lm_eval_kprobe.wording.sentences import forms

        return forms(phrase)


class _CoherencyJudge:
    """Picks the wording that a fixed model finds likeliest, and remembers the choice on disk."""

    def __init__(self, model: str, inputs: Inputs) -> None:
        helper = load_coherency_model(model)
        inputs.record("coherency_model", helper.weights_hash)
        log.info("%s words each new triple, on the CPU. Its choices are cached.", model)
        self._helper = helper

    def choose(self, candidates: Sequence[Sequence[Wording]]) -> list[Wording]:
        keys = [
            (self._helper.weights_hash, [wording.text for wording in wordings])
            for wordings in candidates
        ]
        places = cached_each(
            "sentences", keys, lambda new: map(np.array, self._likeliest([t for _, t in new]))
        )
        return [wordings[int(place)] for wordings, place in zip(candidates, places, strict=True)]

    def _likeliest(self, groups: Sequence[Sequence[str]]) -> list[int]:
        sentences = [Sentence((text,)) for texts in groups for text in texts]
        coherencies = (
            float(scores.totals[0] / scores.lengths[0] ** _LENGTH_EXPONENT)
            for scores in self._helper.model.score_sentences(sentences)
        )
        values = [list(islice(coherencies, len(texts))) for texts in groups]
        return [group.index(max(group)) for group in values]
