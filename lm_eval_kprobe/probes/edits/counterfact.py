"""CounterFact (Meng et al. 2022): efficacy, generalisation and specificity."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from more_itertools import chunked, map_reduce, split_into

from lm_eval_kprobe.data.edits import EditRecord, fill, read_wrong_relations
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.base import Edit, NewFact, NoEdit
from lm_eval_kprobe.editors.cases import COUNTERFACT, BatchOptions, CaseOptions, load_cases
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Floats, Gap
from lm_eval_kprobe.options import Options
from lm_eval_kprobe.probes.base import Fit, Item, Setup
from lm_eval_kprobe.probes.candidates import logp, winner
from lm_eval_kprobe.probes.edits.base import EditedAnswers, EditingProbe, Quiz, joined, question
from lm_eval_kprobe.probes.edits.measures import (
    MeasureOptions,
    Measures,
    SideEffectOptions,
    editing_metrics,
    forgetting,
    over_editing,
)
from lm_eval_kprobe.stats.metrics import Outcome

OLD, NEW = 0, -1
_WRONG_RELATIONS = "ike/relations.jsonl"


class CounterFact(EditingProbe[EditRecord]):
    """Tests whether an edit holds, generalises, and leaves similar facts alone.

    Under the editor `none`, it measures what the model believes before any edit.
    """

    options_type = joined(CaseOptions, BatchOptions, MeasureOptions)

    @classmethod
    def options_for(cls, given: Mapping[str, Any]) -> type[Options]:
        """Return the class of all options: the probe's, the editor's and those of side effects."""
        options = super().options_for(given)
        return options if cls.editor_type(given) is NoEdit else joined(options, SideEffectOptions)

    def __init__(self, setup: Setup, options: Any, inputs: Inputs, path: str = COUNTERFACT) -> None:
        """Load the cases and build the editor. `path` names the published file of edits."""
        mini, portability = setup.data == "mini", "portability" in options.measures
        cases = load_cases(options, inputs, mini=mini, published=path, portability=portability)
        self._combines = bool(options.edits_at_once or options.sequential)
        super().__init__(options, replace(cases, are_combined=self._combines), inputs)
        self.counts = cases.counts
        self._options, self._edits = options, type(self.editor) is not NoEdit
        # No group: cases are sampled from all relations alike.
        self.items = [
            Item(r.id, "", f"{question(r.prompt).before}___", r.new if self._edits else r.old, r)
            for r in cases.tested
        ]
        self._wrong_relations: dict[str, list[str]] | None = None
        if self._edits and path == COUNTERFACT:
            self._wrong_relations = read_wrong_relations(
                inputs.mini("wrong_relations.jsonl") if mini else inputs.published(_WRONG_RELATIONS)
            )
        self._lacks_old = not all(record.old for record in cases.tested)
        self.metrics = editing_metrics(
            cases.tested, options.measures, self._wrong_relations, edited=self._edits
        )
        self._measures = Measures([metric.name for metric in self.metrics])

    def check(self, model: Model) -> None:
        if not model.is_dry_run:
            self._measures.check(model)
        super().check(model)

    def cost(self, item: Item[EditRecord], model: Model) -> int:
        gaps = [*self._questions(item.record), *self._measures.primed(item.record)]
        return sum(len(gap.answers) for gap in gaps)

    def linked(self, items: Sequence[Item[EditRecord]]) -> Sequence[Sequence[Item[EditRecord]]]:
        """Group the cases that are edited together, and so must be scored together."""
        if not (self._combines and self._edits):
            return ()
        # In the file's order, whatever the order of asking.
        tested = {item.id for item in items}
        in_order = [item for item in self.items if item.id in tested]
        size = len(items) if self._options.sequential else self._options.edits_at_once
        return list(chunked(in_order, size))

    def score(self, model: Model, items: Sequence[Item[EditRecord]], fit: Fit) -> list[Outcome]:
        records = [item.record for item in items]
        with_old = [record for record in records if self._edits and record.old]
        scored = model.score_answers([question(record.prompt, record.old) for record in with_old])
        before = {r.id: scores.means[0] for r, scores in zip(with_old, scored, strict=True)}
        answers = [
            own
            for asked in chunked(self._edits_to_make(records), self.batch_size)
            for own in self.ask_under_edits(model, asked)
        ]
        by_case = chunked(answers, len(answers) // len(items))
        clashes = _contradicted(records) if self._combines and self._edits else set()
        return [
            self._judge(item, own, before.get(item.id), item.id in clashes)
            for item, own in zip(items, by_case, strict=True)
        ]

    def _edits_to_make(self, records: Sequence[EditRecord]) -> list[tuple[Edit, list[Quiz]]]:
        """Pair each edit to apply with the questions to ask the model while it is applied.

        Each case has its standard questions and then, if extra measures are chosen, a set for
        those.
        """
        facts, at_once = list(map(NewFact.of, records)), self._options.edits_at_once or 1
        asked: list[tuple[Edit, list[Quiz]]] = []
        for record, fact in zip(records, facts, strict=True):
            edit = Edit(record, [fact], self._questions(record))
            if self._combines:
                edit = replace(edit, facts=facts, at_once=at_once, of_several_cases=True)
            asked.append((edit, [Quiz(edit.questions)]))
            if quiz := self._measures.quiz(record):
                if self.editor.only_adds_context:  # their room must not shorten the plain context
                    asked.append((replace(edit, questions=self._measures.room(record)), []))
                asked[-1][1].append(quiz)
        if self._combines and not self.editor.only_adds_context:
            questions = [gap for edit, _ in asked for gap in edit.questions]
            quizzes = [quiz for _, own in asked for quiz in own]
            return [(replace(asked[0][0], questions=questions), quizzes)]
        return asked

    def _questions(self, record: EditRecord) -> list[Gap]:
        """Return an edit's cloze questions: its prompt, paraphrases, neighbours and decoys."""
        own_prompts = (record.prompt, *record.paraphrases)
        patterns = (self._wrong_relations or {}).get(record.relation, [])
        return [
            *(question(text, *filter(None, (record.old, record.new))) for text in own_prompts),
            *(question(other.prompt, other.answer, record.new) for other in record.neighbours),
            *(question(fill(pattern, record.subject), record.new) for pattern in patterns),
        ]

    def _judge(
        self,
        item: Item[EditRecord],
        answered: Sequence[EditedAnswers],
        old_before: float | None,
        is_contradicted: bool,
    ) -> Outcome:
        """Compute one edit's efficacy, generalisation, specificity and side effects from scores."""
        record, (edited, *measured) = item.record, answered
        sizes = [1, len(record.paraphrases), len(record.neighbours), None]
        first, paraphrases, neighbours, others = split_into(edited.scored, sizes)
        own, compared = first[0][1], (first + paraphrases if record.old else []) + neighbours
        can_read, findings = edited.can_read, edited.findings
        values = {
            **preference("n", neighbours, OLD, can_read),
            **logp(own[NEW if self._edits else OLD] if can_read.get(item.gold) else []),
        }
        for stricter in measured:
            findings = stricter.findings | findings
            if primed := stricter.scored:
                values["ns_primed"] = preference("n", primed, OLD, can_read)["ns"]
        if record.old:
            values |= preference("e", first, NEW, can_read)
            values |= preference("p", paraphrases, NEW, can_read)
        for name, group in [("p_new", first), ("p_new_reworded", paraphrases)]:
            if self._lacks_old and group:
                mean = np.mean([np.exp(scores[NEW]) for _, scores in group])
                values[name] = float(mean) * can_read[record.new]
        if old_before is not None:
            values |= forgetting(old_before, own[OLD])
        if self._edits:
            under_wrong = [scores for _, scores in others]
            values |= over_editing(own[NEW], under_wrong, self._options.cka_threshold)
        counts = {
            "answer_unreadable": not all(can_read.values()),
            "new_equals_old": record.new == record.old,
            "no_old_answer": not record.old,
            "no_paraphrases": not paraphrases,
            "no_neighbours": not neighbours,
            "no_wrong_relations": self._wrong_relations is not None and not others,
            "contradicted": is_contradicted,
            "tied": sum(winner(pair) is None for _, pair in compared),
        }
        best, probabilities = winner(own) if record.old else None, np.exp(own).round(6).tolist()
        p_old, p_new = probabilities[OLD] if record.old else None, probabilities[NEW]
        details = {"relation": record.relation, "old": record.old, "new": record.new}
        return item.outcome(
            None if best is None else (record.old, record.new)[best],
            values | findings.values,
            counts | findings.counts,
            details | {"p_old": p_old, "p_new": p_new} | findings.details,
        )


class KnowEditSetup(Setup):
    """Which of KnowEdit's files to test."""

    part: Literal["wiki_counterfact", "zsre"]

    @property
    def file(self) -> str:
        """The file's path among the published data."""
        return f"knowedit/{self.part}.json"


class KnowEdit(CounterFact):
    """CounterFact's test of knowledge editing, on the KnowEdit data (Zhang et al. 2024)."""

    setup_type = KnowEditSetup

    def __init__(self, setup: KnowEditSetup, options: Any, inputs: Inputs) -> None:
        super().__init__(setup, options, inputs, setup.file)


def _contradicted(records: Sequence[EditRecord]) -> set[str]:
    """Return the ids of the records that share a prompt but disagree on its new answer."""
    alike = map_reduce(records, lambda record: record.prompt).values()
    return {r.id for own in alike if len({r.new for r in own}) > 1 for r in own}


def preference(
    prefix: str, asked: Sequence[tuple[Gap, Floats]], wanted: int, can_read: dict[str, bool]
) -> dict[str, float]:
    """Return how often, and by how much probability, the wanted one of two answers is ahead.

    The two values are named `prefix` + "s" (score) and `prefix` + "m" (magnitude), as in "es".
    """
    if not asked:
        return {}
    other = OLD if wanted == NEW else NEW
    wins = [can_read[gap.answers[wanted]] and pair[wanted] > pair[other] for gap, pair in asked]
    probabilities = np.exp([pair for _, pair in asked])
    margins = probabilities[:, wanted] - probabilities[:, other]
    return {f"{prefix}s": float(np.mean(wins)), f"{prefix}m": float(margins.mean())}
