"""What the probes of relational facts share: options, items and candidates."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from lm_eval_kprobe.data.facts import Fact, Prompt, Relation
from lm_eval_kprobe.data.ordering import batched, hash_order, round_robin, unique_ids
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Bools, Floats, Pll
from lm_eval_kprobe.options import HowMany, Options, expecting, first
from lm_eval_kprobe.probes.base import Fit, Item, Probe
from lm_eval_kprobe.probes.candidates import Answers, Candidates, logp
from lm_eval_kprobe.probes.facts.asking import Asker, Scoring
from lm_eval_kprobe.stats.outcome import Outcome
from lm_eval_kprobe.stats.standard import is_cued

_Relations = Annotated[
    tuple[str, ...],
    Field(min_length=1),
    expecting('a list such as ["P19"]'),
    # Neither order nor repeats change what is asked, so they must not change the signature.
    AfterValidator(lambda names: tuple(sorted(set(names)))),
]


JudgeNeeds = Callable[[Sequence[int], Floats, Bools], Bools]
"""From the golds' places, bounds and which are exact, to the cells that a judge needs exact."""


class RelationOptions(Options):
    facts: Path | None = None
    prompts: Path | None = None
    relations: _Relations | None = None
    test_facts: HowMany = "all"
    pll: Pll = "original"


class LamaOptions(RelationOptions):
    answers: Answers = "typed"
    scoring: Scoring = "cloze"


class Coverage(Fit):
    """How many of a relation's answers the model can read."""

    candidates: int = 0
    candidates_dropped: int = 0


class FactProbe(Probe[Fact]):
    """Each relation is a part of its own."""

    batch_size = 512

    def __init__(
        self,
        relations: Sequence[Relation],
        test_facts: HowMany,
        asker: Asker,
        vocabulary: tuple[str, ...] | None = None,
    ) -> None:
        self._relations = {relation.name: relation for relation in relations}
        self._asker = asker
        self._vocabulary = vocabulary
        if vocabulary:
            self.needs = ("scores", "tokenizer")
        # Relations are scored one after the other, and with `vocab` all have the same words.
        self._candidates_among = Candidates.remembering_last()
        self.items = round_robin(
            first(hash_order(as_items(relation, relation.test), lambda i: i.id), test_facts)
            for relation in relations
        )

    def part(self, item: Item[Fact]) -> str:
        return item.group

    def _words(self, relation: str) -> tuple[str, ...]:
        return self._vocabulary or self._relations[relation].objects

    def _candidates(self, model: Model, relation: str) -> Candidates:
        answers: Answers = "vocab" if self._vocabulary else "typed"
        return self._candidates_among(model, self._words(relation), answers)

    def _coverage(self, model: Model, relation: str) -> dict[str, int]:
        candidates = self._candidates(model, relation)
        return {"candidates": len(candidates.words), "candidates_dropped": candidates.dropped}

    def _tables(
        self,
        model: Model,
        items: Sequence[Item[Fact]],
        prompts: Sequence[Prompt],
        unsettled: JudgeNeeds | None = None,
    ) -> Iterator[tuple[Item[Fact], Floats, Floats]]:
        """Yield one relation's items, each with its (prompt x candidate) scores and token means."""
        if not items:
            return
        candidates = self._candidates(model, items[0].group)
        words, places = candidates.words, candidates.index
        step = self._asker.scores_per_call // (len(prompts) * len(words))
        for batch in batched(items, min(max(1, step), self.batch_size)):
            subjects = [item.record.subject for item in batch]
            golds = [[places[item.gold]] if item.gold in places else [] for item in batch]
            needed = [(own, partial(unsettled, own)) for own in golds] if unsettled else None
            tables = self._asker.tables(model, subjects, prompts, words, needed)
            yield from zip(batch, *tables, strict=True)

    def _outcomes(
        self,
        model: Model,
        items: Sequence[Item[Fact]],
        prompts: Sequence[Prompt],
        judge: Callable[[Item[Fact], Candidates, Floats], Outcome],
        unsettled: JudgeNeeds,
    ) -> list[Outcome]:
        """Judge the items that can be asked, and give the others the reason why not."""
        if not prompts:
            return [item.outcome(counts={"no_usable_prompt": 1}) for item in items]
        candidates = self._candidates(model, items[0].group)
        asked = [item for item in items if not candidates.excuses(item.gold)]
        judged = {
            item.id: _completed(judge(item, candidates, table), item.record, candidates, means)
            for item, table, means in self._tables(model, asked, prompts, unsettled)
        }
        return [
            judged.get(item.id) or item.outcome(counts=candidates.counts([item.gold]))
            for item in items
        ]


def _completed(outcome: Outcome, fact: Fact, candidates: Candidates, means: Floats) -> Outcome:
    """Add the values that all fact probes have. In `logp` all prompts weigh alike."""
    values = dict(outcome.values)
    if not is_cued(fact.subject, fact.object):
        values["acc_uncued"] = values["acc"]
    if fact.object in candidates.index:
        values |= logp(means[:, candidates.index[fact.object]])
    return replace(outcome, values=values)


def as_items(relation: Relation, facts: Sequence[Fact]) -> list[Item[Fact]]:
    ids = unique_ids(f"{fact.relation}/{fact.subject}/{fact.object}" for fact in facts)
    return [
        Item(name, fact.relation, relation.manual.question(fact.subject), fact.object, fact)
        for name, fact in zip(ids, facts, strict=True)
    ]
