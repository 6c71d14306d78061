"""The editor interface, and the editors that leave the weights alone."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.edits import EditRecord
from lm_eval_kprobe.data.templates import Template
from lm_eval_kprobe.editing.demonstrations import Demonstration, Demonstrator, NewFact
from lm_eval_kprobe.scoring.base import Gap, Scorer, Scores
from lm_eval_kprobe.scoring.tokens import split_trailing_space


@dataclass(frozen=True)
class Edit:
    record: EditRecord
    facts: Sequence[NewFact]
    """What the model is to take as true, in the order in which it learns them."""
    questions: Sequence[Gap]
    """What will be asked. An editor may use these only to leave room for them."""


@dataclass(frozen=True)
class Edited:
    """A scorer under an edit, and what the editor has to report about it."""

    score_answers: Callable[[Sequence[Gap]], list[Scores]]
    counts: dict[str, int] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)


class Editor(Protocol):
    def apply(self, scorer: Scorer, edit: Edit) -> AbstractContextManager[Edited]:
        """Make the edit hold inside the `with` block, and leave no trace of it after."""


class NoEditor:
    @contextmanager
    def apply(self, scorer: Scorer, edit: Edit) -> Iterator[Edited]:
        yield Edited(scorer.score_answers)


class ContextEditor:
    """States the new facts before each question: alone (PROMPT) or behind demonstrations (IKE)."""

    def __init__(self, template: Template, demonstrator: Demonstrator | None = None) -> None:
        self._template = template
        self._demonstrator = demonstrator
        self._check_template()

    @contextmanager
    def apply(self, scorer: Scorer, edit: Edit) -> Iterator[Edited]:
        offered = self._demonstrator.demonstrations(edit.record) if self._demonstrator else []
        kept = self._that_fit(scorer, edit, offered)

        def score_answers(gaps: Sequence[Gap]) -> list[Scores]:
            return scorer.score_answers([self._in_context(gap, edit.facts, kept) for gap in gaps])

        if self._demonstrator is None:
            yield Edited(score_answers)
            return
        counts = {
            "demonstrations_dropped": len(offered) - len(kept),
            "prompts_shortened": int(len(kept) < len(offered)),
            "demonstrations_missing": self._demonstrator.k - sum(d.rank >= 0 for d in offered),
        }
        details = {"demonstrations": [f"{d.kind} {d.record_id}" for d in kept]}
        yield Edited(score_answers, counts, details)

    def _that_fit(
        self, scorer: Scorer, edit: Edit, offered: Sequence[Demonstration]
    ) -> list[Demonstration]:
        """Drop whole demonstrations, least similar first, until every question fits."""
        least_similar_first = sorted(offered, key=lambda demonstration: -demonstration.rank)

        def without(count: int) -> list[Demonstration]:
            dropped = set(least_similar_first[:count])
            return [demonstration for demonstration in offered if demonstration not in dropped]

        def fits_without(count: int) -> bool:
            kept = without(count)
            return all(scorer.fits(self._in_context(q, edit.facts, kept)) for q in edit.questions)

        if not offered or fits_without(0):
            return list(offered)
        return without(bisect_left(range(len(offered)), True, key=fits_without))

    def _in_context(
        self, gap: Gap, facts: Sequence[NewFact], demonstrations: Sequence[Demonstration]
    ) -> Gap:
        question, space = split_trailing_space(gap.before)
        text = self._template.render(
            demonstrations=demonstrations, new_facts=facts, question=question
        )
        return replace(gap, before=text.rstrip() + space)

    def _check_template(self) -> None:
        """Fail before any scoring, and refuse a template that would ignore part of the task."""
        example = Demonstration("copy", NewFact("a", "b"), "<demonstration>", "b", "0", 0)
        text = self._in_context(Gap("<question>", ()), [NewFact("c", "<new>")], [example]).before
        needed = {"question": "<question>", "new_facts": "<new>"}
        if self._demonstrator:
            needed["demonstrations"] = "<demonstration>"
        for variable, mark in needed.items():
            if mark not in text:
                raise KprobeError(f"{self._template.origin} must print {variable}, and does not.")
