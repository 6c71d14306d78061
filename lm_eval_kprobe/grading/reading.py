"""Scores answers to questions on a passage, by SQuAD's exact match and F1."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lm_eval_kprobe.grading.extraction import answer_line
from lm_eval_kprobe.grading.grader import Grade, Statement
from lm_eval_kprobe.grading.words import plain_words
from lm_eval_kprobe.models.generation import Reply
from lm_eval_kprobe.models.queries import Extract
from lm_eval_kprobe.stats.metrics import Outcome

NO_ANSWER = "(no answer)"
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_NOT_IN_PASSAGE = re.compile(
    r"\bunanswerable\b|^(there is )?no answer\b|^not (mentioned|stated|specified|given)\b"
    r"|^(passage|text) (does not|doesnt)\b"
)


def normalised(text: str) -> tuple[str, ...]:
    """Split a text into words as SQuAD's script does: no case, punctuation or articles."""
    return tuple(_ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


@dataclass(frozen=True)
class AnswerKey:
    """The gold answers to one question, with the rules for scoring an answer against them."""

    golds: Sequence[str]
    """Empty if the passage holds no answer."""
    may_lack_answer: bool = False
    is_hard: bool = False
    by_characters: bool = False
    """Whether each character counts as a word, as in Chinese."""

    def words(self, text: str) -> tuple[str, ...]:
        """Split an answer into the words that are compared."""
        return plain_words(text) if self.by_characters else normalised(text)

    def exact_match(self, answer: str | None) -> bool:
        """Tell whether an answer has the same words as a gold one. None means no reply."""
        return answer is not None and self.words(answer) in self._gold_words()

    def f1(self, answer: str | None) -> float:
        """Return the F1 of an answer's words, at its best over the gold answers."""
        if answer is None:
            return 0.0
        given = Counter(self.words(answer))

        def token_f1_against(gold: Counter[str]) -> float:
            words = given.total() + gold.total()
            return 2 * (given & gold).total() / words if words else 1.0

        return max(token_f1_against(Counter(gold)) for gold in self._gold_words())

    def _gold_words(self) -> list[tuple[str, ...]]:
        """Return the words of each non-empty gold answer, or one empty tuple if there is none."""
        return [words for gold in self.golds if (words := self.words(gold))] or [()]


def read_replies(
    question: str, replies: Sequence[Reply], key: AnswerKey
) -> tuple[list[Extract], list[Grade], int]:
    """Extract and grade the answer in each reply to a reading-comprehension question.

    Return the answers, the grades, and how many replies hold a true answer among extra words.
    """
    texts: list[str | None] = []
    grades, wordy = [], 0
    for reply in replies:
        statement = Statement(question, reply)
        text, miss = answer_line(statement.answer), statement.grade(False).verdict
        says_none = miss == "declined" or _NOT_IN_PASSAGE.search(" ".join(normalised(text)))
        if says_none and key.may_lack_answer and not key.exact_match(text):
            text = ""
        answer = text if statement.answer or miss == "declined" else None
        is_right = key.exact_match(answer)
        grades.append(statement.grade(is_right))
        texts.append(answer)
        wordy += not is_right and statement.gives(key.golds, whole=True)
    # A reply has no probability. The more wordings agree on it, the surer it is.
    votes = Counter(key.words(text) for text in texts if text is not None)
    extracts = [Extract(text, 0 if text is None else votes[key.words(text)]) for text in texts]
    return extracts, grades, wordy


def answer_outcome(blank: Outcome, extracts: Sequence[Extract], key: AnswerKey) -> Outcome:
    """Score the answer to a question by exact match and F1. Only the first extract is used."""
    answer = extracts[0].text
    right = float(key.exact_match(answer))
    values = {"em": right, "f1": key.f1(answer), "chance": float(not key.golds)}
    if key.is_hard:
        values["em_hard"] = right
    if key.may_lack_answer:
        values["em_answerable" if key.golds else "em_unanswerable"] = right
    return replace(blank, prediction=_shown(answer), values=values)


def wordings_outcome(
    blank: Outcome, extracts: Sequence[Extract], key: AnswerKey, wordings: Sequence[str]
) -> Outcome:
    """Score a question asked in several paraphrases: by the surest answer, the first, and any."""
    right = [key.exact_match(extract.text) for extract in extracts]
    surest = max(range(len(extracts)), key=lambda place: extracts[place].confidence)
    values = {
        "em": right[surest],
        "em_before": right[0],
        "em_oracle": any(right),
        "coverage": len(extracts) > 1,
    }
    counts = {
        "fixed": right[surest] and not right[0],
        "broken": right[0] and not right[surest],
        "fixed_by_oracle": any(right) and not right[0],
    }
    answers = [extract.text or "" for extract in extracts]
    return replace(
        blank,
        prediction=_shown(extracts[surest].text),
        values={name: float(value) for name, value in values.items()},
        counts={name: 1 for name, happened in counts.items() if happened},
        details=blank.details | {"answers": dict(zip(wordings, answers, strict=False))},
    )


def _shown(answer: str | None) -> str | None:
    """Return an answer as a sample shows it: the empty answer becomes "(no answer)"."""
    return NO_ANSWER if answer == "" else answer
