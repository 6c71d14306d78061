"""Edits that pile up over the years, on TempLAMA (Dhingra et al. 2022; Zheng et al. 2023)."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import model_validator

from lm_eval_kprobe.common import warn_once
from lm_eval_kprobe.data.edits import Chain, read_chains
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import dealt
from lm_eval_kprobe.editors.base import Edit, Editor, NoEditor
from lm_eval_kprobe.editors.demonstrations import NewFact
from lm_eval_kprobe.models.base import ModelKind, Scorer
from lm_eval_kprobe.probes.base import Fit, Item, Options, Positive, Probe, Setup
from lm_eval_kprobe.probes.candidates import readable, winner
from lm_eval_kprobe.probes.edits.counterfact import question
from lm_eval_kprobe.probes.edits.options import IkeOptions, context_editor, ike_editor
from lm_eval_kprobe.probes.edits.weight_options import (
    WEIGHT_OPTIONS,
    Layer,
    Size,
    WeightMethod,
    weight_editor,
)
from lm_eval_kprobe.stats.metrics import Metric
from lm_eval_kprobe.stats.outcome import Outcome


class TempLamaOptions(IkeOptions):
    editor: Literal["none", "prompt", "ike", WeightMethod] = "ike"
    # Each is set under the editors that have it, and else stays out of the signature.
    layer: Layer | None = None
    steps: Positive | None = None
    learning_rate: Size | None = None
    radius: Size | None = None
    corpus: Path | None = None
    corpus_tokens: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _follow_the_editor(cls, given: dict[str, Any]) -> dict[str, Any]:
        editor = str(given.get("editor", "ike"))
        own = WEIGHT_OPTIONS.get(editor, Options).model_fields
        unused = cls.model_fields.keys() - {"editor", *own, *IkeOptions.model_fields}
        if ignored := sorted(unused & given.keys()):
            warn_once(f"TempLAMA's editor is {editor!r}, which ignores: {', '.join(ignored)}.")
        defaults = {name: field.default for name, field in own.items()}
        return defaults | {k: v for k, v in given.items() if k not in unused and v is not None}


class TempLama(Probe[Chain]):
    options_type = TempLamaOptions
    metrics = (
        Metric("acc", unit="chain", headline=True),
        Metric("memorization", "ratio", ("p_oldest_after_all", "p_oldest_after_first"), "chain"),
    )
    batch_size = 1

    def __init__(self, setup: Setup, options: TempLamaOptions, inputs: Inputs) -> None:
        chains = read_chains(inputs)
        self.items = dealt(
            Item(chain.id, chain.relation, f"{chain.question} ___", _by_year(chain.answers), chain)
            for chain in chains
        )
        self._editor: Editor = NoEditor()
        if options.editor == "prompt":
            self._editor = context_editor(options, inputs)
        elif options.editor == "ike":
            records = [chain.as_record() for chain in chains]
            self._editor = ike_editor(options, inputs, records, pool=records)
        elif options.editor != "none":
            self._editor = weight_editor(options.editor, options, inputs)

    def check(self, scorer: Scorer) -> None:
        self._editor.check(scorer)

    def cost(self, item: Item[Chain], kind: ModelKind) -> int:
        return len(item.record.answers) ** 2 + 1

    def score(self, scorer: Scorer, items: Sequence[Item[Chain]], fit: Fit) -> list[Outcome]:
        return [self._score_chain(scorer, item) for item in items]

    def _score_chain(self, scorer: Scorer, item: Item[Chain]) -> Outcome:
        chain, record = item.record, item.record.as_record()
        years, golds = zip(*chain.answers, strict=True)
        answers = tuple(dict.fromkeys(golds))
        facts = [
            NewFact(chain.prompt(year), gold, chain.subject_span(year))
            for year, gold in chain.answers
        ]
        questions = [question(fact.prompt, *answers) for fact in facts]

        first_edit = Edit(record, facts[:1], questions, later_facts=facts[1:])
        with self._editor.apply(scorer, first_edit) as after_first:
            (first,) = after_first.score_answers([question(facts[0].prompt, golds[0])])
        with self._editor.apply(scorer, Edit(record, facts, questions)) as after_all:
            final = [scores.means for scores in after_all.score_answers(questions)]

        can_read = readable(scorer, answers)
        winners = [winner(logprobs) for logprobs in final]
        predicted = [answers[w] if w is not None and can_read[w] else "?" for w in winners]
        values = {
            "acc": sum(map(str.__eq__, predicted, golds)) / len(golds),
            "p_oldest_after_first": math.exp(first.means[0]),
            "p_oldest_after_all": math.exp(final[0][0]),
        }
        counts = after_all.counts | {
            "tied": winners.count(None),
            "answer_unreadable": not all(can_read),
        }
        prediction = _by_year(list(zip(years, predicted, strict=True)))
        return item.outcome(prediction, values, counts, after_all.details)


def _by_year(answers: Sequence[tuple[str, str]]) -> str:
    return "; ".join(f"{year}: {answer}" for year, answer in answers)
