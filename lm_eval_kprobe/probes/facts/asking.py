"""Turns subjects, prompts and candidates into a table of scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lm_eval_kprobe.data.facts import Prompt
from lm_eval_kprobe.data.ordering import batched
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Floats, Gap, ModelKind, Pll, Ranking, Sentence, Unsettled
from lm_eval_kprobe.probes.candidates import answer_scores, per_token

Scoring = Literal["cloze", "statement"]
Needed = tuple[Sequence[int], Unsettled]
"""The answers whose scores are always needed, and the rule that finds the others."""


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
        return self.tables(model, subjects, prompts, answers)[0]

    def tables(
        self,
        model: Model,
        subjects: Sequence[str],
        prompts: Sequence[Prompt],
        answers: tuple[str, ...],
        needed: Sequence[Needed] | None = None,
    ) -> tuple[Floats, Floats]:
        """Return that table, and a like one of the mean token log-probabilities.

        With what is `needed` for each subject, the other cells may hold upper bounds.
        """
        sides = [prompt.around_object(subject) for subject in subjects for prompt in prompts]
        if self.scoring == "cloze":
            gaps = [Gap(before, answers, after) for before, after in sides]
            if needed and self.prunes:
                by_subject = zip(batched(gaps, len(prompts)), needed, strict=True)
                scored = model.rank([Ranking(own, *need) for own, need in by_subject])
            else:
                scored = model.score_answers(gaps)
            rows = [answer_scores(scores, model.kind) for scores in scored]
        else:
            texts = (before + answer + after for before, after in sides for answer in answers)
            sentences = [Sentence((self._cased(text),)) for text in texts]
            scored = model.score_sentences(sentences, self.pll)
            rows = [scores.totals for scores in scored]
        shape, means = (len(subjects), len(prompts), len(answers)), list(map(per_token, scored))
        return np.concatenate(rows).reshape(shape), np.concatenate(means).reshape(shape)

    def _sees_left_only(self, kind: ModelKind) -> bool:
        return kind == "causal" and self.scoring == "cloze"

    def _cased(self, text: str) -> str:
        return text[:1].upper() + text[1:] if self.capitalise else text
