"""The grammatical forms that one of ConceptNet's lemmatised phrases may take in a sentence."""

from functools import cache

import inflect
from lemminflect import getAllLemmas, getInflection

from lm_eval_kprobe.wording.patterns import Form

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
