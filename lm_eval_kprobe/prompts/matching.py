"""Finds the sentences of a passage that name both entities of a fact."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ahocorasick import Automaton

from lm_eval_kprobe.data.facts import Fact
from lm_eval_kprobe.data.ordering import grouped
from lm_eval_kprobe.scoring.base import Span

# A mark and a capital after it, unless the mark ends an initial or a common abbreviation.
_SENTENCE_END = re.compile(
    r"[.!?](?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|No|Jr|Sr|vs)\.)(?<!\bMrs\.)"
    r"[\"')\]]?\s+(?=[\"'(]?[A-Z])"
)
_PUNCTUATION = re.compile(r"[^\w ]")


class Mention(NamedTuple):
    relation: str
    text: str
    subject: Span
    object: Span

    @property
    def extent(self) -> Span:
        """From the start of the first name to the end of the second."""
        return min(self.subject[0], self.object[0]), max(self.subject[1], self.object[1])

    def in_its_sentence(self) -> "Mention":
        """Cut the text down to the sentence that holds the names."""
        first, last = self.extent
        earlier = _SENTENCE_END.finditer(self.text, 0, first + 1)
        start = max((boundary.end() for boundary in earlier), default=0)
        later = _SENTENCE_END.search(self.text, last)
        sentence = self.text[start : later.end() if later else None].rstrip()
        subject, obj = ((begin - start, end - start) for begin, end in (self.subject, self.object))
        return Mention(self.relation, sentence, subject, obj)


class PairFinder:
    """Finds all names in one pass (Aho-Corasick), and then pairs up those that make a fact."""

    def __init__(self, facts: Iterable[Fact], max_words_between: int) -> None:
        self._relations: dict[str, dict[str, list[str]]] = {}
        names = set()
        for fact in dict.fromkeys(facts):
            by_object = self._relations.setdefault(fact.subject, {})
            by_object.setdefault(fact.object, []).append(fact.relation)
            names |= {fact.subject, fact.object}
        self._automaton = Automaton()
        for key, alike in grouped(names, _spaced).items():
            self._automaton.add_word(key, alike)
        self._automaton.make_automaton()
        self._too_far = re.compile(rf"(?:\W*+\w[\w']*+){{{max_words_between + 1}}}")

    def mentions(self, passage: str) -> Iterator[Mention]:
        # A match ends on the space after the name, which the leading space shifts by one.
        ends = [
            (name, last - 1)
            for last, alike in self._automaton.iter(_spaced(passage))
            for name in alike
        ]
        pairs = [
            (subject, end, name, other_end)
            for subject, end in ends
            if (by_object := self._relations.get(subject))
            for name, other_end in ends
            if name in by_object
        ]
        for subject, end, name, other_end in pairs:
            here, there = (end - len(subject), end), (other_end - len(name), other_end)
            is_exact = passage.endswith(subject, 0, end) and passage.endswith(name, 0, other_end)
            if is_exact and self._are_close(passage, min(here, there), max(here, there)):
                for relation in self._relations[subject][name]:
                    yield Mention(relation, passage, here, there)

    def _are_close(self, passage: str, first: Span, second: Span) -> bool:
        return (
            first[1] <= second[0]
            and not self._too_far.match(passage, first[1], second[0])
            # One character into the second name, to see whether it starts a sentence.
            and not _SENTENCE_END.search(passage, first[1], second[0] + 1)
        )


def _spaced(text: str) -> str:
    """Turn every word boundary into a space, so that only whole names can match."""
    return f" {_PUNCTUATION.sub(' ', text)} "
