"""Facts under one prompt per relation: LAMA (Petroni et al. 2019) and BEAR (Wiland et al. 2024)."""

import math
from collections.abc import Sequence
from functools import partial

from lm_eval_kprobe.data.facts import Fact, Prompt, Relation
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import read_bear, read_mini_facts, read_trex
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Floats, PruningRule
from lm_eval_kprobe.probes.base import Fit, Item, Measured, Setup
from lm_eval_kprobe.probes.candidates import (
    LEADERS,
    Candidates,
    confidence,
    contenders,
    leaders,
    rivals,
)
from lm_eval_kprobe.probes.facts.base import (
    Coverage,
    FactProbe,
    LamaOptions,
    RelationOptions,
    RelationProtocol,
    load_relations,
)
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome


class OnePrompt(Coverage):
    """The prompt that a relation was asked under."""

    prompt: str


class SinglePromptProbe(FactProbe):
    """Asks each fact once, under its relation's first prompt or its own."""

    fit_type = OnePrompt

    def __init__(
        self, relations: Sequence[Relation], options: RelationOptions, inputs: Inputs
    ) -> None:
        super().__init__(relations, options, inputs)
        self._chance_by_item = self._guess_among_own_answers()

    def _prompts(self, item: Item[Fact]) -> Sequence[Prompt]:
        return [self._relations[item.group].prompt_of(item.record)]

    def fit(self, model: Model, part: str, measured: Measured[Fact]) -> Fit:
        relation = self._relations[part]
        counts = {"prompts_unused": max(0, len(relation.prompts) - 1)}
        return OnePrompt(prompt=relation.manual.text, counts=counts, **self._coverage(model, part))

    def _protocol(self, model: Model, relation: str, fit: Fit) -> RelationProtocol:
        return RelationProtocol(partial(self._usable_for, model), _pruning_rule, self._judge)

    def _judge(self, item: Item[Fact], candidates: Candidates, table: Floats) -> Outcome:
        """Turn the scores of a fact's candidates into its outcome, by the gold's rank."""
        (scores,) = table
        relation = self._relations[item.group]
        gold = candidates.index.get(item.gold)
        rank = filtered_rank = math.inf
        if gold is not None:
            ahead = scores >= scores[gold]
            others = relation.true_objects(item.record) - {item.gold}
            other_places = [candidates.index[word] for word in others if word in candidates.index]
            rank = int(ahead.sum())
            filtered_rank = rank - int(ahead[other_places].sum())
        values = {
            "acc": rank == 1,
            "acc_filtered": filtered_rank == 1,
            "p10": rank <= 10,
            "mrr": 1 / rank,
            "confidence": confidence(scores),
            "acc_majority": item.gold == relation.commonest_object,
        }
        wanted = {column for metric in self.metrics for column in metric.columns}
        if self._chance_by_item:
            values["chance"] = 1 / len(candidates.words)
            wanted.add("chance")
        prediction = candidates.prediction(scores)
        return item.outcome(
            prediction,
            {name: value for name, value in values.items() if name in wanted},
            counts=candidates.counts([item.gold]) | {"tied": prediction is None},
            details={
                "rank": None if gold is None else rank,
                "top": leaders(candidates.words, scores),
            },
        )


def _pruning_rule(gold: int | None) -> PruningRule:
    """Return the rule that keeps the best few answers exact, and the gold's rank."""
    if gold is None:
        return partial(contenders, best=LEADERS)
    return lambda bounds, exact: contenders(bounds, exact, LEADERS) | rivals(bounds, gold)


def _has_objects_of_other_splits(relation: Relation) -> bool:
    """Tell whether a tested subject has further true objects among the untested facts."""
    asked = {fact.subject for fact in relation.test} if relation.untested else set()
    elsewhere = {(f.subject, f.object) for f in relation.untested if f.subject in asked}
    return bool(elsewhere and elsewhere - {(f.subject, f.object) for f in relation.test})


class Lama(SinglePromptProbe):
    """LAMA: ranks the candidates as fillers of the gap in a prompt."""

    options_type = LamaOptions
    metrics = standard.LAMA
    tokens_per_item = 16

    def __init__(self, setup: Setup, options: LamaOptions, inputs: Inputs) -> None:
        read = read_mini_facts if setup.data == "mini" else read_trex
        relations = load_relations(partial(read, inputs), inputs, options)
        if any(map(_has_objects_of_other_splits, relations)):
            inputs.logs["facts"].features.add("objects_in_other_splits")
        super().__init__(relations, options, inputs)


class Bear(SinglePromptProbe):
    """BEAR: ranks the whole statements that the candidates make."""

    options_type = RelationOptions
    metrics = standard.BEAR
    batch_size = 16
    tokens_per_item = 110

    def __init__(self, setup: Setup, options: RelationOptions, inputs: Inputs) -> None:
        relations = load_relations(partial(read_bear, inputs), inputs, options)
        super().__init__(relations, options, inputs)
