"""Grades the replies of a dual test, in which the model chooses between sentences A and B."""

import re
from collections.abc import Sequence
from dataclasses import replace

from lm_eval_kprobe.data.choices import Choice
from lm_eval_kprobe.grading.extraction import answer_line
from lm_eval_kprobe.grading.grader import Statement
from lm_eval_kprobe.grading.outcomes import miss_shares, with_verdicts
from lm_eval_kprobe.grading.words import plain_words
from lm_eval_kprobe.models.generation import Reply
from lm_eval_kprobe.stats.metrics import Outcome

# Where it opens a sentence, "A" before most words is the article.
_NAMED = re.compile(
    r"(?<![\w'])(?:B|(?<=[a-z] )A|A(?! +(?!(?:is|isn|makes|does|doesn|because|and|or|nor)\b)\w))"
    r"(?![\w'])|^\W*[ab]\W*$|(?i:\b(?:first|second) (?:sentence|one)\b)"
)
_UNDECIDED = re.compile(
    r"\W*(?:both|neither|either)\b|\W*(?:sentences? )?[AB](?: and | or | & |, |/)[AB]\b", re.I
)
_REJECTED_BEFORE = re.compile(r"\b(?:not|\wn't|than|unlike) (?:the |sentence |option )?\W?$", re.I)
_REJECTED_AFTER = re.compile(
    r"\W{0,6}(?:(?:is|does|seems|sounds|would)(?: not|n't)|makes (?:no|less|little)"
    r"|(?:is|seems|sounds) (?:illogical|wrong|incorrect|false|nonsens|absurd|im(?:poss|plaus)))",
    re.I,
)
_REACH = 30


def in_both_orders(pair: Sequence[Choice]) -> list[Sequence[str]]:
    """Given two A-or-B questions, return the sentences of each as (A, B) and as (B, A)."""
    return [order for half in pair for order in (half.sentences, half.sentences[::-1])]


def pair_outcome(blank: Outcome, replies: Sequence[Reply], pair: Sequence[Choice]) -> Outcome:
    """Grade replies to two A-or-B questions. Each is right only if right in both orders."""
    golds = [half.sentences[half.gold] for half in pair]
    chosen, grades = [], []
    for place, (reply, order) in enumerate(zip(replies, in_both_orders(pair), strict=True)):
        statement = Statement(" ".join(order), reply)
        chosen.append(chosen_sentence(statement.claims, order))
        grades.append(statement.grade(chosen[-1] == golds[place // 2]))
        if chosen[-1] not in (None, golds[place // 2]):
            grades[-1] = replace(grades[-1], verdict="wrong")
    halves = [chosen[:2], chosen[2:]]
    predictions = [one if one == other else None for one, other in halves]
    right, dual_right = (float(p == gold) for p, gold in zip(predictions, golds, strict=True))
    outcome = replace(
        blank,
        prediction=" / ".join(p or "?" for p in predictions) if any(predictions) else None,
        values={"acc": right, "acc_dual": dual_right, "acc_both": right * dual_right}
        | miss_shares(grades),
        counts={
            "no_choice": sum(
                not own and grade.verdict == "wrong"
                for own, grade in zip(chosen, grades, strict=True)
            ),
            "order_decided": sum(None not in half and half[0] != half[1] for half in halves),
        },
    )
    return with_verdicts(outcome, replies, grades)


def chosen_sentence(answer: str, sentences: Sequence[str]) -> str | None:
    """Return which of two sentences an answer picks, by letter, ordinal or quoting, or None."""
    if _UNDECIDED.match(answer):
        return None
    unquoted = answer
    for sentence in sorted(sentences, key=len, reverse=True):  # they may hold a letter themselves
        unquoted = unquoted.replace(sentence, "")
    rejected = set()
    for named in _NAMED.finditer(unquoted):
        place = int(bool(re.search("b|second", named[0], re.I)))
        before = unquoted[max(0, named.start() - _REACH) : named.start()]
        if not (_REJECTED_BEFORE.search(before) or _REJECTED_AFTER.match(unquoted, named.end())):
            return sentences[place]
        rejected.add(place)
    if rejected:
        return sentences[1 - rejected.pop()] if len(rejected) == 1 else None
    line = _spaced(answer_line(answer))
    repeated = [sentence for sentence in sentences if _spaced(sentence) in line]
    # Of two that differ by a word at one end, the longer holds the shorter.
    longest = max(repeated, key=len, default=None)
    return longest if longest and all(_spaced(s) in _spaced(longest) for s in repeated) else None


def _spaced(text: str) -> str:
    """Return a text's normalised words, joined and padded by spaces, for whole-word matching."""
    return f" {' '.join(plain_words(text))} "
