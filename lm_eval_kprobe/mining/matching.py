"""Finds the sentences of a passage that name both entities of a fact."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ahocorasick import Automaton

from lm_eval_kprobe.data.facts import Fact
from lm_eval_kprobe.data.ordering import grouped
from lm_eval_kprobe.models.queries import Span

# A mark and a capital after it, unless the mark ends an initial or a common abbreviation.
_SENTENCE_END = re.compile(
    r"[.!?](?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|No|Jr|Sr|vs)\.)(?<!\bMrs\.)"
    r"[\"')\]]?\s+(?=[\"'(]?[A-Z])"
)
# Far more names than a prompt's few words can span. It keeps a long passage from being quadratic.
_NAMES_IN_REACH = 200
_PUNCTUATION = re.compile(r"[^\w ]")
_ASCII_SPACED = re.sub(rb"\W", b" ", bytes(range(256)))


class Mention(NamedTuple):
    text: str
    first: Span
    second: Span
    roles: list[tuple[str, bool]]
    """Each relation that holds between the two names, and whether the second is its subject."""

    def in_its_sentence(self) -> "Mention":
        """Cut the text down to the sentence that holds the names."""
        earlier = _SENTENCE_END.finditer(self.text, 0, self.first[0] + 1)
        start = max((boundary.end() for boundary in earlier), default=0)
        later = _SENTENCE_END.search(self.text, self.second[1])
        sentence = self.text[start : later.end() if later else None].rstrip()
        first, second = ((begin - start, end - start) for begin, end in (self.first, self.second))
        return Mention(sentence, first, second, self.roles)


class PairFinder:
    """Finds all names in one pass (Aho-Corasick), and then pairs up those that make a fact."""

    def __init__(self, facts: Iterable[Fact], max_words_between: int) -> None:
        partners: defaultdict[str, dict[str, list[tuple[str, bool]]]] = defaultdict(dict)
        for fact in dict.fromkeys(facts):
            partners[fact.subject].setdefault(fact.object, []).append((fact.relation, True))
            partners[fact.object].setdefault(fact.subject, []).append((fact.relation, False))
        self._automaton = Automaton()
        for key, alike in grouped(partners.items(), lambda entry: spaced(entry[0])).items():
            self._automaton.add_word(key, alike)
        self._automaton.make_automaton()
        self._max_words = max_words_between

    def mentions(self, passage: str) -> Iterator[Mention]:
        """Yield the pairs of names that stand close together in one sentence."""
        words = spaced(passage)
        seen: deque[tuple[str, int]] = deque(maxlen=_NAMES_IN_REACH)
        names: set[str] = set()
        for last, alike in self._automaton.iter(words):
            # A match ends on the space after the name, which the leading space shifts by one.
            end = last - 1
            for name, partners in alike:
                # Most names have no partner before them, which one lookup shows.
                for earlier, earlier_end in () if partners.keys().isdisjoint(names) else seen:
                    if (
                        earlier in partners
                        and earlier_end <= (start := end - len(name))
                        and len(words[earlier_end + 1 : start + 1].split()) <= self._max_words
                        and passage.endswith(earlier, 0, earlier_end)
                        and passage.startswith(name, start)
                        # One character into the name, to see whether it starts a sentence.
                        and not _SENTENCE_END.search(passage, earlier_end, start + 1)
                    ):
                        first = (earlier_end - len(earlier), earlier_end)
                        yield Mention(passage, first, (start, end), partners[earlier])
                seen.append((name, end))
                names.add(name)


def spaced(text: str) -> str:
    """Turn every word boundary into a space, so that only whole names can match."""
    if text.isascii():  # the common case, and several times faster
        return f" {text.encode().translate(_ASCII_SPACED).decode()} "
    return f" {_PUNCTUATION.sub(' ', text)} "
