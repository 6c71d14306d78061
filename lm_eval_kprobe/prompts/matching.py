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
    """Looks for all subjects in one pass, and for their objects only where a subject occurs."""

    def __init__(self, facts: Iterable[Fact], max_words_between: int) -> None:
        self._automaton = Automaton()
        for subject, own in grouped(dict.fromkeys(facts), lambda fact: fact.subject).items():
            self._automaton.add_word(subject, own)
        self._automaton.make_automaton()
        self._too_far = re.compile(rf"(?:\W*+\w[\w']*+){{{max_words_between + 1}}}")

    def mentions(self, passage: str) -> Iterator[Mention]:
        for last, facts in self._automaton.iter(passage):
            for fact in facts:
                if fact.object not in passage:
                    continue
                if not _is_whole(passage, subject := (last + 1 - len(fact.subject), last + 1)):
                    break
                for found in _occurrences(passage, fact.object):
                    if self._are_close(passage, min(subject, found), max(subject, found)):
                        yield Mention(fact.relation, passage, subject, found)

    def _are_close(self, passage: str, first: Span, second: Span) -> bool:
        return (
            first[1] <= second[0]
            and not self._too_far.match(passage, first[1], second[0])
            # One character into the second name, to see whether it starts a sentence.
            and not _SENTENCE_END.search(passage, first[1], second[0] + 1)
        )


def _is_whole(text: str, span: Span) -> bool:
    start, end = span
    return not (text[end : end + 1].isalnum() or text[start - 1 : start].isalnum())


def _occurrences(text: str, name: str) -> Iterator[Span]:
    start = text.find(name)
    while start >= 0:
        if _is_whole(text, span := (start, start + len(name))):
            yield span
        start = text.find(name, start + 1)
