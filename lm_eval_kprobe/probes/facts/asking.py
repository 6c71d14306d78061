"""Turns subjects, prompts and candidates into a table of scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np

from lm_eval_kprobe.data.facts import Prompt
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Floats, Gap, ModelKind, Pll, Ranking, Unsettled
from lm_eval_kprobe.probes.candidates import answer_scores, per_token

Scoring = Literal["cloze", "statement"]
Needed = tuple[Sequence[int], Unsettled]
"""The answers whose scores are always needed, and the rule that finds the others."""


@dataclass(frozen=True)
class FactQuery:
    subject: str
    prompts: Sequence[Prompt]
    answers: tuple[str, ...]
    needed: Needed | None = None
    """If it is given, the scores that are not needed may be upper bounds."""

    @property
    def size(self) -> int:
        return len(self.prompts) * len(self.answers)

    def gaps(self) -> list[Gap]:
        sides = (prompt.around_object(self.subject) for prompt in self.prompts)
        return [Gap(before, self.answers, after) for before, after in sides]


@dataclass(frozen=True)
class UsablePrompts:
    prompts: tuple[Prompt, ...]
    skipped: int
    """Prompts whose subject the model would not get to see."""
    merged: int
    """Prompts that this model would see as an earlier one."""


@dataclass(frozen=True)
class Asker:
    scoring: Scoring = "cloze"
    pll: Pll = "original"
    capitalise: bool = False
    prunes: bool = False

    @property
    def scores_per_call(self) -> int:
        """How many scores to ask for at once, which bounds the memory in use."""
        return 2**21 if self.scoring == "cloze" else 2**12

    def usable(self, prompts: Iterable[Prompt], kind: ModelKind) -> UsablePrompts:
        offered = list(prompts)
        allowed = [p for p in offered if p.subject_first or not self._sees_left_only(kind)]
        distinct: dict[str, Prompt] = {}
        for prompt in allowed:
            distinct.setdefault(self.as_seen(prompt, kind), prompt)
        skipped, merged = len(offered) - len(allowed), len(allowed) - len(distinct)
        return UsablePrompts(tuple(distinct.values()), skipped, merged)

    def as_seen(self, prompt: Prompt, kind: ModelKind) -> str:
        return prompt.text.partition("[Y]")[0] if self._sees_left_only(kind) else prompt.text

    def table(
        self,
        model: Model,
        subjects: Sequence[str],
        prompts: Sequence[Prompt],
        answers: tuple[str, ...],
    ) -> Floats:
        """Return log P(answer | subject, prompt), indexed [subject, prompt, answer]."""
        questions = [FactQuery(subject, prompts, answers) for subject in subjects]
        return np.array([scores for scores, _ in self.tables(model, questions)])

    def tables(self, model: Model, questions: Sequence[FactQuery]) -> list[tuple[Floats, Floats]]:
        """Return each one's (prompt x answer) scores, and the mean token log-probabilities."""
        gaps = [question.gaps() for question in questions]
        if self.scoring == "cloze":
            needs = [question.needed for question in questions if question.needed]
            if self.prunes and len(needs) == len(questions):
                scored = model.rank([Ranking(g, *n) for g, n in zip(gaps, needs, strict=True)])
            else:
                scored = model.score_answers([gap for own in gaps for gap in own])
            rows = [answer_scores(scores, model.kind) for scores in scored]
        else:
            statements = [
                [self._cased(gap.before + text + gap.after) for text in gap.answers]
                for gap in chain.from_iterable(gaps)
            ]
            scored = model.score_statements(statements, self.pll)
            rows = [scores.totals for scores in scored]
        ends = np.cumsum([question.size for question in questions])[:-1]
        parts = (np.split(np.concatenate(r), ends) for r in (rows, list(map(per_token, scored))))
        return [
            (scores.reshape(len(own), -1), means.reshape(len(own), -1))
            for own, scores, means in zip(gaps, *parts, strict=True)
        ]

    def _sees_left_only(self, kind: ModelKind) -> bool:
        return kind == "causal" and self.scoring == "cloze"

    def _cased(self, text: str) -> str:
        return text[:1].upper() + text[1:] if self.capitalise else text
