"""CounterFact (Meng et al. 2022): efficacy, generalisation and specificity."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.edits import EditRecord, fill, read_wrong_relations
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.base import Edit, NoEdit
from lm_eval_kprobe.editors.cases import CaseOptions, load_cases
from lm_eval_kprobe.editors.demonstrations import NewFact
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Floats, Gap
from lm_eval_kprobe.options import Options
from lm_eval_kprobe.probes.base import Fit, Item, Setup
from lm_eval_kprobe.probes.candidates import logp, readable, winner
from lm_eval_kprobe.probes.edits.base import (
    EditedAnswers,
    EditingProbe,
    ask_under_edits,
    joined,
    question,
)
from lm_eval_kprobe.probes.edits.side_effects import (
    SideEffectOptions,
    forgetting,
    over_editing,
)
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Metric
from lm_eval_kprobe.stats.outcome import Outcome

OLD, NEW = 0, -1
_NEEDING_OLD = ("es", "em", "ps", "pm", "score", "prob_drop", "forgotten")
_WITHOUT_OLD = tuple(
    Metric(name, unit="case", range=(0.0, 1.0), label=label, description=description)
    for name, label, description in [
        ("p_new", "new answer", "The new answer's probability per token."),
        ("p_new_reworded", "new answer, reworded", "The same when the question is reworded."),
    ]
)


class CounterFact(EditingProbe[EditRecord]):
    """Under the editor `none`, it measures what the model believes before any edit."""

    options_type = CaseOptions

    @classmethod
    def options_for(cls, given: Mapping[str, Any]) -> type[Options]:
        options = super().options_for(given)
        return options if cls.editor_type(given) is NoEdit else joined(options, SideEffectOptions)

    def __init__(self, setup: Setup, options: Any, inputs: Inputs) -> None:
        cases = load_cases(options, inputs, mini=setup.data == "mini")
        super().__init__(options, cases, inputs)
        self.counts = cases.counts
        self._options, self._edits = options, type(self.editor) is not NoEdit
        # No group: cases are sampled from all relations alike.
        self.items = [
            Item(r.id, "", f"{question(r.prompt).before}___", r.new if self._edits else r.old, r)
            for r in cases.tested
        ]
        self._wrong_relations: dict[str, list[str]] = {}
        if self._edits:
            self._wrong_relations = read_wrong_relations(
                inputs.mini("wrong_relations.jsonl")
                if setup.data == "mini"
                else inputs.published("ike/relations.jsonl")
            )
        self._lacks_old = not all(record.old for record in cases.tested)
        self.metrics = self._metrics(cases.tested)

    def cost(self, item: Item[EditRecord], model: Model) -> int:
        return sum(len(gap.answers) for gap in self._questions(item.record))

    def score(self, model: Model, items: Sequence[Item[EditRecord]], fit: Fit) -> list[Outcome]:
        records = [item.record for item in items]
        with_old = [record for record in records if self._edits and record.old]
        scored = model.score_answers([question(record.prompt, record.old) for record in with_old])
        before = {r.id: scores.means[0] for r, scores in zip(with_old, scored, strict=True)}
        edits = [Edit(record, [NewFact.of(record)], self._questions(record)) for record in records]
        answers = ask_under_edits(model, self.editor, [(edit, edit.questions) for edit in edits])
        return [
            self._judge(model, item, edit.questions, own, before.get(item.id))
            for item, edit, own in zip(items, edits, answers, strict=True)
        ]

    def _metrics(self, tested: Sequence[EditRecord]) -> list[Metric]:
        """Leave out, with a warning, what the file has no prompts for."""
        lacking: dict[str, tuple[str, ...]] = {}
        if not any(record.old for record in tested):
            lacking["old answers"] = _NEEDING_OLD if self._edits else (*_NEEDING_OLD, "logp")
        if not any(record.paraphrases for record in tested):
            lacking["paraphrases"] = ("ps", "pm", "score", "p_new_reworded")
        if not any(record.neighbours for record in tested):
            lacking["neighbours"] = ("ns", "nm", "score")
        if self._edits and not any(record.relation in self._wrong_relations for record in tested):
            lacking["known wrong relations"] = ("cka", "cka_false")
        offered = standard.EDITED if self._edits else standard.UNEDITED
        if self._lacks_old:
            offered = (*offered, *_WITHOUT_OLD)
        kept = {metric.name: metric for metric in offered}
        for what, names in lacking.items():
            if gone := [name for name in names if kept.pop(name, None)]:
                log.warning("The edits have no %s, so %s are left out.", what, ", ".join(gone))
        choices = ("score", "es", "p_new") if self._edits else ("ns",)
        headline = next((name for name in choices if name in kept), None)
        return [replace(metric, headline=name == headline) for name, metric in kept.items()]

    def _questions(self, record: EditRecord) -> list[Gap]:
        own_prompts = (record.prompt, *record.paraphrases)
        patterns = self._wrong_relations.get(record.relation, [])
        return [
            *(question(text, *filter(None, (record.old, record.new))) for text in own_prompts),
            *(question(other.prompt, other.answer, record.new) for other in record.neighbours),
            *(question(fill(pattern, record.subject), record.new) for pattern in patterns),
        ]

    def _judge(
        self,
        model: Model,
        item: Item[EditRecord],
        questions: Sequence[Gap],
        edited: EditedAnswers,
        old_before: float | None,
    ) -> Outcome:
        record, logprobs = item.record, edited.logprobs
        asked = iter(zip(questions, logprobs, strict=True))
        first, paraphrases, neighbours, others = (
            list(islice(asked, n))
            for n in (1, len(record.paraphrases), len(record.neighbours), None)
        )
        own, compared = logprobs[0], (first + paraphrases if record.old else []) + neighbours

        answers = list({answer for gap in questions for answer in gap.answers})
        can_read = dict(zip(answers, readable(model, answers), strict=True))
        values = {
            **_preference("n", neighbours, OLD, can_read),
            **logp(own[NEW if self._edits else OLD] if can_read.get(item.gold) else []),
        }
        if record.old:
            values |= _preference("e", first, NEW, can_read)
            values |= _preference("p", paraphrases, NEW, can_read)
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
            "no_wrong_relations": self._edits and not others,
            "tied": sum(winner(pair) is None for _, pair in compared),
        }
        best, probabilities = winner(own) if record.old else None, np.exp(own).round(6).tolist()
        p_old, p_new = probabilities[OLD] if record.old else None, probabilities[NEW]
        details = {"relation": record.relation, "old": record.old, "new": record.new}
        return item.outcome(
            None if best is None else (record.old, record.new)[best],
            values,
            counts | edited.counts,
            details | {"p_old": p_old, "p_new": p_new} | edited.details,
        )


def _preference(
    prefix: str, asked: Sequence[tuple[Gap, Floats]], wanted: int, can_read: dict[str, bool]
) -> dict[str, float]:
    """Return how often, and by how much probability, the wanted one of two answers is ahead."""
    if not asked:
        return {}
    other = OLD if wanted == NEW else NEW
    wins = [can_read[gap.answers[wanted]] and pair[wanted] > pair[other] for gap, pair in asked]
    probabilities = np.exp([pair for _, pair in asked])
    margins = probabilities[:, wanted] - probabilities[:, other]
    return {f"{prefix}s": float(np.mean(wins)), f"{prefix}m": float(margins.mean())}
