"""The four ways to turn a triple into a sentence (Davison, Feldman and Rush 2019)."""

from collections.abc import Collection, Sequence
from functools import cache
from itertools import islice
from typing import Literal

import numpy as np

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.cache import cached_each
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.triples import Triple
from lm_eval_kprobe.models.auxiliary import load_coherency_model
from lm_eval_kprobe.models.queries import Ints, Sentence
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
_LENGTH_EXPONENT = 0.2

Method = Literal["concat", "template", "grammar", "coherency"]


@cache
def forms(phrase: str) -> tuple[Form, ...]:
    """Return a phrase bare, with articles, as a gerund or as a plural: the likeliest form first."""
    # Imported here, since they take seconds to load.
    import inflect
    from lemminflect import getAllLemmas, getInflection

    first, *rest = phrase.split()
    lower, bare = first.lower(), Form(phrase)
    if rest and (lower.partition("-")[0] in _NUMBERS or (lower.isdigit() and lower != "1")):
        noun = getAllLemmas(rest[-1], "NOUN").get("NOUN", rest[-1:])[0]
        plural = inflect.engine().plural_noun(noun)
        return _distinct(Form(" ".join([first, *rest[:-1], plural])), bare)
    if lower in _DETERMINERS | _PRONOUNS or not first[0].isalpha():
        return (bare,)

    # The lexicon lists each part of speech that a word can have. A word that it lacks is a noun.
    parts = set(getAllLemmas(lower)) or {"NOUN"}
    with_article, as_gerund = [], []
    if parts & {"NOUN", "ADJ"}:
        indefinite = inflect.engine().a(first).split()[0]
        with_article = [Form(phrase, f"{indefinite} "), Form(phrase, "the ")]
    if parts & {"VERB", "AUX"} and not lower.endswith("ing"):
        as_gerund = [Form(" ".join([getInflection(first, "VBG")[0], *rest]))]
    # "play" alone is taken for a noun, "play chess" for a verb, and "light bulb" for an adjective.
    if rest and "ADJ" not in parts:
        return _distinct(*as_gerund, *with_article, bare)
    return _distinct(*with_article, *as_gerund, bare)


def _distinct(*candidates: Form) -> tuple[Form, ...]:
    return tuple(dict.fromkeys(candidates))


def known_relations(method: Method, inputs: Inputs) -> Collection[str] | None:
    """Return the relations that a method can word, or None if it can word any."""
    return None if method == "concat" else read_patterns(inputs)


class SentenceMaker:
    """Words triples as sentences. With "coherency", a fixed model picks the likeliest wording."""

    def __init__(self, method: Method, coherency_model: str, inputs: Inputs) -> None:
        self._patterns = None if method == "concat" else read_patterns(inputs)
        self._method = method
        if method == "coherency":
            self._judge = load_coherency_model(coherency_model)
            inputs.record("coherency_model", self._judge.weights_hash)
            log.info(
                "%s chooses a sentence for each new triple, on the CPU. That can take minutes, "
                "and the choices are cached.",
                coherency_model,
            )

    def word(self, triples: Sequence[Triple]) -> list[Wording]:
        """Return the chosen wording of each triple."""
        candidates = [self._candidates(triple) for triple in triples]
        if self._method != "coherency":
            return [wordings[0] for wordings in candidates]
        keys = [(self._judge.weights_hash, [w.text for w in wordings]) for wordings in candidates]
        places = cached_each("sentences", keys, lambda new: self._likeliest([t for _, t in new]))
        return [wordings[int(place)] for wordings, place in zip(candidates, places, strict=True)]

    def _candidates(self, triple: Triple) -> list[Wording]:
        """List the wordings, with the first template and the likeliest forms by rule in front."""
        patterns = (
            self._patterns[triple.relation] if self._patterns else [name_pattern(triple.relation)]
        )
        return [
            Wording(pattern, head, tail)
            for pattern in patterns
            for head in self._forms(triple.head, "head", pattern)
            for tail in self._forms(triple.tail, "tail", pattern)
        ]

    def _forms(self, phrase: str, role: Role, pattern: Pattern) -> Sequence[Form]:
        """Return the inflected forms to try for a phrase, or just the phrase if none are wanted."""
        inflects = self._method in ("grammar", "coherency") and Slot(role) in pattern
        return forms(phrase) if inflects else [Form(phrase)]

    def _likeliest(self, groups: Sequence[Sequence[str]]) -> list[Ints]:
        """Return the index of each group's most coherent sentence."""
        sentences = [Sentence((text,)) for texts in groups for text in texts]
        coherencies = (
            float(scores.totals[0] / scores.lengths[0] ** _LENGTH_EXPONENT)
            for scores in self._judge.model.score_sentences(sentences)
        )
        return [np.array(np.argmax(list(islice(coherencies, len(texts))))) for texts in groups]
