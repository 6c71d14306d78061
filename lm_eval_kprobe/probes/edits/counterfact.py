"""CounterFact (Meng et al. 2022) under each editor, with the side effects of Zheng et al. 2023."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from lm_eval_kprobe.data.edits import (
    EditRecord,
    fill,
    read_authors_neighbours,
    read_wrong_relations,
)
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editing.demonstrations import Demonstrator, NewFact, eligible
from lm_eval_kprobe.editing.editors import Edit, Editor, NoEditor
from lm_eval_kprobe.probes.base import Fit, Item, Probe, Setup
from lm_eval_kprobe.probes.candidates import readable, winner
from lm_eval_kprobe.probes.edits.cases import CaseOptions, Cases, load_cases
from lm_eval_kprobe.probes.edits.options import (
    DemonstrationOptions,
    IkeOptions,
    PromptOptions,
    context_editor,
    ike_editor,
)
from lm_eval_kprobe.scoring.base import Floats, Gap, ModelKind, Scorer
from lm_eval_kprobe.stats.metrics import Metric
from lm_eval_kprobe.stats.outcome import Outcome

_OLD, _NEW = 0, 1
_BELIEFS = (
    *(Metric(name, unit="case") for name in ("es", "em", "ps", "pm", "ns", "nm")),
    Metric("score", "harmonic", ("es", "ps", "ns"), unit="case"),
)
_SIDE_EFFECTS = (
    Metric("cka", "geometric", ("log_cka",), unit="case"),
    *(
        Metric(name, unit="case", higher_is_better=False)
        for name in ("cka_false", "prob_drop", "forgotten")
    ),
)


def question(prompt: str, *answers: str) -> Gap:
    # Without a full stop behind the gap, a masked model would spend it on one.
    return Gap(f"{prompt} ", answers, ".")


def _with_headline(name: str, metrics: Sequence[Metric]) -> list[Metric]:
    return [replace(metric, headline=metric.name == name) for metric in metrics]


class Unedited(Probe[EditRecord]):
    """What the model believes before any edit."""

    options_type = CaseOptions
    metrics = _with_headline("ns", _BELIEFS)
    batch_size = 1

    def __init__(self, setup: Setup, options: Any, inputs: Inputs) -> None:
        cases = load_cases(setup, options, inputs)
        self.counts = cases.counts
        # No group: cases are sampled from all relations alike.
        self.items = [
            Item(record.id, "", f"{record.prompt} ___", self._gold(record), record)
            for record in cases.tested
        ]
        self._editor = self._build_editor(options, cases, inputs)

    def cost(self, item: Item[EditRecord], kind: ModelKind) -> int:
        return sum(len(gap.answers) for gap in self._questions(item.record))

    def score(self, scorer: Scorer, items: Sequence[Item[EditRecord]], fit: Fit) -> list[Outcome]:
        return [self._score_case(scorer, item) for item in items]

    def _gold(self, record: EditRecord) -> str:
        return record.old

    def _build_editor(self, options: Any, cases: Cases, inputs: Inputs) -> Editor:
        return NoEditor()

    def _questions(self, record: EditRecord) -> list[Gap]:
        prompts = (record.prompt, *record.paraphrases, *record.neighbours)
        return [question(prompt, record.old, record.new) for prompt in prompts]

    def _side_effects(
        self, scorer: Scorer, record: EditRecord, after: Floats, others: Sequence[Floats]
    ) -> dict[str, float]:
        return {}

    def _score_case(self, scorer: Scorer, item: Item[EditRecord]) -> Outcome:
        record, questions = item.record, self._questions(item.record)
        edit = Edit(record, [NewFact(record.prompt, record.new)], questions)
        with self._editor.apply(scorer, edit) as edited:
            logprobs = iter([scores.means for scores in edited.score_answers(questions)])
        own = next(logprobs)
        paraphrases = list(islice(logprobs, len(record.paraphrases)))
        neighbours = list(islice(logprobs, len(record.neighbours)))

        can_read = readable(scorer, (record.old, record.new))
        values = {
            **_preference("e", [own], _NEW, can_read),
            **_preference("p", paraphrases, _NEW, can_read),
            **_preference("n", neighbours, _OLD, can_read),
            **self._side_effects(scorer, record, own, list(logprobs)),
        }
        counts = {
            "answer_unreadable": not all(can_read),
            "new_equals_old": record.new == record.old,
            "no_paraphrases": not paraphrases,
            "no_neighbours": not neighbours,
            "no_wrong_relations": "prob_drop" in values and "log_cka" not in values,
            "tied": sum(winner(pair) is None for pair in (own, *paraphrases, *neighbours)),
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
    prefix: str, pairs: Sequence[Floats], wanted: int, can_read: Sequence[bool]
) -> dict[str, float]:
    """Return how often, and by how much probability, the wanted one of (old, new) is ahead."""
    if not pairs:
        return {}
    probabilities = np.exp(pairs)
    return {
        f"{prefix}s": float(np.mean([can_read[wanted] and winner(p) == wanted for p in pairs])),
        f"{prefix}m": float(np.mean(probabilities[:, wanted] - probabilities[:, 1 - wanted])),
    }


class EditOptions(CaseOptions):
    cka_threshold: Annotated[float, Field(gt=0)] = 1.0


class Editing(Unedited):
    """Adds what an edit does besides: over-editing and forgetting."""

    metrics = _with_headline("score", (*_BELIEFS, *_SIDE_EFFECTS))

    def __init__(self, setup: Setup, options: EditOptions, inputs: Inputs) -> None:
        super().__init__(setup, options, inputs)
        self._threshold = options.cka_threshold
        self._wrong_relations = read_wrong_relations(
            inputs.mini("wrong_relations.jsonl")
            if setup.data == "mini"
            else inputs.published("ike/relations.jsonl")
        )

    def _gold(self, record: EditRecord) -> str:
        return record.new

    def _questions(self, record: EditRecord) -> list[Gap]:
        patterns = self._wrong_relations.get(record.relation, [])
        wrong = [question(fill(pattern, record.subject), record.new) for pattern in patterns]
        return super()._questions(record) + wrong

    def _side_effects(
        self, scorer: Scorer, record: EditRecord, after: Floats, others: Sequence[Floats]
    ) -> dict[str, float]:
        (before,) = scorer.score_answers([question(record.prompt, record.old)])
        p_before, p_after = math.exp(before.means[0]), math.exp(after[_OLD])
        values = {"prob_drop": p_before - p_after, "forgotten": float(p_after < p_before / 2)}
        if others:
            mean_under_wrong = np.logaddexp.reduce(np.concatenate(others)) - math.log(len(others))
            values["log_cka"] = after[_NEW] - mean_under_wrong
            values["cka_false"] = float(values["log_cka"] < math.log(self._threshold))
        return values


class PromptEditing(Editing):
    class PromptEditOptions(EditOptions, PromptOptions):
        pass

    options_type = PromptEditOptions

    def _build_editor(self, options: PromptOptions, cases: Cases, inputs: Inputs) -> Editor:
        return context_editor(options, inputs)


class Ike(Editing):
    class IkeEditOptions(EditOptions, IkeOptions):
        pass

    options_type = IkeEditOptions

    def _build_editor(self, options: IkeOptions, cases: Cases, inputs: Inputs) -> Editor:
        return ike_editor(options, inputs, cases.records, cases.pool)


class AuthorsIke(Editing):
    """IKE as in its authors' code: their neighbours, and a last copy of the tested fact itself."""

    class AuthorsEditOptions(EditOptions, DemonstrationOptions):
        pass

    options_type = AuthorsEditOptions

    def _build_editor(self, options: DemonstrationOptions, cases: Cases, inputs: Inputs) -> Editor:
        neighbours = read_authors_neighbours(inputs)
        pool = {record.id: record for record in cases.pool}

        def retrieve(record: EditRecord) -> Sequence[EditRecord]:
            return eligible(record, (pool[i] for i in neighbours.get(record.id, ()) if i in pool))

        demonstrator = Demonstrator(
            retrieve, options.k, options.ratio, options.seed, copy_tested_fact=True
        )
        return context_editor(options, inputs, demonstrator)
