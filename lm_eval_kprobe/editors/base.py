"""The editor interface, and the editors that leave the weights alone."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.edits import EditRecord
from lm_eval_kprobe.data.templates import Template
from lm_eval_kprobe.editors.demonstrations import Demonstration, Demonstrator, Kind, NewFact
from lm_eval_kprobe.models.base import Gap, Scorer, Scores
from lm_eval_kprobe.models.tokens import split_trailing_space


@dataclass(frozen=True)
class Edit:
    record: EditRecord
    facts: Sequence[NewFact]
    """What the model is to take as true, in the order in which it learns them."""
    questions: Sequence[Gap]
    """What will be asked. An editor may use these only to leave room for them."""
    later_facts: Sequence[NewFact] = ()
    """What a later edit will add. Room is left for it, so that both get the same context."""


@dataclass(frozen=True)
class Edited:
    """A scorer under an edit, and what the editor has to report about it."""

    score_answers: Callable[[Sequence[Gap]], list[Scores]]
    counts: dict[str, int] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)


class Editor(ABC):
    @abstractmethod
    def apply(self, scorer: Scorer, edit: Edit) -> AbstractContextManager[Edited]:
        """Make the edit hold inside the `with` block, and leave no trace of it after."""

    def check(self, scorer: Scorer) -> None:  # noqa: B027
        """Refuse a model that this editor cannot edit."""


class NoEditor(Editor):
    @contextmanager
    def apply(self, scorer: Scorer, edit: Edit) -> Iterator[Edited]:
        yield Edited(scorer.score_answers)


class ContextEditor(Editor):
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
            kept, facts = without(count), [*edit.facts, *edit.later_facts]
            return all(scorer.fits(self._in_context(q, facts, kept)) for q in edit.questions)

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
        # The marks are digits, which survive filters such as upper and escape.
        marks = {"question": "90001", "new_facts": "90002"}
        if self._demonstrator:
            marks["demonstrations"] = "90003"
        fact, shown = NewFact("90002", "90002"), NewFact("90003", "90003")
        examples = [Demonstration(kind, shown, "90003", "90003", "0", 0) for kind in get_args(Kind)]
        text = self._in_context(Gap("90001", ()), [fact], examples).before
        for variable, mark in marks.items():
            if mark not in text:
                raise KprobeError(f"{self._template.origin} must print {variable}, and does not.")
