"""LAMA (Petroni et al. 2019) and BEAR (Wiland et al. 2024), under one prompt or under several.

Nothing is fitted, so no facts are held out.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from more_itertools import map_reduce

from lm_eval_kprobe.data.facts import Fact, Prompt, Relation
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import read_bear, read_mini_facts, read_trex
from lm_eval_kprobe.data.ordering import in_proportion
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
    accuracy_by_wording,
    load_relations,
)
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome


class UnfittedProbe(FactProbe):
    """A probe of facts that uses its prompts as given, and learns no weights for them."""

    def __init__(
        self, relations: Sequence[Relation], options: RelationOptions, inputs: Inputs
    ) -> None:
        """Set up the items. If facts bring their own wrong answers, measure chance among those."""
        super().__init__(relations, options, inputs)
        # Another fact's answer, or the commonest, may then not even be among an item's candidates.
        self._chance_by_item = any(item.record.wrong for item in self.items)
        if self._chance_by_item:
            self.metrics = [
                replace(metric, chance="per_item") if metric.chance == "blind" else metric
                for metric in self.metrics
                if not metric.chance_of and metric.name != "acc_majority"
            ]


class OnePrompt(Coverage):
    """The prompt that a relation was asked under."""

    prompt: str


class SinglePromptProbe(UnfittedProbe):
    """Asks each fact once, under its relation's first prompt or its own."""

    fit_type = OnePrompt

    def _prompts(self, item: Item[Fact]) -> Sequence[Prompt]:
        return [self._relations[item.group].prompt_of(item.record)]

    def fit(self, model: Model, part: str, measured: Measured[Fact]) -> Fit:
        """Learn nothing. Record the prompt, and how many candidates the tokenizer can spell."""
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
    """Return a rule that marks for exact scoring the top 5 answers and any that may beat `gold`."""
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
        if options.scoring == "statement" or not options.prunes:
            self.tokens_per_item = 400
        super().__init__(relations, options, inputs)


class Bear(SinglePromptProbe):
    """BEAR: fills each candidate into the sentence, and ranks the sentences by likelihood."""

    options_type = RelationOptions
    metrics = standard.BEAR
    batch_size = 16
    tokens_per_item = 110

    def __init__(self, setup: Setup, options: RelationOptions, inputs: Inputs) -> None:
        relations = load_relations(partial(read_bear, inputs), inputs, options)
        super().__init__(relations, options, inputs)


class AllPrompts(Coverage):
    """A relation's prompts, in the order of each fact's answers."""

    prompts: list[str]


class WordingsProbe(UnfittedProbe):
    """Asks each fact under every prompt of its relation, and judges each answer by itself."""

    fit_type = AllPrompts

    def __init__(
        self, relations: Sequence[Relation], options: RelationOptions, inputs: Inputs
    ) -> None:
        super().__init__(relations, options, inputs)
        # Every fact weighs alike in the metrics, so any first N must be a proportional sample.
        self.items = in_proportion(map_reduce(self.items, self.part).values())

    def _prompts(self, item: Item[Fact]) -> Sequence[Prompt]:
        """Return the fact's own sentence if it has one, else all prompts of its relation."""
        own = item.record.prompt
        return [own] if own else self._relations[item.group].prompts

    def fit(self, model: Model, part: str, measured: Measured[Fact]) -> Fit:
        """Learn nothing. Record the prompts used, and how many candidates the tokenizer spells."""
        offered = self._relations[part].prompts
        prompts = [prompt.text for prompt in self._usable(model, offered)]
        counts = {"prompts_unused": len(offered) - len(prompts)}
        return AllPrompts(prompts=prompts, counts=counts, **self._coverage(model, part))

    def _protocol(self, model: Model, relation: str, fit: Fit) -> RelationProtocol:
        best_only = partial(contenders, best=1)
        return RelationProtocol(partial(self._usable_for, model), lambda _: best_only, self._judge)

    def _judge(self, item: Item[Fact], candidates: Candidates, table: Floats) -> Outcome:
        """Grade a fact under each prompt. The prediction is the answer that most prompts give."""
        answers = [candidates.prediction(row) for row in table]
        share, each = accuracy_by_wording(item.gold, answers)
        values = {"acc": share, "acc_mean": share, "acc_all": share == 1}
        if self._chance_by_item:
            values["chance"] = 1 / len(candidates.words)
        votes = Counter(filter(None, answers))
        prediction = max(votes, key=votes.__getitem__, default=None)
        counts = candidates.counts([item.gold]) | {"tied": answers.count(None)}
        unanimous = [answer for answer, count in votes.items() if count == len(answers)]
        outcome = item.outcome(prediction, values, counts)
        return replace(outcome, answers={"acc_mean": each, "acc_all": unanimous})


class LamaWordings(WordingsProbe):
    """LAMA's cloze test under several paraphrased prompts for each relation, from ParaRel."""

    options_type = LamaOptions
    metrics = standard.WORDINGS
    batch_size = 128
    tokens_per_item = 100

    def __init__(self, setup: Setup, options: LamaOptions, inputs: Inputs) -> None:
        read_pararel = partial(read_trex, prompt_sets=("manual", "pararel"))
        read = partial(read_mini_facts if setup.data == "mini" else read_pararel, inputs)
        super().__init__(load_relations(read, inputs, options), options, inputs)


class BearWordings(WordingsProbe):
    """Ranks whole statements under all three of BEAR's templates, as its leaderboard does."""

    options_type = RelationOptions
    batch_size = 16
    tokens_per_item = 330

    def __init__(self, setup: Setup, options: RelationOptions, inputs: Inputs) -> None:
        relations = load_relations(partial(read_bear, inputs, all_templates=True), inputs, options)
        most = max(len(relation.prompts) for relation in relations)
        self.metrics = standard.bear_wordings(max(1, most))
        super().__init__(relations, options, inputs)

    def _usable(self, model: Model, prompts: Sequence[Prompt]) -> Sequence[Prompt]:
        """Keep all prompts, even duplicates, since BEAR's leaderboard averages over all three."""
        return prompts

    def _judge(self, item: Item[Fact], candidates: Candidates, table: Floats) -> Outcome:
        """Grade a fact under each template N, adding that template's `confidence_N` and `acc_N`."""
        outcome = super()._judge(item, candidates, table)
        values = dict(outcome.values)
        for number, scores in enumerate(table, start=1):
            values[f"confidence_{number}"] = confidence(scores)
            values[f"acc_{number}"] = float(candidates.prediction(scores) == item.gold)
        return replace(outcome, values=values)
