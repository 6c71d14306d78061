"""LAMA's facts as blanks to fill in, behind a few examples."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from lm_eval_kprobe.data.facts import Fact, Relation
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import aliases_among, read_entity_names, read_mini_facts, read_trex
from lm_eval_kprobe.data.ordering import hash_order, round_robin
from lm_eval_kprobe.grading.metrics import FACTS
from lm_eval_kprobe.grading.outcomes import Candidates, fact_outcome
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.generation import Reply
from lm_eval_kprobe.options import first
from lm_eval_kprobe.probes.base import Item, Setup
from lm_eval_kprobe.probes.facts.base import RelationOptions, as_items, load_relations
from lm_eval_kprobe.probes.generation.base import Prompts, ReplyOptions, ReplyProbe, load_template
from lm_eval_kprobe.stats.metrics import Outcome
from lm_eval_kprobe.stats.standard import is_cued

_EXAMPLES = 5


class GeneratedFactOptions(ReplyOptions, RelationOptions):
    pass


class GeneratedFacts(ReplyProbe[Fact]):
    """Asks for the missing object of each fact, after five examples of its relation."""

    options_type = GeneratedFactOptions
    metrics = FACTS

    def __init__(self, setup: Setup, options: GeneratedFactOptions, inputs: Inputs) -> None:
        def published(names: Collection[str] | None) -> list[Relation]:
            if setup.data == "mini":
                return read_mini_facts(inputs, names)
            if options.facts:
                return read_trex(inputs, names)
            entities = read_entity_names(inputs)
            return [
                replace(relation, aliases=aliases_among(relation.objects, entities))
                for relation in read_trex(inputs, names, training="autoprompt")
            ]

        self.options = options
        self._template = load_template(
            inputs, options.template, "facts.jinja", examples=[], question="90001"
        )
        relations = load_relations(published, inputs, options)
        self.counts = inputs.counts()
        self._relations = {relation.name: relation for relation in relations}
        self._candidates = cache(self._index_candidates)
        self._pool = cache(self._example_pool)
        by_relation = (
            first(hash_order(as_items(r, r.test), lambda item: item.id), options.test_facts)
            for r in relations
        )
        self.items = round_robin(by_relation)

    def prompts(self, model: Model, item: Item[Fact]) -> Prompts:
        examples: dict[str, Item[Fact]] = {}
        for other in self._pool(item.group):
            # In a relation that holds both ways, the mirrored fact would give the answer away.
            if item.record.subject not in (other.record.subject, other.gold):
                examples.setdefault(other.gold, other)
            if len(examples) == _EXAMPLES:
                break
        shown = [{"question": other.question, "answer": other.gold} for other in examples.values()]
        prompt = self._template.render(examples=shown, question=item.question).strip()
        return Prompts([prompt], {"demonstrations_missing": _EXAMPLES - len(shown)})

    def grade(self, item: Item[Fact], replies: Sequence[Reply]) -> Outcome:
        fact, relation = item.record, self._relations[item.group]
        candidates, true = self._candidates(item.group), relation.true_objects(fact)
        if fact.wrong:
            candidates = Candidates([*true, *fact.wrong], relation.aliases)
        cued = is_cued(fact.subject, fact.object)
        return fact_outcome(item.outcome(), replies[0], candidates, true, is_cued=cued)

    def _index_candidates(self, name: str) -> Candidates:
        return Candidates(self._relations[name].objects, self._relations[name].aliases)

    def _example_pool(self, name: str) -> list[Item[Fact]]:
        """Return the facts to draw examples from: the training facts, or else the tested ones."""
        relation = self._relations[name]
        return hash_order(as_items(relation, relation.train or relation.test), lambda i: i.id)
