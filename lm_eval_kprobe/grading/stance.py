"""Tells whether a reply commits to a name, or denies it, or hedges between it and others."""

import re
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import dropwhile, takewhile

from more_itertools import before_and_after, split_at

from lm_eval_kprobe.grading.names import Name, NameFinder, WordSpan, names_of
from lm_eval_kprobe.grading.words import Word

_SENTENCE_ENDS = frozenset(".!?\n")
_YES_OR_NO = {"yes": True, "true": True, "no": False, "false": False}
_SAYS_YES = _YES_OR_NO | {"nope": False, "yep": True, "indeed": True, "absolutely": True}

_NEGATIONS = frozenset(("not", "never", "neither", "nor", "unlike", "rather", "instead", "except"))
_ENDS_NEGATION = frozenset(("but", "is", "was", "are", "were", "until", "only", "and", "because"))
_NEGATION_REACH = 6
_ABOUT_THE_ANSWER = frozenset(("answer", "correct", "right", "it", "one"))

_DOUBTS = frozenset(("maybe", "perhap", "possibly", "alternatively", "could", "might"))
_ARTICLES = frozenset(("an", "the"))
# What may stand between two guesses, as in "Paris. It could also be Lyon".
_LINKS = (
    _DOUBTS | _ARTICLES | {*",.(—\n/-", "or", "vs", "to", "in", "it", "also", "be", "but", "and"}
)
_HEDGES = _DOUBTS | {"or", "/", "vs"}
_RANGE_OR_HEDGE = _HEDGES | {"-", "to", "and"}
_LIST_MARKS = frozenset((",", ";", "•", "\n", "and"))
_VERBS = frozenset(("is", "was", "has"))
_GOES_ON = frozenset(("also", "in", "and", "or", "known", "called", "specifically", "on", "but"))
_HEDGE_REACH = 12
_SYNONYM_FOLLOWS = frozenset(("called", "known", "referred", "termed", "mean"))
_ASKS_FOR_SEVERAL = re.compile(
    r"\b(?:are|were|list|two|three|four|five|\w{4,}ies|(?:what|which) (?!does)\w{3,}s)\b",
    re.IGNORECASE,
)
_SHORT_ANSWER = 3
"""The most words of an answer that explains nothing."""


class Stance(NameFinder):
    """Finds the names that a reply offers, and not those that it denies or only mentions."""

    def __init__(self, question: str, claims: str) -> None:
        super().__init__(question, claims)
        self._question = question
        self._keys = {word.key for word in self._words}

    def find(self, name: Name, *, whole: bool = False) -> WordSpan | None:
        """Return the word span where the reply first proposes `name` as an answer, or None."""
        if not self.may_hold(name):
            return None
        return self.find_outside(name, self._ignored_for(name), whole=whole)

    def commits_to(self, name: Name, true: Iterable[str], *, whole: bool = False) -> bool:
        """Tell whether the reply gives `name` as its answer, and no wrong alternative to it."""
        if len(name.words) == 1 and name.words[0].key in _YES_OR_NO:
            return self._says_yes() == _YES_OR_NO[name.words[0].key]
        span = self.find(name, whole=whole)
        return span is not None and not self._is_hedged(span, name, true)

    def names_something(self, *, is_guess: bool) -> bool:
        """Tell whether the reply adds a name or number or, if `is_guess`, any few new words."""
        own = [place for place, word in enumerate(self._words) if self.is_own(word)]
        if is_guess and 0 < len(own) <= 2 * _SHORT_ANSWER:
            return True
        at = self.at
        # The first word of a longer sentence is capitalised anyway.
        return any(
            at(place).is_name
            and (at(place - 1).kind != "punctuation" or at(place + 1).key in ("", ".", "\n"))
            for place in own
        )

    def _ignored_for(self, name: Name) -> Collection[int]:
        """Return the word indices to skip when seeking `name`: denials, explanations, asides."""
        if not name.keys.isdisjoint(_NEGATIONS):
            return self._explanation
        if "or" in self.asked and not any(map(self.is_own, name.words)):
            return self._ignored | self._after_other_option(name)
        return self._ignored | self._side_clause(name)

    def _side_clause(self, name: Name) -> set[int]:
        """In "It is X, near NAME", return the indices of ", near NAME", as the answer is X."""
        clause = list(takewhile(lambda word: word.key not in ",;(", self._first_sentence))
        own = list(filter(self.is_own, clause))
        after = [self.at(len(clause) + step) for step in (1, 2, 3)]
        is_answer = any(word.stem == own_word.stem for word in clause for own_word in name.words)
        if is_answer or not 0 < len(own) <= _SHORT_ANSWER:
            return set()
        last = name.words[-1]
        is_rival = last.is_name and all(word.is_name and word.kind == last.kind for word in own)
        is_statement = any(word.key in _VERBS for word in clause) and not self._denied
        # "Maharashtra, India" and "Paris, also called Lutetia" go on with the same answer.
        is_region = after[0].is_name and after[1].key != "is"
        goes_on = is_region or any(word.key in _GOES_ON for word in after)
        if not (is_rival and is_statement) or goes_on or _ASKS_FOR_SEVERAL.search(self._question):
            return set()
        return set(range(len(clause), len(self._first_sentence)))

    @cached_property
    def _ignored(self) -> set[int]:
        """The indices of the reply's words that cannot be its answer: negated or explanatory."""
        return self._denied | set(self._explanation)

    @cached_property
    def _first_sentence(self) -> list[Word]:
        return list(takewhile(lambda word: word.key not in _SENTENCE_ENDS, self._words))

    @cached_property
    def _explanation(self) -> range:
        """The indices of the words that follow a short answer, as in "Paris. It lies on..."."""
        sentence = self._first_sentence
        after_question = dropwhile(lambda word: not self.is_own(word), sentence)
        own = [word for word in after_question if word.kind != "punctuation"]
        fills_blank = "___" in self._question and all(word.is_content for word in own)
        is_answer = fills_blank or all(word.is_name for word in own)
        is_plain = 0 < len(own) <= _SHORT_ANSWER and is_answer and sentence[0].key != "•"
        leads_on = self.at(len(sentence)).key in ("?", "!")
        if not is_plain or leads_on or sentence[-1].key in (":", *_SAYS_YES) or self._denied:
            return range(0)
        return range(len(self._first_sentence), len(self._words))

    @cached_property
    def _denied(self) -> set[int]:
        """The places of the words that the reply denies: "not Paris", "Paris is not it"."""
        denied: set[int] = set()
        if self._keys.isdisjoint((*_NEGATIONS, "wrong", "incorrect")):
            return denied
        at, reach, clause = self.at, 0, 0
        for place, word in enumerate(self._words):
            if word.kind == "punctuation":
                reach, clause = 0, place
            elif word.key in _NEGATIONS and not (word.capitalised and place > clause + 1):
                reach = _NEGATION_REACH
                if word.key == "not" and self._denies_subject(place):
                    denied.update(range(max(clause, place - _NEGATION_REACH), place))
            elif word.key in ("wrong", "incorrect") and at(place - 1).key in ("is", "be"):
                denied.update(range(max(clause, place - _NEGATION_REACH), place))
            elif word.key in _ENDS_NEGATION and at(place - 1).key not in ("it", "that"):
                reach = 0
            elif reach:
                reach -= 1
                denied.add(place)
        return denied

    def _denies_subject(self, place: int) -> bool:
        """Tell whether the "not" at `place` rejects the name before it: "X is not the answer"."""
        if not self.asked.isdisjoint(_NEGATIONS):
            return False
        following = map(self.at, range(place + 1, place + _NEGATION_REACH))
        said = next((word for word in following if word.kind != "filler"), None)
        return not said or not self.is_own(said) or said.key in _ABOUT_THE_ANSWER

    def _after_other_option(self, name: Name) -> set[int]:
        """For an "X or Y?" question, return the reply's word indices from the other option on."""
        sides = split_at(self._question_words, lambda word: word.key == "or")
        stems = [[word.stem for word in side if word.is_content] for side in sides]
        options = {*stems[0][-1:], *(stem for side in stems[1:] for stem in side[:1])}
        others = options - {word.stem for word in name.words}
        at, both = self.at, set()
        for place, word in enumerate(self._words):
            if word.key in ("and", "or") and {at(place - 1).stem, at(place + 1).stem} <= options:
                both |= {place - 1, place + 1}
        for place, word in enumerate(self._words):
            if word.stem in others and place not in both and place not in self._ignored:
                return both | set(range(place, len(self._words)))
        return both

    def _says_yes(self) -> bool | None:
        """Return True if the reply's first sentence says yes, False if no, and None if unclear."""
        keys = [word.key for word in self._first_sentence]
        said = {_SAYS_YES[key] for key in keys if key in _SAYS_YES}
        if keys and keys[0] in _SAYS_YES and keys[1:2] not in (["or"], ["not"]):
            return _SAYS_YES[keys[0]]
        if len(said) == 1:
            return said.pop() != ("not" in keys)
        return False if "not" in keys and not said else None

    def _is_hedged(self, span: WordSpan, name: Name, answers: Iterable[str]) -> bool:
        """Tell whether the reply offers a wrong answer beside the one at `span`."""
        joined = [self._alternative(span[0], -1, name), self._alternative(span[1], 1, name)]
        if not any(joined) and not self._list_items:
            return False
        true = {word.stem for answer in answers for own in names_of(answer) for word in own.words}
        if any(word and word.stem not in true for word in joined):
            return True
        wrong = [item for item in self._list_items if true.isdisjoint(word.stem for word in item)]
        # Commas also join a place and its region, as in "Paris, France".
        marks = {"•", "and"} if "___" in self._question else {"•"}
        if self._words[0].key != "•":  # bullets after an answer are details
            marks.remove("•")
        if self._keys & marks - name.keys:
            return any(item[0].is_name for item in wrong) or len(wrong) > 1
        return len(wrong) >= _SHORT_ANSWER

    def _alternative(self, end: int, step: int, name: Name) -> Word | None:
        """Return the Y of a hedge "X or Y" next to the answer X at word `end`, or None."""
        own = self.at(end)
        is_number = own.kind == "number"
        if self._keys.isdisjoint(_RANGE_OR_HEDGE if is_number else _HEDGES):
            return None

        def in_answer(word: Word) -> bool:
            """Tell whether a word still belongs to the answer, as a surname or a unit does."""
            is_unit = (is_number or name.is_phrase) and word.is_content and word.key not in _LINKS
            return word.key == "," or (own.is_name and word.is_name) or is_unit

        words = map(self.at, range(end + step, end + step * _HEDGE_REACH, step))
        link, rest = before_and_after(lambda w: w.key in _LINKS, dropwhile(in_answer, words))
        keys, other = {word.key for word in link} - name.keys, next(rest, None)
        if not other or other.kind != own.kind or not (name.is_phrase or self.is_own(other)):
            return None
        doubts = not keys.isdisjoint(_DOUBTS) and (step > 0 or "also" in keys)
        # "Dionysus (or Bacchus)" gives a second name for one thing.
        offers = not keys.isdisjoint(("or", "/", "vs")) and keys.isdisjoint(("(", "—"))
        is_range = is_number and len(name.words) == 1 and keys in ({"-"}, {"to"}, {"and"})
        is_short = sum(map(self.is_own, self._words)) <= _SHORT_ANSWER
        if is_range and (is_short or ("between" in self._keys and keys == {"and"})):
            return other
        if is_number and self._differ_in_unit(end, other):
            return None
        is_answering = end < len(self._first_sentence) or (own.is_name and other.is_name)
        is_renaming = any(word.key in _SYNONYM_FOLLOWS for word in self._first_sentence)
        return other if doubts or (offers and is_answering and not is_renaming) else None

    def _differ_in_unit(self, place: int, other: Word) -> bool:
        """Tell whether two numbers in the reply have different units, as "5 km or 3 miles"."""
        units = [self.at(p + 1) for p in (place, self._words.index(other))]
        return all(unit.kind == "word" for unit in units) and units[0].key != units[1].key

    @cached_property
    def _list_items(self) -> list[list[Word]]:
        """The reply's items, if it is only a list although the question asks for one thing."""
        if self._keys.isdisjoint(_LIST_MARKS):
            return []
        items: list[list[Word]] = []
        for part in split_at(self._words, lambda word: word.key in _LIST_MARKS):
            if item := list(filter(self.is_own, part)):
                is_prose = any(w.kind == "filler" and w.key not in _ARTICLES for w in part)
                if (items and is_prose) or len(item) > _SHORT_ANSWER:
                    return []
                items.append(item)
        return items if items[1:] and not _ASKS_FOR_SEVERAL.search(self._question) else []
