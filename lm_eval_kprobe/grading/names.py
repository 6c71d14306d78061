"""Finds a true answer among the words of a reply, either whole or by enough of its words."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

from more_itertools import ilen, longest_common_prefix

from lm_eval_kprobe.data.text import has_unspaced_text
from lm_eval_kprobe.grading.words import STEM_LENGTH, Word, split_words

WordSpan = tuple[int, int]
"""The places of a name's first and last word in a reply."""

_IN_BRACKETS = re.compile(r"[(\[][^()\[\]]*[)\]]")
# These turn the name of one place into that of another, as in "New York".
_OTHER_PLACE = frozenset(("new", "north", "south", "east", "west"))
_SHARE_OF_LIST = 0.8
_SUBJECT_REACH = 15
_NO_WORD = Word("", "", "punctuation")
_YEAR_AND_FOOTNOTE = re.compile(r"((?:1\d|20)\d\d)\d\d?")


@dataclass(frozen=True)
class Name:
    """An answer that a reply may give."""

    words: tuple[Word, ...]
    """Without punctuation, and without fillers such as "the" unless it has nothing else."""
    keys: frozenset[str]
    """The keys of all its words and punctuation."""
    is_phrase: bool
    """Whether only all of its words, in their order, will do."""
    joined_stems: tuple[str, ...]
    """The stems with which it may begin if it is spaced otherwise: "sea shells", "seashells"."""


@lru_cache(maxsize=2**14)
def names_of(answer: str) -> tuple[Name, ...]:
    """Parse an answer into the `Name`s to look for: without its bracketed parts, and with them."""
    names = []
    for text in dict.fromkeys([_IN_BRACKETS.sub("", answer), answer]):
        split = split_words(text)
        content = [word for word in split if word.is_content]
        if words := content or [word for word in split if word.kind == "filler"]:
            keys = frozenset(word.key for word in split)
            joined = "".join([word.key for word in words])
            starts = tuple(accumulate(joined[:STEM_LENGTH])) if joined.isalpha() else ()
            names.append(Name(tuple(words), keys, not content or has_unspaced_text(text), starts))
    return tuple(names)


class NameFinder:
    """Finds names among the words of one reply to one question. A place is a word's index."""

    def __init__(self, question: str, reply: str) -> None:
        self._words, self._question_words = split_words(reply), split_words(question)
        self.asked = {word.stem for word in self._question_words}
        self._content = [place for place, word in enumerate(self._words) if word.is_content]
        self._rank = {place: rank for rank, place in enumerate(self._content)}
        self._places: dict[str, list[int]] = {}
        asks_for_year = not self.asked.isdisjoint(("when", "year", "date"))
        for place, word in enumerate(self._words):
            self._places.setdefault(word.stem, []).append(place)
            # No year has five digits: in "20171", a footnote's number has lost its markup.
            if asks_for_year and (year := _YEAR_AND_FOOTNOTE.fullmatch(word.key)):
                self._places.setdefault(year[1], []).append(place)
        self.stems = self._places.keys()

    def at(self, place: int) -> Word:
        """Return the word at a place, or an empty one beyond the ends of the reply."""
        return self._words[place] if 0 <= place < len(self._words) else _NO_WORD

    def is_own(self, word: Word) -> bool:
        """Tell whether a word is a content word that the question does not have."""
        return word.is_content and word.stem not in self.asked

    def may_hold(self, name: Name) -> bool:
        """Tell whether the reply shares a stem with the name: a cheap filter before a search."""
        stems = [word.stem for word in name.words]
        return not (self.stems.isdisjoint(stems) and self.stems.isdisjoint(name.joined_stems))

    def find_outside(self, name: Name, ignored: Collection[int], *, whole: bool) -> WordSpan | None:
        """Return a name's first span outside `ignored`, or None. `whole` bars partial matches."""
        wanted = [word for word in name.words if word.stem not in self.asked]
        spans = [span for span in self._whole_matches(name) if span[0] not in ignored]
        for span in spans:
            is_other = self._is_other_place(span) or self._is_other_word(name, span)
            if not is_other and (wanted or not self._is_echo(span)):
                return span
        if spans or whole or name.is_phrase or not wanted:
            return None
        return self._partial_match(name, wanted, ignored)

    def _whole_matches(self, name: Name) -> Iterator[WordSpan]:
        """Yield the spans that hold all of a name's words, also if they are spaced otherwise."""
        stems = [word.stem for word in name.words]
        for start in self._places.get(stems[0], ()):
            places: Sequence[int] = range(start, start + len(stems))
            if (rank := self._rank.get(start)) is not None:
                places = self._content[rank : rank + len(stems)]
            if [self.at(place).stem for place in places] == stems:
                yield start, places[-1]
        for stem in filter(self._places.__contains__, name.joined_stems):
            joined = "".join(word.key for word in name.words)
            for start in self._places[stem]:
                end = start + (len(stems) == 1)
                if "".join(self.at(place).key for place in range(start, end + 1)) == joined:
                    yield start, end

    def _is_other_word(self, name: Name, span: WordSpan) -> bool:
        """Tell whether a match only shares the stem of a one-word name: Mauritius, Mauritania."""
        if len(name.words) > 1 or span[0] != span[1]:
            return False
        word, said = name.words[0], self.at(span[0])
        shared = ilen(longest_common_prefix([word.key, said.key]))
        differing = max(len(word.key), len(said.key)) - shared
        are_names = word.capitalised and said.capitalised and said.kind == "word"
        return are_names and word.stem == said.stem and differing > 1

    def _is_echo(self, span: WordSpan) -> bool:
        """Tell whether words only repeat the question, as "Suzuki" in "Suzuki Swift is a car"."""
        if "or" in self.asked or span[0] not in self._rank or span[1] not in self._rank:
            return False
        following = map(self.at, range(span[1] + 2, span[1] + _SUBJECT_REACH))
        is_subject = self.at(span[1] + 1).key in ("is", "was")
        if is_subject and any(word.is_name and self.is_own(word) for word in following):
            return True  # the sentence goes on to give another name
        asked = set(pairwise(word.stem for word in self._question_words if word.is_content))
        first, last = self._rank[span[0]], self._rank[span[1]]
        pairs = (self._content[max(first - 1, 0) : first + 1], self._content[last : last + 2])
        return any(tuple(self._words[place].stem for place in pair) in asked for pair in pairs)

    def _is_other_place(self, span: WordSpan) -> bool:
        """Tell whether "New", "West" etc. makes the match another place: "York" in "New York"."""
        before, first = self.at(span[0] - 1), self.at(span[0])
        are_capitalised = before.capitalised and first.capitalised
        return before.key in _OTHER_PLACE and are_capitalised and self.is_own(before)

    def _partial_match(
        self, name: Name, wanted: Sequence[Word], ignored: Collection[int]
    ) -> WordSpan | None:
        """Return the span of a partly given name. None if too few words match or one differs."""
        found = {}
        for word in wanted:
            places = (p for p in self._places.get(word.stem, ()) if p not in ignored)
            if (place := next(places, None)) is not None:
                found[word.stem] = place
        if not found or not self._are_enough(found, wanted, name):
            return None
        for one, other in pairwise(name.words):
            for present, missing, step in ((one, other, 1), (other, one, -1)):
                is_gap = present.stem in found and missing.stem not in self._places
                if is_gap and self._has_rival(found[present.stem], step, missing, name):
                    return None
        return min(found.values()), max(found.values())

    def _are_enough(self, found: Mapping[str, int], wanted: Sequence[Word], name: Name) -> bool:
        """Tell whether the words `found` in the reply, such as a surname, identify the answer."""
        first, last = name.words[0], name.words[-1]
        exact = self._as_precise_as_asked([word for word in wanted if word.kind != "word"])
        loose = [word for word in wanted if word.kind == "word" and len(word.key) > 1]
        if len(last.key) == 1 and not exact and len(name.words[-2:][0].key) > 1:  # "vitamin A"
            exact = [last]
        if not all(word.stem in found for word in exact) or not self._day_is_beside_month(exact):
            return False
        hits = sum(word.stem in found for word in loose)
        if name.keys >= {",", "and"}:  # a list
            return hits >= _SHARE_OF_LIST * len(loose)
        if exact and len(loose) == 1:  # a number without its unit
            return any(word.kind == "number" for word in exact) or hits == 1
        if last.stem in found and last.capitalised:  # a surname, as in "Dave Madden"
            is_person = "who" in self.asked and self.at(found[last.stem]).capitalised
            if is_person or self.at(found[last.stem] - 1).key[:1] == first.key[0]:
                return True
        return hits >= len(loose) / (2 if last.capitalised else 4)  # a name, or a description

    def _as_precise_as_asked(self, parts: list[Word]) -> list[Word]:
        """Reduce a true date's words to its year, if neither question nor reply is more precise."""
        years = [word for word in parts if word.kind == "number" and len(word.key) > 2]
        if not years or not self.asked.isdisjoint(("day", "month", "date")):
            return parts
        is_date = any(word.kind == "month" for word in parts)
        says_month = any(word.kind == "month" or word.key == "/" for word in self._words)
        return years if is_date and not says_month else parts

    def _day_is_beside_month(self, parts: Sequence[Word]) -> bool:
        """Tell whether the reply has a date's day near its month. True if `parts` lack either."""
        month = next((word for word in parts if word.kind == "month"), None)
        day = next((word for word in parts if word.kind == "number" and len(word.key) <= 2), None)
        if not (month and day):
            return True
        near = (place + step for place in self._places[month.stem] for step in (-2, -1, 1, 2))
        return any(self.at(place).stem == day.stem for place in near)

    def _has_rival(self, place: int, step: int, missing: Word, name: Name) -> bool:
        """Tell whether the reply swaps a word of the name: "South Africa" for "South Korea"."""
        place += step
        while self.at(place).kind == "filler" and self.at(place).key in name.keys:
            place += step
        said = self.at(place)
        if not self.is_own(said) or said.key in name.keys or said.kind != "word":
            return False
        if _abbreviates(said.key, missing.key) or _abbreviates(missing.key, said.key):
            return False
        has_initial = (
            set(said.key).isdisjoint("aeiouy")
            and name.words[0].key[0] in said.key + self.at(place - 1).key[:1]
        )
        are_initials = len(missing.key) == 1 or has_initial
        if are_initials and said.capitalised and missing.capitalised and step < 0:
            return False
        if step < 0 and said.key[0] == name.words[0].key[0] and len(name.words) > 2:
            return False  # a first name, where the middle name is left out
        is_unit = step > 0 and self.at(place - 1).kind == "number" and len(name.words) == 2
        is_all = len(self._content) <= len(name.words) + 1
        return (said.capitalised and missing.capitalised) or is_unit or is_all


def _abbreviates(short: str, long: str) -> bool:
    """Tell whether `short` has the initial of `long` and only its letters, in order, as "km"."""
    letters = iter(long)
    return short[:1] == long[:1] and all(letter in letters for letter in short.rstrip("s"))
