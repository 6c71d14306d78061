"""Turns an item's replies into its outcome, for plain questions, facts and edits.

Each function takes `blank`, an outcome that has only the item's id, group, question and gold.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from lm_eval_kprobe.grading.extraction import answer_line
from lm_eval_kprobe.grading.grader import Grade, Statement
from lm_eval_kprobe.grading.names import names_of
from lm_eval_kprobe.models.generation import Reply
from lm_eval_kprobe.stats.metrics import Outcome


def with_verdicts(outcome: Outcome, replies: Sequence[Reply], grades: Sequence[Grade]) -> Outcome:
    """Return the outcome with its replies and grades attached, and counts such as "cut_off"."""
    counts = Counter(outcome.counts)
    for reply, grade in zip(replies, grades, strict=True):
        counts["cut_off"] += reply.cut_off and grade.verdict != "right"
        counts["abstained"] += grade.verdict == "declined"
        if grade.verdict == "no_reply":
            counts["no_reply"] += 1
            counts["cut_off_thinking"] += reply.cut_off_thinking
            counts[reply.fault or "empty"] += bool(reply.fault) or not reply.cut_off
    details = {
        "replies": [reply.text for reply in replies],
        "answers": [grade.answer for grade in grades],
        "verdicts": [grade.verdict for grade in grades],
    }
    if errors := [reply.error for reply in replies if reply.error]:
        details["errors"] = errors
    return replace(outcome, counts=dict(+counts), details=details | outcome.details)


def miss_shares(grades: Sequence[Grade]) -> dict[str, float]:
    """Return the shares of the grades that are wrong and that are declined."""
    return {miss: fmean(g.verdict == miss for g in grades) for miss in ("wrong", "declined")}


def question_outcome(blank: Outcome, reply: Reply, grade: Grade) -> Outcome:
    """Fill the empty outcome `blank` with one graded reply's right, wrong and declined values."""
    values = {"acc": float(grade.verdict == "right"), **miss_shares([grade])}
    attempted = values["acc"] + values["wrong"]
    values |= {
        "attempted": attempted,
        "f_weight": (1 + attempted) / 2,
        "net": values["acc"] - values["wrong"],
    }
    prediction = None if grade.verdict == "no_reply" else grade.answer
    return with_verdicts(replace(blank, prediction=prediction, values=values), [reply], [grade])


class AnswerIndex:
    """A task's candidate answers with their aliases, indexed to find those that a reply gives."""

    def __init__(
        self, names: Iterable[str], aliases: Mapping[str, Iterable[str]] | None = None
    ) -> None:
        self._aliases = aliases or {}
        self._by_first_word = defaultdict(list)
        for name in names:
            for spelling in self._spellings(name):
                for parsed in names_of(spelling):
                    self._by_first_word[parsed.words[0].stem].append(name)

    def given_by(self, statement: Statement, true: Collection[str]) -> list[str]:
        """Return the candidate answers that a reply states. Only `true` ones may match in part."""
        near = {name for stem in statement.stems for name in self._by_first_word.get(stem, ())}
        also_true = [spelling for name in true for spelling in self._spellings(name)]
        given = [
            name
            for name in sorted(near.union(true))
            if statement.gives(self._spellings(name), also_true if name in true else (), whole=True)
        ]
        # To say "New York City" is not to say "New York", where both are candidates.
        given = [name for name in given if not any(_stems(name) < _stems(o) for o in given)]
        return given or [name for name in sorted(true) if statement.gives([name], also_true)]

    def _spellings(self, name: str) -> list[str]:
        """Return a name and its aliases, but not everyday words such as "can" for Canada."""
        aliases = self._aliases.get(name, ())
        return [name, *(a for a in aliases if all(n.words[0].is_content for n in names_of(a)))]


def _stems(answer: str) -> set[str]:
    """Return the stems of an answer's words."""
    return {word.stem for name in names_of(answer) for word in name.words}


def fact_outcome(
    blank: Outcome,
    reply: Reply,
    candidates: AnswerIndex,
    true: Collection[str],
    *,
    is_cued: bool,
) -> Outcome:
    """Grade the reply to a fact and return its outcome. `true` holds all correct objects."""
    statement = Statement(blank.question, reply)
    given = candidates.given_by(statement, true)
    grade = statement.grade(any(name in true for name in given))
    values = {"acc": float(blank.gold in given), "acc_filtered": float(grade.verdict == "right")}
    if not is_cued:
        values["acc_uncued"] = values["acc"]
    named = blank.gold if blank.gold in given else next(iter(given), None)
    outcome = replace(
        blank,
        prediction=named or answer_line(grade.answer) or None,
        values=values | miss_shares([grade]),
        answers={"acc": given},
    )
    return with_verdicts(outcome, [reply], [grade])


def edit_outcome(
    blank: Outcome, prompts: Sequence[str], replies: Sequence[Reply], old: str, paraphrases: int
) -> Outcome:
    """Grade the replies to an edit's prompt, then its paraphrases, then unrelated prompts."""
    new, own = blank.gold, 1 + paraphrases
    candidates = AnswerIndex(filter(None, (new, old)))
    grades = []
    for place, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        statement = Statement(prompt, reply)
        given = candidates.given_by(statement, [new])
        is_new = min(given, key=lambda name: statement.place_of(name) or 0, default=None) == new
        if place < own:
            grades.append(statement.grade(is_new))
            continue
        # A neighbour is spared by a reply that does not even offer the new answer among others.
        is_offered = statement.place_of(new) is not None and not (
            old in given and _stems(new) < _stems(old)
        )
        miss = statement.grade(False)
        grades.append(statement.grade(miss.verdict == "wrong" and not is_offered))
    right = [grade.verdict == "right" for grade in grades]
    spared = [grade.verdict in ("right", "declined") for grade in grades[own:]]
    wins = {"es": right[:1], "ps": right[1:own], "ns": spared}
    outcome = replace(
        blank,
        prediction=new if right[0] else answer_line(grades[0].answer) or None,
        values={name: fmean(won) for name, won in wins.items() if won} | miss_shares(grades),
    )
    return with_verdicts(outcome, replies, grades)
