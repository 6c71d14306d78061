"""The second step of grading: decide whether an extracted answer commits to a true one."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from lm_eval_kprobe.grading.declining import GUESS, split_refusal
from lm_eval_kprobe.grading.extraction import extract_answer, has_finished_line
from lm_eval_kprobe.grading.names import names_of
from lm_eval_kprobe.grading.stance import Stance
from lm_eval_kprobe.models.generation import Reply

ReplyVerdict = Literal["right", "wrong", "declined", "no_reply"]

_FINISHED_SENTENCE = re.compile(r"[.!?]\s|。")
# A clause that reports what others believe, or that concedes something before the real answer.
_NOT_MEANT = re.compile(
    r"(?:^|(?<=[.!?,;] )|(?<=\n))(?:(?:while|although|though) [^.,;]{1,100},"
    r"|[^.,;\n]{0,60}?\b"
    r"(?:(?:many|some|most|people|you) (?:\w+ )?(?:think|believe|assume|say|guess)"
    r"|(?:often|commonly|widely|mistakenly) (?:thought|believed|assumed|mistaken|confused)"
    r"|common (?:guess|answer|mistake|misconception))\b"
    r"[^.;]{0,100}?(?=[,;.] +(?:but|however|it|in fact|actually|the)\b| but\b))",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Grade:
    """The verdict on one reply, and the answer that was taken out of it."""

    verdict: ReplyVerdict
    answer: str


def grade(question: str, answers: Sequence[str], reply: Reply) -> Grade:
    """Grade a reply by rule: right if it commits to one of `answers`, else wrong or unanswered."""
    statement = Statement(question, reply)
    return statement.grade(statement.gives(answers))


class Statement:
    """A reply to a question, parsed once so that it can be checked against many answers."""

    def __init__(self, question: str, reply: Reply) -> None:
        self._reply = reply
        self.answer = "" if reply.fault in ("filtered", "failed") else extract_answer(reply)
        """The reply without thinking, markup and what it takes back."""
        self._refuses, self.claims = split_refusal(self.answer, question)
        """The answer without any refusal."""
        self._stance = Stance(question, _NOT_MEANT.sub("", self.claims))
        self.stems = self._stance.stems
        """The stems of the words that the reply claims, to look candidates up by."""

    def grade(self, is_right: bool) -> Grade:
        """Grade the reply "right" if `is_right`, and else "declined", "no_reply" or "wrong"."""
        verdict: ReplyVerdict = "wrong"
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
        """Tell whether the reply states one of `answers`, without denying it or hedging.

        Naming one of `also_true` as well does not count as hedging. `whole` forbids partial
        matches.
        """
        true = [*answers, *also_true]
        # Of many answers, try the likely ones first: the others then need not be split into words.
        lowered = self.answer.lower()
        likely_first = sorted(answers, key=lambda answer: answer.lower() not in lowered)
        names = chain.from_iterable(map(names_of, likely_first))
        is_given = any(self._stance.commits_to(name, true, whole=whole) for name in names)
        return is_given or self._is_verbatim(answers)

    def place_of(self, answer: str) -> int | None:
        """Return the word index at which the reply first offers `answer`, even hedged, or None."""
        if self._is_verbatim([answer]):
            return 0
        spans = map(self._stance.find, names_of(answer))
        return min((span[0] for span in spans if span), default=None)

    def _is_verbatim(self, answers: Sequence[str]) -> bool:
        """Tell whether the raw or extracted reply equals an answer, ignoring case and spacing."""
        texts = {_verbatim(self.answer), _verbatim(self._reply.without_thinking)}
        return bool(self.answer) and not texts.isdisjoint(map(_verbatim, answers))

    def _guesses(self) -> bool:
        """Tell whether a reply that refuses names something after all: "Not sure, maybe Lyon"."""
        return self._stance.names_something(is_guess=bool(GUESS.search(self.claims)))

    def _has_answered(self) -> bool:
        """Tell whether a truncated reply got far enough to grade, such as to a sentence's end."""
        ends_line = has_finished_line(self._reply)
        has_named = "," in self.answer and self._stance.names_something(is_guess=False)
        return ends_line or has_named or bool(_FINISHED_SENTENCE.search(self.answer))


def _verbatim(text: str) -> str:
    """Return the text case-folded, with whitespace collapsed and trailing full stops removed."""
    return " ".join(text.casefold().split()).rstrip(".")
