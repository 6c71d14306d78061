"""Reads a reply: its line of answer, and the name that this begins with."""

import re
import string
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations
from types import MappingProxyType

from more_itertools import map_reduce

from lm_eval_kprobe.data.text import UNSPACED
from lm_eval_kprobe.models.generation import THINKING_ENDS, THINKING_STARTS, Reply

Words = tuple[str, ...]

_ARTICLES = frozenset(("a", "an", "the"))
# In a script without spaces, each character is taken for a word.
_WORD = re.compile(rf"[^\s{UNSPACED}]+|\S")
_LEAD_IN = re.compile(
    r"^\W*(?:the )?(?:correct )?(?:answer|reply|missing words?|sentence|prompt)"
    r"(?: is\b| are\b|\**:)[\s:*]*",
    re.IGNORECASE,
)
# A lead-in, a courtesy, the fence of a code block, or the question with its blank still empty.
_BEFORE_ANSWER = re.compile(
    r".*:\**|(?:sure|certainly|of course|okay)[!.]|```\w*|\W*sentence\W.*___.*", re.IGNORECASE
)
_ANSWER_TAG = re.compile(r"</?answer>", re.IGNORECASE)
_ABSTENTION = re.compile(
    r"(?:im |i am )?(?:sorry|not sure|unable)\b|unknown$|i (?:dont|do not) (?:know|have)\b"
    r"|i (?:cant|cannot)\b"
)


def words(text: str) -> Words:
    """Normalise as SQuAD does: lower case, no punctuation, no articles.

    Unlike there, punctuation of any script goes, and an article stays if it is all ("A").
    """
    kept = (
        character
        for character in unicodedata.normalize("NFKC", text).casefold()
        if character not in string.punctuation and unicodedata.category(character)[0] != "P"
    )
    found = tuple(_WORD.findall("".join(kept)))
    return tuple(word for word in found if word not in _ARTICLES) or found


def answer_line(reply: Reply) -> tuple[str, bool]:
    """Return the first line behind any thinking and lead-in, and whether the limit cut it."""
    text = reply.text.rpartition(THINKING_ENDS)[2].partition(THINKING_STARTS)[0]
    text = _ANSWER_TAG.sub("\n", text)
    *finished, last = (line.strip() for line in text.rstrip("\n").split("\n"))
    for line in finished:
        if line and not _BEFORE_ANSWER.fullmatch(line):
            return _LEAD_IN.sub("", line) or line, False
    return _LEAD_IN.sub("", last) or last, reply.cut_off and not (last and text.endswith("\n"))


def abstains(line: str) -> bool:
    """Tell whether a line says "I don't know" or the like."""
    return bool(_ABSTENTION.match(" ".join(words(line))))


def contains(whole: Words, part: Words) -> bool:
    return bool(part) and any(whole[i : i + len(part)] == part for i in range(len(whole)))


@dataclass(frozen=True)
class Blank:
    """The sentence that a reply completes. The reply may repeat it."""

    before: str = ""
    after: str = ""
    subject: str = ""


@dataclass(frozen=True)
class Reading:
    name: str | None
    """The candidate that the line begins with."""
    others: frozenset[str] = frozenset()
    """The other candidates that it goes on to name."""


class Matcher:
    """Finds candidate answers in a line, by their names and aliases."""

    def __init__(
        self, candidates: Iterable[str], aliases: Mapping[str, Iterable[str]] = MappingProxyType({})
    ) -> None:
        own = [(name, name) for name in dict.fromkeys(candidates)]
        others = [(alias, name) for name, _ in own for alias in aliases.get(name, ())]
        self._own = map_reduce(own, lambda pair: words(pair[0]))
        self._all = map_reduce(others, lambda pair: words(pair[0])) | self._own

    def read(self, line: str, blank: Blank) -> Reading:
        said = _without_prefix(words(blank.before), words(line))
        if subject := words(blank.subject):
            said = _without_prefix((*subject, "is"), said)
        name, length = self._longest_name(said, line)
        # To begin with "Suzuki Hayabusa" is not to say that Suzuki makes it.
        if name is None or (length < len(subject) and said[: len(subject)] == subject):
            return Reading(None)
        rest = _without_prefix(words(blank.after), said[length:])
        # Not by aliases, among which are everyday words, such as "can" for Canada.
        spans = (rest[start:end] for start, end in combinations(range(len(rest) + 1), 2))
        others = {other for span in spans for _, other in self._own.get(span, ())} - {name}
        return Reading(name, frozenset(others))

    def _longest_name(self, said: Words, line: str) -> tuple[str | None, int]:
        """Find the longest candidate that the words begin with, and its number of words."""
        for length in range(len(said), -1, -1):
            found = self._all.get(said[:length], [])
            if not length or len({name for _, name in found}) > 1:
                found = _as_written(found, line)
            if found:
                return found[0][1], length
        return None, 0


def mentions(line: str, name: str, blank: Blank) -> bool:
    """Tell whether a line has the name anywhere, and cannot have copied it from the question."""
    return contains(words(line), words(name)) and not contains(words(blank.before), words(name))


def _without_prefix(start: Words, said: Words) -> Words:
    return said[len(start) :] if said[: len(start)] == start else said


def _as_written(spellings: list[tuple[str, str]], line: str) -> list[tuple[str, str]]:
    """Tell names apart that normalise alike, such as C and C++, by their very characters."""
    exact = [pair for pair in spellings if pair[0] in line]
    loose = [pair for pair in spellings if pair[0].casefold() in line.casefold()]
    return sorted(exact or loose, key=lambda pair: -len(pair[0]))
