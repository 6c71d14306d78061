"""PROMPT: states the new facts before each question. IKE builds on it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import ClassVar, Literal, TypeVar, get_args

import numpy as np

from lm_eval_kprobe.common import KprobeError, shipped_folder
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.templates import Template
from lm_eval_kprobe.data.text import space_after
from lm_eval_kprobe.editors.base import Edit, Editor, NewFact
from lm_eval_kprobe.editors.cases import Cases
from lm_eval_kprobe.models.auxiliary import DEFAULT_ENCODER, load_encoder
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.models.tokens import TextEncoder
from lm_eval_kprobe.options import Options

# A template puts a space between prompt and answer. This mark, which is no character, removes it.
_NO_SPACE = "\ufdd0"
_QUESTION = "\ufdd1"

Kind = Literal["copy", "update", "retain"]


@dataclass(frozen=True)
class Demonstration:
    """A new fact with a question and its answer, which shows how to use such facts."""

    kind: Kind
    fact: NewFact
    prompt: str
    answer: str
    record_id: str
    rank: int
    """Its place by similarity. When the prompt is too long, the highest ranks go first."""


_Stated = TypeVar("_Stated", NewFact, Demonstration)


def _mark_missing_space(stated: _Stated) -> _Stated:
    """Flag a prompt, as in Chinese, so that the template puts no space before its answer."""
    if space_after(stated.prompt):
        return stated
    return replace(stated, prompt=stated.prompt + _NO_SPACE)


class EditTemplate:
    """The template that writes facts and demonstrations before a question."""

    def __init__(self, own: Path | None, inputs: Inputs, has_demonstrations: bool) -> None:
        file = inputs.open("template", own or shipped_folder("templates") / "editing.jinja")
        self._template = Template(file.text, file.name)
        self._only_prints_question = self._template.only_prints("question")
        # A case is rendered to see whether it fits, and then to be scored.
        self._render = lru_cache(maxsize=1)(self._render_anew)
        self._require_variables(has_demonstrations)

    def context(
        self, facts: Sequence[NewFact], demonstrations: Sequence[Demonstration]
    ) -> Callable[[str], str]:
        """Return a function that puts the facts and demonstrations before a question."""
        new_facts = tuple(map(_mark_missing_space, facts))
        shown = tuple(
            replace(_mark_missing_space(d), fact=_mark_missing_space(d.fact))
            for d in demonstrations
        )
        # To render all demonstrations for each question would take longer than a GPU does.
        frame = self._render(shown, new_facts, _QUESTION) if self._only_prints_question else None

        def with_facts_in_front(question: str) -> str:
            text = (frame or self._render(shown, new_facts, question)).replace(_QUESTION, question)
            return text.replace(f"{_NO_SPACE} ", "").replace(_NO_SPACE, "")

        return with_facts_in_front

    def _render_anew(
        self, shown: tuple[Demonstration, ...], facts: tuple[NewFact, ...], question: str
    ) -> str:
        """Render the template, without the cache of the last result."""
        return self._template.render(
            demonstrations=list(shown), new_facts=list(facts), question=question
        )

    def _require_variables(self, has_demonstrations: bool) -> None:
        """Raise unless the template prints the question, facts and (if used) demonstrations."""
        # The marks are digits, which survive filters such as upper and escape.
        marks = {"question": "90001", "new_facts": "90002"}
        if has_demonstrations:
            marks["demonstrations"] = "90003"
        fact, shown = NewFact("90002", "90002"), NewFact("90003", "90003")
        examples = [Demonstration(kind, shown, "90003", "90003", "0", 0) for kind in get_args(Kind)]
        text = self.context([fact], examples)("90001")
        for variable, mark in marks.items():
            if mark not in text:
                raise KprobeError(f"{self._template.origin} must print {variable}, and does not.")


class PromptOptions(Options):
    template: Path | None = None


class PromptEditor(Editor):
    """States the new facts before each question, and drops what the window cannot hold."""

    options_type: ClassVar[type[Options]] = PromptOptions
    only_adds_context = True
    shows_demonstrations = False

    def __init__(self, options: PromptOptions, cases: Cases, inputs: Inputs) -> None:
        super().__init__(options, cases, inputs)
        self._context = EditTemplate(options.template, inputs, self.shows_demonstrations).context
        self._encoder: str = getattr(options, "encoder", DEFAULT_ENCODER)
        if cases.are_combined:
            inputs.record("encoder", load_encoder(self._encoder).weights_hash)

    @contextmanager
    def apply(self, model: Model, edit: Edit) -> Iterator[EditedModel]:
        """Yield the model with the new facts written before each question. No weights change."""
        yield self._with_context(model, edit, offered=[])[0]

    def _with_context(
        self, model: Model, edit: Edit, offered: Sequence[Demonstration]
    ) -> tuple[EditedModel, list[Demonstration]]:
        """Return the model with the new facts and in-context examples put before each question.

        Those that do not fit the context window are dropped. The examples kept are returned too.
        """
        room = [*edit.facts, *edit.later_facts]
        if edit.of_several_cases:
            room = self._facts_that_fit(model, edit, offered)
        kept = self._demonstrations_that_fit(model, edit, room, offered)
        if dropped := max(0, len(edit.facts) - len(room)):
            context = self._nearest_context(edit.facts, len(room), kept)
        else:
            context = self._context(edit.facts, kept)
        return EditedModel(model, context=context, counts={"facts_dropped": dropped}), kept

    def _questions_fit(
        self, model: Model, edit: Edit, facts: Sequence[NewFact], shown: Sequence[Demonstration]
    ) -> bool:
        """Tell whether each question fits the context window after `facts` and demonstrations."""
        edited = EditedModel(model, context=self._context(facts, shown))
        return all(map(edited.fits, edit.questions))

    def _demonstrations_that_fit(
        self, model: Model, edit: Edit, facts: Sequence[NewFact], offered: Sequence[Demonstration]
    ) -> list[Demonstration]:
        """Drop whole demonstrations, least similar first, until every question fits."""

        def fits_after_dropping(count: int) -> bool:
            return self._questions_fit(model, edit, facts, _without_least_similar(offered, count))

        if not offered or fits_after_dropping(0):
            return list(offered)
        return _without_least_similar(
            offered, bisect_left(range(len(offered)), True, key=fits_after_dropping)
        )

    def _facts_that_fit(
        self, model: Model, edit: Edit, offered: Sequence[Demonstration]
    ) -> list[NewFact]:
        """Return as many of the new facts as fit the context window, and at least one.

        The longest are counted, so that any other set of that size fits too. Facts may crowd out at
        most half of the in-context examples.
        """
        facts = _longest_first(tuple(edit.facts), model.encoder)
        beside_one = self._demonstrations_that_fit(model, edit, facts[:1], offered)
        shown = _without_least_similar(beside_one, len(beside_one) // 2)

        def facts_overflow_window(count: int) -> bool:
            return not self._questions_fit(model, edit, facts[:count], shown)

        # By doubling, since thousands of facts take long to tokenise.
        most = 2
        while most < len(facts) and not facts_overflow_window(most):
            most *= 2
        counts = range(2, min(most, len(facts)) + 1)
        return facts[: 1 + bisect_left(counts, True, key=facts_overflow_window)]

    def _nearest_context(
        self, facts: Sequence[NewFact], count: int, shown: Sequence[Demonstration]
    ) -> Callable[[str], str]:
        """Return a function that prefixes a question with `shown` and its `count` nearest facts."""
        nearest_first = nearest_facts(tuple(facts), self._encoder)

        def with_nearest_facts_in_front(question: str) -> str:
            chosen = sorted(nearest_first(question)[:count])
            return self._context([facts[place] for place in chosen], shown)(question)

        return with_nearest_facts_in_front


def _without_least_similar(offered: Sequence[Demonstration], count: int) -> list[Demonstration]:
    """Drop the `count` least similar demonstrations, and keep the others' order."""
    dropped = set(sorted(offered, key=lambda demonstration: -demonstration.rank)[:count])
    return [demonstration for demonstration in offered if demonstration not in dropped]


@lru_cache(maxsize=1)
def _longest_first(facts: tuple[NewFact, ...], encoder: TextEncoder | None) -> list[NewFact]:
    """Sort facts by their number of tokens, or of characters without a tokenizer."""
    texts = [f" {fact.prompt} {fact.answer}" for fact in facts]
    lengths = dict(zip(facts, map(len, encoder.encode(texts) if encoder else texts), strict=True))
    return sorted(facts, key=lambda fact: -lengths[fact])


@lru_cache(maxsize=1)
def nearest_facts(facts: tuple[NewFact, ...], encoder: str) -> Callable[[str], list[int]]:
    """Return a function that gives the facts' indices, the most similar to a question first."""
    embed = partial(
        load_encoder(encoder).model.encode, normalize_embeddings=True, show_progress_bar=False
    )
    vectors = embed([f"{fact.prompt} {fact.answer}" for fact in facts])
    return lambda question: np.argsort(-(vectors @ embed(question)), kind="stable").tolist()
