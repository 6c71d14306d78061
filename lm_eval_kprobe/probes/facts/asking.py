"""Turns subjects, prompts and candidates into a table of scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np

from lm_eval_kprobe.data.facts import Prompt
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Floats, Gap, ModelKind, Pll, PruningRule, Ranking
from lm_eval_kprobe.probes.candidates import answer_scores, per_token

Scoring = Literal["cloze", "statement"]


@dataclass(frozen=True)
class FactQuery:
    """One subject, to be asked under several prompts with the same candidate answers."""

    subject: str
    prompts: Sequence[Prompt]
    answers: tuple[str, ...]
    golds: Sequence[int] = ()
    pruning: PruningRule | None = None
    """With a rule, only the golds and the answers that it marks get exact scores."""

    @property
    def size(self) -> int:
        """The number of scores that it asks for."""
        return len(self.prompts) * len(self.answers)

    def gaps(self) -> list[Gap]:
        """Return each prompt with the subject filled in, and a gap for the answers."""
        sides = (prompt.around_object(self.subject) for prompt in self.prompts)
        return [Gap(before, self.answers, after) for before, after in sides]

    def ranking(self, gaps: Sequence[Gap]) -> Ranking:
        """Say which answers in this query's gaps need exact scores: with no rule, all of them."""
        if self.pruning:
            return Ranking(gaps, self.golds, self.pruning)
        return Ranking(gaps, range(len(self.answers)), lambda _, exact: ~exact)


@dataclass(frozen=True)
class UsablePrompts:
    """The prompts that a model can be asked, and how many others were left out."""

    prompts: tuple[Prompt, ...]
    skipped: int
    """Prompts whose subject the model would not get to see."""
    merged: int
    """Prompts that this model would see as an earlier one."""


@dataclass(frozen=True)
class Asker:
    """Scores candidate answers under prompts, as fillers of the gap or as whole statements."""

    scoring: Scoring = "cloze"
    pll: Pll = "original"
    capitalise: bool = False
    prunes: bool = False

    @property
    def scores_per_call(self) -> int:
        """How many scores to ask for at once, which bounds the memory in use."""
        return 2**21 if self.scoring == "cloze" else 2**14

    def usable(self, prompts: Iterable[Prompt], kind: ModelKind) -> UsablePrompts:
        """Return the prompts that show this kind of model the subject, without duplicates."""
        offered = list(prompts)
        allowed = [p for p in offered if p.subject_first or not self._sees_left_only(kind)]
        distinct: dict[str, Prompt] = {}
        for prompt in allowed:
            distinct.setdefault(self.as_seen(prompt, kind), prompt)
        skipped, merged = len(offered) - len(allowed), len(allowed) - len(distinct)
        return UsablePrompts(tuple(distinct.values()), skipped, merged)

    def as_seen(self, prompt: Prompt, kind: ModelKind) -> str:
        """Return the part of a prompt that this kind of model reads."""
        return prompt.text.partition("[Y]")[0] if self._sees_left_only(kind) else prompt.text

    def table(
        self,
        model: Model,
        subjects: Sequence[str],
        prompts: Sequence[Prompt],
        answers: tuple[str, ...],
    ) -> Floats:
        """Return log P(answer | subject, prompt), indexed [subject, prompt, answer]."""
        queries = [FactQuery(subject, prompts, answers) for subject in subjects]
        return np.array([scores for scores, _ in self.tables(model, queries)])

    def tables(self, model: Model, queries: Sequence[FactQuery]) -> list[tuple[Floats, Floats]]:
        """Return each query's (prompt x answer) scores, and its log-probabilities per token."""
        gaps = [query.gaps() for query in queries]
        if self.scoring == "cloze":
            if self.prunes and any(query.pruning for query in queries):
                scored = model.rank(list(map(FactQuery.ranking, queries, gaps)))
            else:
                scored = model.score_answers([gap for own in gaps for gap in own])
            rows = [answer_scores(scores, model.kind) for scores in scored]
        else:
            statements = [
                [self._capitalised(gap.before + text + gap.after) for text in gap.answers]
                for gap in chain.from_iterable(gaps)
            ]
            scored = model.score_statements(statements, self.pll)
            rows = [scores.totals for scores in scored]
        ends = np.cumsum([query.size for query in queries])[:-1]
        parts = (np.split(np.concatenate(r), ends) for r in (rows, list(map(per_token, scored))))
        return [
            (scores.reshape(len(own), -1), means.reshape(len(own), -1))
            for own, scores, means in zip(gaps, *parts, strict=True)
        ]

    def _sees_left_only(self, kind: ModelKind) -> bool:
        """Tell whether the model reads only the text before the answer."""
        return kind == "causal" and self.scoring == "cloze"

    def _capitalised(self, text: str) -> str:
        """Capitalise the first letter, if this asker is set to."""
        return text[:1].upper() + text[1:] if self.capitalise else text
