"""CounterFact (Meng et al. 2022): efficacy, generalisation and specificity."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.edits import EditRecord
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.base import Edit, Editor, NoEditor
from lm_eval_kprobe.editors.demonstrations import NewFact
from lm_eval_kprobe.models.base import Floats, Gap, ModelKind, Scorer
from lm_eval_kprobe.probes.base import Fit, Item, Probe, Setup
from lm_eval_kprobe.probes.candidates import readable, winner
from lm_eval_kprobe.probes.edits.cases import CaseOptions, Cases, load_cases
from lm_eval_kprobe.stats.metrics import Metric
from lm_eval_kprobe.stats.outcome import Outcome

OLD, NEW = 0, 1
BELIEFS = (
    *(Metric(name, unit="case") for name in ("es", "em", "ps", "pm", "ns", "nm")),
    Metric("score", "harmonic", ("es", "ps", "ns"), unit="case"),
)


def question(prompt: str, *answers: str) -> Gap:
    # Without a full stop behind the gap, a masked model would spend it on one.
    return Gap(f"{prompt} ", answers, ".")


def with_headline(name: str, metrics: Sequence[Metric]) -> list[Metric]:
    return [replace(metric, headline=metric.name == name) for metric in metrics]


class Unedited(Probe[EditRecord]):
    """What the model believes before any edit."""

    options_type = CaseOptions
    metrics = with_headline("ns", BELIEFS)
    batch_size = 8

    def __init__(self, setup: Setup, options: Any, inputs: Inputs) -> None:
        cases = load_cases(setup, options, inputs)
        self.counts = cases.counts
        # No group: cases are sampled from all relations alike.
        self.items = [
            Item(record.id, "", f"{record.prompt} ___", self._gold(record), record)
            for record in cases.tested
        ]
        self._editor = self._build_editor(options, cases, inputs)
        if not any(record.paraphrases for record in cases.tested):
            self._leave_out("paraphrases", "ps", "pm", "score")
        if not any(record.neighbours for record in cases.tested):
            self._leave_out("neighbours", "ns", "nm", "score")

    def _leave_out(self, prompts: str, *names: str) -> None:
        log.warning("The edits have no %s, so %s are left out.", prompts, ", ".join(names))
        self.metrics = [metric for metric in self.metrics if metric.name not in names]

    def check(self, scorer: Scorer) -> None:
        self._editor.check(scorer)

    def cost(self, item: Item[EditRecord], kind: ModelKind) -> int:
        return sum(len(gap.answers) for gap in self._questions(item.record))

    def score(self, scorer: Scorer, items: Sequence[Item[EditRecord]], fit: Fit) -> list[Outcome]:
        befores = self._beliefs_before(scorer, [item.record for item in items])
        return [self._score_case(scorer, *case) for case in zip(items, befores, strict=True)]

    def _gold(self, record: EditRecord) -> str:
        return record.old

    def _build_editor(self, options: Any, cases: Cases, inputs: Inputs) -> Editor:
        return NoEditor()

    def _questions(self, record: EditRecord) -> list[Gap]:
        own = [
            question(text, record.old, record.new) for text in (record.prompt, *record.paraphrases)
        ]
        return own + [
            question(other.prompt, other.answer, record.new) for other in record.neighbours
        ]

    def _beliefs_before(self, scorer: Scorer, records: Sequence[EditRecord]) -> list[float]:
        """Return each P(old) without the edit, if the side effects need it."""
        return [math.nan] * len(records)

    def _side_effects(
        self, p_before: float, after: Floats, others: Sequence[Floats]
    ) -> dict[str, float]:
        return {}

    def _score_case(self, scorer: Scorer, item: Item[EditRecord], p_before: float) -> Outcome:
        record, questions = item.record, self._questions(item.record)
        edit = Edit(record, [NewFact(record.prompt, record.new, record.subject_span)], questions)
        with self._editor.apply(scorer, edit) as edited:
            logprobs = [scores.means for scores in edited.score_answers(questions)]
        asked = iter(zip(questions, logprobs, strict=True))
        first, paraphrases, neighbours, others = (
            list(islice(asked, n))
            for n in (1, len(record.paraphrases), len(record.neighbours), None)
        )
        own, compared = logprobs[0], first + paraphrases + neighbours

        answers = list({answer for gap in questions for answer in gap.answers})
        can_read = dict(zip(answers, readable(scorer, answers), strict=True))
        values = {
            **_preference("e", first, NEW, can_read),
            **_preference("p", paraphrases, NEW, can_read),
            **_preference("n", neighbours, OLD, can_read),
            **self._side_effects(p_before, own, [scores for _, scores in others]),
        }
        counts = {
            "answer_unreadable": not all(can_read.values()),
            "new_equals_old": record.new == record.old,
            "no_paraphrases": not paraphrases,
            "no_neighbours": not neighbours,
            "no_wrong_relations": "prob_drop" in values and "log_cka" not in values,
            "tied": sum(winner(pair) is None for _, pair in compared),
        }
        best = winner(own)
        p_old, p_new = np.exp(own).round(6).tolist()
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
    wins = [can_read[gap.answers[wanted]] and winner(pair) == wanted for gap, pair in asked]
    probabilities = np.exp([pair for _, pair in asked])
    margins = probabilities[:, wanted] - probabilities[:, 1 - wanted]
    return {f"{prefix}s": float(np.mean(wins)), f"{prefix}m": float(margins.mean())}
