"""Turns triples into sentences, in the four ways of Davison, Feldman and Rush (2019)."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Literal

import numpy as np
import yaml

from lm_eval_kprobe.common import log, shipped_folder
from lm_eval_kprobe.data.cache import cached_each
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.templates import Template
from lm_eval_kprobe.data.triples import Triple
from lm_eval_kprobe.models.auxiliary import load_coherency_model
from lm_eval_kprobe.models.queries import Gap, Ints, Sentence, Span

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
# A pattern is a template rendered with these Unicode noncharacters in its slots. So a triple's own
# text never passes through Jinja, and its place in the sentence is known.
SLOTS = {"head": "\ufdd0", "tail": "\ufdd1", "bare_head": "\ufdd2", "bare_tail": "\ufdd3"}

Method = Literal["concat", "template", "grammar", "coherency"]
Role = Literal["head", "tail"]


@dataclass(frozen=True)
class Form:
    """The head or tail of a triple as it is inflected in a sentence, such as "playing chess"."""

    words: str
    article: str = ""
    """With its trailing space. A masked model sees it as context, not as part of the entity."""


@dataclass(frozen=True)
class Wording:
    """A triple as a sentence: a pattern, filled with a form of the head and of the tail."""

    pattern: str
    head: Form
    tail: Form

    @property
    def text(self) -> str:
        """The whole sentence, capitalised."""
        text = self._fill(self.pattern)
        return text[0].upper()[0] + text[1:]

    def span(self, role: Role) -> Span:
        """Return the start and end of the head or the tail in the sentence, without its article."""
        slot = SLOTS[role] if SLOTS[role] in self.pattern else SLOTS[f"bare_{role}"]
        end = len(self._fill(self.pattern[: self.pattern.index(slot) + 1]))
        return end - len(getattr(self, role).words), end

    def gap_for_tail(self, answers: tuple[str, ...]) -> Gap:
        """Return the sentence as a cloze: the tail is the gap, and `answers` are candidates."""
        start, end = self.span("tail")
        return Gap(self.text[:start], answers, self.text[end:])

    def _fill(self, pattern: str) -> str:
        """Replace the placeholders in a sentence pattern by the triple's head and tail phrases."""
        head, tail = self.head.article + self.head.words, self.tail.article + self.tail.words
        texts = {"head": head, "tail": tail, "bare_head": head, "bare_tail": tail}
        return pattern.translate({ord(SLOTS[name]): text for name, text in texts.items()})


def read_patterns(inputs: Inputs) -> dict[str, list[str]]:
    """Read the templates that turn a commonsense triple into a sentence, by relation."""
    file = inputs.open("template", shipped_folder("templates") / "conceptnet.yaml")
    return {
        relation: [Template(source, file.name).render(**SLOTS) for source in sources]
        for relation, sources in yaml.safe_load(file.text).items()
    }


@cache
def forms(phrase: str) -> tuple[Form, ...]:
    """Return a phrase's inflections (bare, with articles, gerund, plural), likeliest first."""
    # Imported here, since they take seconds to load.
    import inflect
    from lemminflect import getAllLemmas, getInflection

    first, *rest = phrase.split()
    lower, bare = first.lower(), Form(phrase)
    if rest and (lower.partition("-")[0] in _NUMBERS or (lower.isdigit() and lower != "1")):
        noun = getAllLemmas(rest[-1], "NOUN").get("NOUN", rest[-1:])[0]
        plural = Form(" ".join([first, *rest[:-1], inflect.engine().plural_noun(noun)]))
        return (bare,) if plural == bare else (plural, bare)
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
    is_verb = rest and "ADJ" not in parts
    inflected = as_gerund + with_article if is_verb else with_article + as_gerund
    return tuple(dict.fromkeys([*inflected, bare]))


def known_relations(method: Method, inputs: Inputs) -> Collection[str] | None:
    """Return the relations that `method` has sentence templates for, or None if any will do."""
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
        """Turn each triple into a sentence: the likeliest with "coherency", else the first one."""
        candidates = [self._candidates(triple) for triple in triples]
        if self._method != "coherency":
            return [wordings[0] for wordings in candidates]
        keys = [(self._judge.weights_hash, [w.text for w in wordings]) for wordings in candidates]
        places = cached_each("sentences", keys, lambda new: self._likeliest([t for _, t in new]))
        return [wordings[int(place)] for wordings, place in zip(candidates, places, strict=True)]

    def _candidates(self, triple: Triple) -> list[Wording]:
        """List all sentences that templates and inflections make of a triple, default first."""
        if self._patterns:
            patterns = self._patterns[triple.relation]
        else:  # "concat" words a relation by its own name
            words = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", triple.relation).lower()
            patterns = [f"{SLOTS['head']} {words} {SLOTS['tail']}."]
        return [
            Wording(pattern, head, tail)
            for pattern in patterns
            for head in self._forms(triple.head, "head", pattern)
            for tail in self._forms(triple.tail, "tail", pattern)
        ]

    def _forms(self, phrase: str, role: Role, pattern: str) -> Sequence[Form]:
        """Return the inflected forms to try for a phrase, or just the phrase if none are wanted."""
        inflects = self._method in ("grammar", "coherency") and SLOTS[role] in pattern
        return forms(phrase) if inflects else [Form(phrase)]

    def _likeliest(self, groups: Sequence[Sequence[str]]) -> list[Ints]:
        """Return the index of each group's likeliest sentence under the coherency model."""
        sentences = [Sentence((text,)) for texts in groups for text in texts]
        coherencies = (
            float(scores.totals[0] / scores.lengths[0] ** _LENGTH_EXPONENT)
            for scores in self._judge.model.score_sentences(sentences)
        )
        return [np.array(np.argmax(list(islice(coherencies, len(texts))))) for texts in groups]
