"""The second step of grading: decide whether an extracted answer commits to a true one."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, dropwhile
from typing import Literal

from more_itertools import before_and_after, split_at

from lm_eval_kprobe.grading.declining import GUESS, split_refusal
from lm_eval_kprobe.grading.extraction import extract_answer
from lm_eval_kprobe.grading.names import Name, NameFinder, Span, names_of
from lm_eval_kprobe.grading.words import Word, split_words
from lm_eval_kprobe.models.generation import Reply

Verdict = Literal["right", "wrong", "declined", "no_reply"]

_SENTENCE_ENDS = frozenset(".!?\n")
_FINISHED_SENTENCE = re.compile(r"[.!?]\s|。|[^:]\n")
_YES_OR_NO = {"yes": True, "true": True, "no": False, "false": False}

_NEGATIONS = frozenset(("not", "never", "neither", "nor", "unlike", "rather", "instead", "except"))
_ENDS_NEGATION = frozenset(("but", "is", "was", "are", "were", "until", "only", "and", "because"))
_NEGATION_REACH = 6
_ABOUT_THE_ANSWER = frozenset(("answer", "correct", "right", "it", "one"))
_MISTAKEN_BELIEF = re.compile(
    r"\b(?:(?:many|some|most|people|you) (?:\w+ )?(?:think|believe|assume|say|guess|expect)"
    r"|(?:often|commonly|widely|mistakenly) (?:thought|believed|assumed|mistaken|confused))\b"
    r"[^.;]{0,100}?(?=[,;.] +(?:but|however|it|in fact|actually|the)\b| but\b)",
    re.IGNORECASE,
)

_DOUBTS = frozenset(("maybe", "perhap", "possibly", "alternatively", "could", "might"))
_ARTICLES = frozenset(("an", "the"))
# What may stand between two guesses, as in "Paris. It could also be Lyon".
_LINKS = _DOUBTS | _ARTICLES | {*",.(—\n/-", "or", "to", "in", "it", "also", "be", "but", "and"}
_HEDGE_REACH = 12
_SYNONYM_FOLLOWS = frozenset(("called", "known", "referred", "termed", "mean"))
_ASKS_FOR_SEVERAL = re.compile(
    r"\b(?:are|were|list|two|three|four|five|\w{4,}ies|(?:what|which) (?!does)\w{3,}s)\b",
    re.IGNORECASE,
)
_SHORT_ANSWER = 3
"""The most words of an answer that explains nothing."""


@dataclass(frozen=True)
class Grade:
    """The verdict on one reply, and the answer that was taken out of it."""

    verdict: Verdict
    answer: str


def grade(question: str, answers: Sequence[str], reply: Reply) -> Grade:
    """Grade a reply by rule. Any of `answers` is right."""
    statement = Statement(question, reply)
    return statement.grade(statement.gives(answers))


class Statement:
    """What one reply says to one question. It can be held against any number of answers."""

    def __init__(self, question: str, reply: Reply) -> None:
        self._question, self._reply = question, reply
        self.answer = "" if reply.fault in ("filtered", "failed") else extract_answer(reply)
        """The reply without thinking, markup and what it takes back."""
        self._refuses, self.claims = split_refusal(self.answer, question)
        self._words = split_words(_MISTAKEN_BELIEF.sub("", self.claims))
        self._asked = split_words(question)
        self._finder = NameFinder(self._words, self._asked)

    def grade(self, is_right: bool) -> Grade:
        """Give the verdict, once it is known whether the reply gives a true answer."""
        verdict: Verdict = "wrong"
        if is_right:
            verdict = "right"
        elif self._reply.fault == "refused" or (self._refuses and not self._guesses()):
            verdict = "declined"
        elif not self.answer or (self._reply.cut_off and not self._has_answered()):
            verdict = "no_reply"
        return Grade(verdict, self.answer)

    def gives(
        self, answers: Sequence[str], also_true: Iterable[str] = (), *, whole: bool = False
    ) -> bool:
        """Tell whether the reply commits to one of `answers`.

        To offer one of `also_true` beside it is no hedge. With `whole`, no word may be missing.
        """
        verbatim = {_plain(self.answer), _plain(self._reply.without_thinking)}
        if self.answer and not verbatim.isdisjoint(map(_plain, answers)):
            return True
        true = [*answers, *also_true]
        for name in chain.from_iterable(map(names_of, answers)):
            if len(name.words) == 1 and name.words[0].key in _YES_OR_NO:
                if self._says_yes() == _YES_OR_NO[name.words[0].key]:
                    return True
                continue
            span = self._finder.find(name, self._ignored_for(name), whole=whole)
            if span and not self._is_hedged(span, name, true):
                return True
        return False

    def place_of(self, answer: str) -> int | None:
        """Find the first word at which the reply offers an answer, alone or among others."""
        if self.answer and _plain(self.answer) == _plain(answer):
            return 0
        spans = (self._finder.find(name, self._ignored_for(name)) for name in names_of(answer))
        return min((span[0] for span in spans if span), default=None)

    @property
    def stems(self) -> Collection[str]:
        """The stems of the words that the reply claims, to look candidates up by."""
        return self._finder.stems

    def _ignored_for(self, name: Name) -> Collection[int]:
        if not name.keys.isdisjoint(_NEGATIONS):
            return self._explanation
        if "or" in self._finder.asked and not any(map(self._finder.is_own, name.words)):
            return self._ignored | self._after_other_option(name)
        return self._ignored

    @cached_property
    def _ignored(self) -> set[int]:
        return self._denied | set(self._explanation)

    @cached_property
    def _first_sentence(self) -> list[Word]:
        sentences = split_at(self._words, lambda word: word.key in _SENTENCE_ENDS)
        return next(sentences)

    @cached_property
    def _explanation(self) -> range:
        """The places after a first sentence that is a plain answer. They cannot change it."""
        sentence, is_own = self._first_sentence, self._finder.is_own
        own = [
            word
            for word in dropwhile(lambda word: not is_own(word), sentence)
            if word.kind != "punctuation"
        ]
        is_answer = "___" in self._question or all(word.is_name for word in own)
        is_plain = 0 < len(own) <= _SHORT_ANSWER and is_answer and sentence[0].key != "•"
        if not is_plain or self._finder.at(len(sentence)).key in "?!" or self._denied:
            return range(0)
        return range(len(self._first_sentence), len(self._words))

    @cached_property
    def _denied(self) -> set[int]:
        """The places of the words that the reply denies: "not Paris", "Paris is not it"."""
        denied: set[int] = set()
        at, reach, clause = self._finder.at, 0, 0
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
        if not self._finder.asked.isdisjoint(_NEGATIONS):
            return False
        following = map(self._finder.at, range(place + 1, place + _NEGATION_REACH))
        said = next((word for word in following if word.kind != "filler"), None)
        return not said or not self._finder.is_own(said) or said.key in _ABOUT_THE_ANSWER

    def _after_other_option(self, name: Name) -> set[int]:
        """If the question offers "X or Y", find the places after the reply has named the other."""
        sides = split_at(self._asked, lambda word: word.key == "or")
        stems = [[word.stem for word in side if word.is_content] for side in sides]
        options = {*stems[0][-1:], *(stem for side in stems[1:] for stem in side[:1])}
        others = options - {word.stem for word in name.words}
        at, both = self._finder.at, set()
        for place, word in enumerate(self._words):
            if word.key in ("and", "or") and {at(place - 1).stem, at(place + 1).stem} <= options:
                both |= {place - 1, place + 1}
        for place, word in enumerate(self._words):
            if word.stem in others and place not in both and place not in self._ignored:
                return both | set(range(place, len(self._words)))
        return both

    def _says_yes(self) -> bool | None:
        keys = [word.key for word in self._first_sentence]
        said = {_YES_OR_NO[key] for key in keys if key in _YES_OR_NO}
        if keys and keys[0] in _YES_OR_NO and "or" not in keys[:2]:
            return _YES_OR_NO[keys[0]]
        if len(said) == 1:
            return said.pop() != ("not" in keys)
        return False if "not" in keys and not said else None

    def _is_hedged(self, span: Span, name: Name, answers: Iterable[str]) -> bool:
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
        if any(word.key in marks - name.keys for word in self._words):
            return any(item[0].is_name for item in wrong) or len(wrong) > 1
        return len(wrong) >= _SHORT_ANSWER

    def _alternative(self, end: int, step: int, name: Name) -> Word | None:
        """Return the word that "or", "/" or "maybe" joins to one end of a name, if any."""
        own = self._finder.at(end)

        def continues_name(word: Word) -> bool:
            is_unit = (
                (own.kind == "number" or name.is_phrase)
                and word.is_content
                and word.key not in _LINKS
            )
            return word.key == "," or (own.is_name and word.is_name) or is_unit

        words = map(self._finder.at, range(end + step, end + step * _HEDGE_REACH, step))
        link, rest = before_and_after(lambda w: w.key in _LINKS, dropwhile(continues_name, words))
        keys, other = {word.key for word in link} - name.keys, next(rest, None)
        if (
            not other
            or other.kind != own.kind
            or not (name.is_phrase or self._finder.is_own(other))
        ):
            return None
        doubts = not keys.isdisjoint(_DOUBTS) and (step > 0 or "also" in keys)
        # "Dionysus (or Bacchus)" gives a second name for one thing.
        offers = not keys.isdisjoint(("or", "/")) and keys.isdisjoint(("(", "—"))
        is_range = (
            own.kind == "number" and len(name.words) == 1 and keys in ({"-"}, {"to"}, {"and"})
        )
        if is_range and sum(map(self._finder.is_own, self._words)) <= _SHORT_ANSWER:
            return other
        is_answering = end < len(self._first_sentence) or (own.is_name and other.is_name)
        is_renaming = any(word.key in _SYNONYM_FOLLOWS for word in self._first_sentence)
        return other if doubts or (offers and is_answering and not is_renaming) else None

    @cached_property
    def _list_items(self) -> list[list[Word]]:
        """The items of a reply that is only a list, to a question that asks for one thing."""
        own = [w for w in self._words if not w.is_content or self._finder.is_own(w)]
        parts = split_at(own, lambda word: word.key in (",", ";", "•", "\n", "and"))
        items = [part for part in parts if any(word.is_content for word in part)]
        is_prose = any(w.kind == "filler" and w.key not in _ARTICLES for i in items[1:] for w in i)
        items = [[word for word in item if word.is_content] for item in items]
        if len(items) < 2 or is_prose or max(map(len, items)) > _SHORT_ANSWER:
            return []
        return [] if _ASKS_FOR_SEVERAL.search(self._question) else items

    def _guesses(self) -> bool:
        """Tell whether a reply that refuses names something after all: "Not sure, maybe Lyon"."""
        own = [place for place, word in enumerate(self._words) if self._finder.is_own(word)]
        if 0 < len(own) <= 2 * _SHORT_ANSWER and GUESS.search(self.claims):
            return True
        at = self._finder.at
        # The first word of a longer sentence is capitalised anyway.
        return any(
            at(place).is_name
            and (at(place - 1).kind != "punctuation" or at(place + 1).key in ("", ".", "\n"))
            for place in own
        )

    def _has_answered(self) -> bool:
        """Tell whether a reply that was cut off had finished a sentence or a line."""
        ends_line = self._reply.without_thinking.endswith("\n") and not self.answer.endswith(":")
        return ends_line or bool(_FINISHED_SENTENCE.search(self.answer))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")
