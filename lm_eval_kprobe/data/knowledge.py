"""Finds the triples whose words occur in a question or its passage."""

import re
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path

from more_itertools import map_reduce

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.tables import Layout
from lm_eval_kprobe.data.triples import Triple, read_known_triples, read_own_triples

_WORD = re.compile(r"\w+")
_LONGEST_PHRASE = 4


@cache
def stop_words() -> Collection[str]:
    """Return the English words that carry no content, such as "the"."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return frozenset(ENGLISH_STOP_WORDS)


def read_knowledge(own: Path | None, layout: Layout, inputs: Inputs) -> list[Triple]:
    """Return ConceptNet's triples, or those of a file that are not marked as false."""
    if own is None:
        return read_known_triples(inputs)
    triples = read_own_triples(inputs.open("triples", own), relations=None, layout=layout)
    true = [triple for triple in triples if triple.is_true is not False]
    if len(true) < len(triples):
        log.info("%s: %d false triples are left out.", own, len(triples) - len(true))
    return true


class TripleIndex:
    """Looks up triples by their head and tail, in any case. Long or empty phrases never match."""

    def __init__(self, triples: Iterable[Triple]) -> None:
        plain = (Triple(t.relation, _lower_words(t.head), _lower_words(t.tail)) for t in triples)
        self.triples = [
            triple
            for triple in dict.fromkeys(plain)
            if triple.head != triple.tail and _can_match(triple.head) and _can_match(triple.tail)
        ]
        self._by_head = map_reduce(self.triples, lambda triple: triple.head)

    def within(self, question: str, passage: str) -> list[Triple]:
        """Return the triples found in the two texts, with those that link the two texts first."""
        asked, told = _phrases(question), _phrases(passage)
        both = asked | told
        found = [t for head in both for t in self._by_head.get(head, ()) if t.tail in both]

        def priority(triple: Triple) -> tuple[int, str, str, str]:
            ends = {triple.head, triple.tail}
            distance = 2 if not ends & asked else 0 if ends - told and ends - asked else 1
            return distance, triple.head, triple.tail, triple.relation

        return sorted(found, key=priority)


def _lower_words(text: str) -> str:
    return " ".join(_WORD.findall(text.lower()))


def _can_match(phrase: str) -> bool:
    words = phrase.split()
    return len(words) <= _LONGEST_PHRASE and not all(word in stop_words() for word in words)


def _phrases(text: str) -> set[str]:
    words = _WORD.findall(text.lower())
    sizes = range(1, _LONGEST_PHRASE + 1)
    return {" ".join(words[i : i + n]) for n in sizes for i in range(len(words) - n + 1)}
