"""Facts under several wordings of equal rank, with nothing fitted and nothing held out."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from more_itertools import map_reduce

from lm_eval_kprobe.data.facts import Fact, Prompt, Relation
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import read_bear, read_mini_facts, read_trex
from lm_eval_kprobe.data.ordering import in_proportion
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Floats
from lm_eval_kprobe.probes.base import Fit, Item, Measured, Setup
from lm_eval_kprobe.probes.candidates import Candidates, confidence, contenders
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


class AllPrompts(Coverage):
    """A relation's prompts, in the order of each fact's answers."""

    prompts: list[str]


class WordingsProbe(FactProbe):
    """Asks each fact under every prompt of its relation, and judges each answer by itself."""

    fit_type = AllPrompts

    def __init__(
        self, relations: Sequence[Relation], options: RelationOptions, inputs: Inputs
    ) -> None:
        super().__init__(relations, options, inputs)
        # Every fact weighs alike in the metrics, so any first N must be a proportional sample.
        self.items = in_proportion(map_reduce(self.items, self.part).values())
        self._chance_by_item = self._guess_among_own_answers()

    def _prompts(self, item: Item[Fact]) -> Sequence[Prompt]:
        """Return the fact's own sentence if it has one, else all prompts of its relation."""
        own = item.record.prompt
        return [own] if own else self._relations[item.group].prompts

    def fit(self, model: Model, part: str, measured: Measured[Fact]) -> Fit:
        offered = self._relations[part].prompts
        prompts = [prompt.text for prompt in self._usable(model, offered)]
        counts = {"prompts_unused": len(offered) - len(prompts)}
        return AllPrompts(prompts=prompts, counts=counts, **self._coverage(model, part))

    def _protocol(self, model: Model, relation: str, fit: Fit) -> RelationProtocol:
        best_only = partial(contenders, best=1)
        return RelationProtocol(partial(self._usable_for, model), lambda _: best_only, self._judge)

    def _judge(self, item: Item[Fact], candidates: Candidates, table: Floats) -> Outcome:
        """Turn a fact's (prompt x candidate) scores into an outcome, with its commonest answer."""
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
    """Ranks the candidates as fillers of each prompt's gap. Published prompts are ParaRel's."""

    options_type = LamaOptions
    metrics = standard.WORDINGS
    batch_size = 128
    tokens_per_item = 100

    def __init__(self, setup: Setup, options: LamaOptions, inputs: Inputs) -> None:
        def published(names: Collection[str] | None) -> list[Relation]:
            if setup.data == "mini":
                return read_mini_facts(inputs, names)
            return read_trex(inputs, names, prompt_sets=("manual", "pararel"))

        relations = load_relations(published, inputs, options)
        super().__init__(relations, options, inputs)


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
        """Keep all prompts. One relation repeats a template, and the leaderboard counts both."""
        return prompts

    def _judge(self, item: Item[Fact], candidates: Candidates, table: Floats) -> Outcome:
        """Add each wording's confidence and rightness, which the calibration metrics read."""
        outcome = super()._judge(item, candidates, table)
        values = dict(outcome.values)
        for number, scores in enumerate(table, start=1):
            values[f"confidence_{number}"] = confidence(scores)
            values[f"acc_{number}"] = float(candidates.prediction(scores) == item.gold)
        return replace(outcome, values=values)
