"""PROMPT: states the new facts before each question. IKE builds on it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import ClassVar, TypeVar, get_args

from lm_eval_kprobe.common import KprobeError, shipped_folder
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.scripts import space_after
from lm_eval_kprobe.data.templates import Template
from lm_eval_kprobe.editors.base import Edit, Editor
from lm_eval_kprobe.editors.cases import Cases
from lm_eval_kprobe.editors.demonstrations import Demonstration, Demonstrator, Kind, NewFact
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.options import Options

# A template puts a space between prompt and answer. This mark, which is no character, removes it.
_NO_SPACE = "\ufdd0"
_QUESTION = "\ufdd1"
_Stated = TypeVar("_Stated", NewFact, Demonstration)


def _joined(stated: _Stated) -> _Stated:
    if space_after(stated.prompt):
        return stated
    return replace(stated, prompt=stated.prompt + _NO_SPACE)


class PromptOptions(Options):
    template: Path | None = None


class PromptEditor(Editor):
    options_type: ClassVar[type[Options]] = PromptOptions
    only_adds_context = True
    _demonstrator: Demonstrator | None = None

    def __init__(self, options: PromptOptions, cases: Cases, inputs: Inputs) -> None:
        super().__init__(options, cases, inputs)
        shipped = shipped_folder("templates") / "editing.jinja"
        file = inputs.open("template", options.template or shipped)
        self._template = Template(file.text, file.name)
        self._only_prints_question = self._template.only_prints("question")
        # A case is rendered to see whether it fits, and then to be scored.
        self._render = lru_cache(maxsize=1)(self._render_anew)
        self._check_template()

    @contextmanager
    def apply(self, model: Model, edit: Edit) -> Iterator[EditedModel]:
        if self._demonstrator is None:
            yield EditedModel(model, context=self._context(edit.facts, []))
            return
        offered = self._demonstrator.demonstrations(edit.record)
        kept = self._that_fit(model, edit, offered)
        yield EditedModel(
            model,
            context=self._context(edit.facts, kept),
            counts={
                "demonstrations_dropped": len(offered) - len(kept),
                "prompts_shortened": int(len(kept) < len(offered)),
                "demonstrations_missing": self._demonstrator.k - sum(d.rank >= 0 for d in offered),
            },
            details={"demonstrations": [f"{d.kind} {d.record_id}" for d in kept]},
        )

    def _that_fit(
        self, model: Model, edit: Edit, offered: Sequence[Demonstration]
    ) -> list[Demonstration]:
        """Drop whole demonstrations, least similar first, until every question fits."""
        least_similar_first = sorted(offered, key=lambda demonstration: -demonstration.rank)

        def without(count: int) -> list[Demonstration]:
            dropped = set(least_similar_first[:count])
            return [demonstration for demonstration in offered if demonstration not in dropped]

        def fits_without(count: int) -> bool:
            context = self._context([*edit.facts, *edit.later_facts], without(count))
            return all(map(EditedModel(model, context=context).fits, edit.questions))

        if not offered or fits_without(0):
            return list(offered)
        return without(bisect_left(range(len(offered)), True, key=fits_without))

    def _context(
        self, facts: Sequence[NewFact], demonstrations: Sequence[Demonstration]
    ) -> Callable[[str], str]:
        new_facts = tuple(map(_joined, facts))
        shown = tuple(replace(_joined(d), fact=_joined(d.fact)) for d in demonstrations)
        # To render all demonstrations for each question would take longer than a GPU does.
        frame = self._render(shown, new_facts, _QUESTION) if self._only_prints_question else None

        def context(question: str) -> str:
            text = (frame or self._render(shown, new_facts, question)).replace(_QUESTION, question)
            return text.replace(f"{_NO_SPACE} ", "").replace(_NO_SPACE, "")

        return context

    def _render_anew(
        self, shown: tuple[Demonstration, ...], facts: tuple[NewFact, ...], question: str
    ) -> str:
        return self._template.render(
            demonstrations=list(shown), new_facts=list(facts), question=question
        )

    def _check_template(self) -> None:
        """Fail before any scoring, and refuse a template that would ignore part of the task."""
        # The marks are digits, which survive filters such as upper and escape.
        marks = {"question": "90001", "new_facts": "90002"}
        if self._demonstrator:
            marks["demonstrations"] = "90003"
        fact, shown = NewFact("90002", "90002"), NewFact("90003", "90003")
        examples = [Demonstration(kind, shown, "90003", "90003", "0", 0) for kind in get_args(Kind)]
        text = self._context([fact], examples)("90001")
        for variable, mark in marks.items():
            if mark not in text:
                raise KprobeError(f"{self._template.origin} must print {variable}, and does not.")
