"""Facts under ensembles of prompts that are fitted to the model (Jiang et al. 2020)."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from math import comb
from pathlib import Path

import numpy as np

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.facts import Fact, Prompt, Relation
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import PublishedPrompts, TrainingSet, read_mini_facts, read_trex
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Bools, Floats
from lm_eval_kprobe.options import HowMany, first
from lm_eval_kprobe.probes.base import Item, Measured, Measurement, Setup
from lm_eval_kprobe.probes.candidates import (
    LEADERS,
    Candidates,
    contenders,
    contenders_of_sum,
    leaders,
)
from lm_eval_kprobe.probes.facts.asking import FactQuery
from lm_eval_kprobe.probes.facts.base import (
    Coverage,
    FactProbe,
    LamaOptions,
    RelationProtocol,
    accuracy_by_wording,
    as_items,
    load_relations,
)
from lm_eval_kprobe.probes.facts.fitting import (
    RankedPrompt,
    SavedFit,
    TrainingScores,
    accuracies,
    optimal_weights,
    read_fit,
    weighted_sum,
)
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome


class EnsembleSetup(Setup):
    """Which published prompts and training facts to use."""

    prompt_sets: tuple[PublishedPrompts, ...] = ("manual", "mine")
    training_set: TrainingSet = "autoprompt"


class EnsembleOptions(LamaOptions):
    """How many facts to test and to fit on, or a saved fit to use."""

    test_facts: HowMany = 100
    train_facts: HowMany = 100
    seed: int = 0
    fit: Path | None = None


class Ensemble(Coverage):
    """One relation's prompts, as they were ranked and weighted for a model."""

    prompts: list[RankedPrompt]
    """The best first."""
    train_facts: int = 0
    fitted_with: str | None = None
    """The model of a saved fit."""


class LamaEnsemble(FactProbe):
    """Ranks the candidates by a weighted sum of their scores under several prompts."""

    setup_type = EnsembleSetup
    options_type = EnsembleOptions
    fit_type = Ensemble
    shares_fit = True
    metrics = standard.ENSEMBLE
    batch_size = 32
    tokens_per_item = 400

    def __init__(self, setup: EnsembleSetup, options: EnsembleOptions, inputs: Inputs) -> None:
        def read_published(names: Collection[str] | None) -> list[Relation]:
            if setup.data == "mini":
                return read_mini_facts(inputs, names)
            return read_trex(inputs, names, setup.prompt_sets, setup.training_set)

        relations = load_relations(read_published, inputs, options, options.seed)
        super().__init__(relations, options, inputs)
        self._train_facts = options.train_facts
        tested = [item.record for item in self.items]
        self.saved_fit = read_fit(options.fit, inputs, tested) if options.fit else None

    def check(self, model: Model) -> None:
        if not self.saved_fit:
            super().check(model)

    def _prompts(self, item: Item[Fact]) -> Sequence[Prompt]:
        return self._relations[item.group].prompts

    def training_items(self, part: str) -> Sequence[Item[Fact]]:
        if self.saved_fit:
            return ()
        relation = self._relations[part]
        words, tested = set(self._words(part)), set(relation.test)
        usable = [fact for fact in relation.train if fact.object in words and fact not in tested]
        return as_items(relation, first(usable, self._train_facts))

    def measure(self, model: Model, training: Sequence[Item[Fact]]) -> list[Measurement]:
        """Return each training fact's (prompt x candidate) scores, empty if it can't be asked."""
        tables = {}
        if prompts := self._usable_for(model, training[0]):
            candidates = self._candidates(model, training[0].group)
            asked = [item for item in training if item.gold in candidates.index]
            queries = [FactQuery(item.record.subject, prompts, candidates) for item in asked]
            for item, (table, _) in zip(asked, self._asker.tables(model, queries), strict=True):
                tables[item.id] = table.astype(np.float32)
        return [tables.get(item.id, np.empty(0)) for item in training]

    def fit(self, model: Model, part: str, measured: Measured[Fact]) -> Ensemble:
        """Rank prompts by training accuracy and fit their weights, or reuse a saved fit."""
        if self.saved_fit:
            return self._from_saved_fit(self.saved_fit, model, part)
        offered = self._relations[part].prompts
        prompts = self._usable(model, offered)
        skipped = sum(self._asker.hides_subject(prompt, model.kind) for prompt in offered)
        counts = {
            "prompts_skipped": skipped,
            "prompts_merged": len(offered) - skipped - len(prompts),
            "relations_without_prompts": int(not prompts),
            "relations_with_one_prompt": int(len(prompts) == 1),
        }
        if not prompts:
            return Ensemble(prompts=[], counts=counts)

        candidates = self._candidates(model, part)
        counts["train_facts_dropped"] = 0
        train_acc: Sequence[float | None] = [None] * len(prompts)
        weights = np.full(len(prompts), 1 / len(prompts))
        with closing(TrainingScores(len(prompts), len(candidates.words))) as scores:
            for item, table in measured:
                if table.size:
                    scores.add(table, candidates.index[item.gold])
                else:
                    counts["train_facts_dropped"] += 1
            if scores:
                train_acc, weights = accuracies(scores).tolist(), optimal_weights(scores)
        counts["relations_without_train_facts"] = int(not scores)
        ranked = [
            RankedPrompt(prompt=prompts[i].text, train_acc=train_acc[i], weight=float(weights[i]))
            for i in sorted(range(len(prompts)), key=lambda i: -(train_acc[i] or 0))
        ]
        coverage = self._coverage(model, part)
        return Ensemble(prompts=ranked, train_facts=len(scores), counts=counts, **coverage)

    def _from_saved_fit(self, saved: SavedFit, model: Model, part: str) -> Ensemble:
        """Return a relation's saved prompt weights. Raise if a prompt does not suit the model."""
        entries = saved.relations[part]
        if any(self._asker.hides_subject(Prompt(entry.prompt), model.kind) for entry in entries):
            raise KprobeError(
                f"The fit of {saved.model} has prompts for {part} with [Y] before [X], which a "
                "causal model cannot continue. Run `kprobe fit` with a causal model, or set the "
                'option scoring: "statement".'
            )
        return Ensemble(
            prompts=list(entries), fitted_with=saved.model, **self._coverage(model, part)
        )

    def _protocol(self, model: Model, relation: str, fit: Ensemble) -> RelationProtocol:
        manual = self._relations[relation].manual
        ranked = [Prompt(entry.prompt) for entry in fit.prompts]
        weights = np.array([entry.weight for entry in fit.prompts])
        # The manual prompt is asked too, as the last row unless the ensemble has it already.
        prompts, manual_row = list(ranked), None
        if self._usable(model, [manual]):
            seen = [self._asker.as_seen(p, model.kind) for p in (*ranked, manual)]
            manual_row = seen.index(seen[-1])
            if manual_row == len(ranked):
                prompts.append(manual)
        return RelationProtocol(
            prompts=lambda _: prompts if ranked else (),
            pruning_rule=lambda _: partial(_needed_exact, weights=weights),
            judge=partial(_judge, weights=weights, manual_row=manual_row),
        )


def _needed_exact(bounds: Floats, exact: Bools, weights: Floats) -> Bools:
    """Mark the (prompt, answer) scores that could win under one prompt or under an ensemble."""
    marked = contenders(bounds, exact, 1) | contenders_of_sum(bounds, exact, weights, LEADERS)
    for k in standard.TOP_PROMPTS:
        marked |= contenders_of_sum(bounds, exact, np.ones(min(k, len(weights))), 1)
    return marked


def _judge(
    item: Item[Fact], candidates: Candidates, table: Floats, weights: Floats, manual_row: int | None
) -> Outcome:
    """Grade a fact under the weighted ensemble, the best 1, 3 and 5 prompts, and each prompt."""
    ranked = table[: len(weights)]
    combined = weighted_sum(ranked, weights)
    predictions = {"acc": candidates.prediction(combined)}
    for k in standard.TOP_PROMPTS:
        predictions[f"acc_top{k}"] = candidates.prediction(ranked[:k].mean(axis=0))
    details: dict[str, object] = {"top": leaders(candidates.words, combined)}
    if manual_row is not None:
        predictions["acc_manual"] = details["manual"] = candidates.prediction(table[manual_row])
    values: dict[str, float] = {name: word == item.gold for name, word in predictions.items()}

    by_prompt = [candidates.prediction(row) for row in ranked]
    values["acc_mean"], each = accuracy_by_wording(item.gold, by_prompt)
    votes = Counter(filter(None, each))
    values["acc_oracle"] = item.gold in votes
    if len(ranked) > 1:
        values["consistency"] = sum(comb(n, 2) for n in votes.values()) / comb(len(ranked), 2)
    counts = candidates.counts([item.gold]) | {"tied": predictions["acc"] is None}
    outcome = item.outcome(predictions.pop("acc"), values, counts, details)
    answers = {name: [] if word is None else [word] for name, word in predictions.items()}
    return replace(outcome, answers=answers | {"acc_mean": each, "acc_oracle": sorted(votes)})
