"""LAMA's facts as blanks to fill in, behind a few examples."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from more_itertools import interleave_longest

from lm_eval_kprobe.data.facts import Fact, Relation
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import aliases_among, read_entity_names, read_mini_facts, read_trex
from lm_eval_kprobe.data.ordering import hash_order
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.options import first
from lm_eval_kprobe.probes.base import Item, Setup
from lm_eval_kprobe.probes.facts.base import RelationOptions, as_items, load_relations
from lm_eval_kprobe.probes.generation.base import (
    FACTS,
    Questions,
    ReplyOptions,
    ReplyProbe,
    load_template,
)
from lm_eval_kprobe.probes.generation.matching import Blank, Matcher, mentions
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
        self._matcher = cache(self._build_matcher)
        self._pool = cache(self._example_pool)
        by_relation = (
            first(hash_order(as_items(r, r.test), lambda item: item.id), options.test_facts)
            for r in relations
        )
        self.items = list(interleave_longest(*by_relation))

    def questions(self, model: Model, item: Item[Fact]) -> Questions:
        examples: dict[str, Item[Fact]] = {}
        for other in self._pool(item.group):
            # In a relation that holds both ways, the mirrored fact would give the answer away.
            if item.record.subject not in (other.record.subject, other.gold):
                examples.setdefault(other.gold, other)
            if len(examples) == _EXAMPLES:
                break
        shown = [{"question": other.question, "answer": other.gold} for other in examples.values()]
        prompt = self._template.render(examples=shown, question=item.question).strip()
        return Questions([prompt], {"demonstrations_missing": _EXAMPLES - len(shown)})

    def judge(self, item: Item[Fact], lines: Sequence[str]) -> Outcome:
        (line,), fact, relation = lines, item.record, self._relations[item.group]
        blank = Blank(*relation.prompt_of(fact).around_object(fact.subject), fact.subject)
        matcher, true = self._matcher(item.group), relation.true_objects(fact)
        if fact.wrong:
            matcher = Matcher([*true, *fact.wrong], relation.aliases)
        reading = matcher.read(line, blank)
        hedges = bool(reading.others - true)
        named = None if hedges else reading.name
        values = {
            "acc": named == fact.object,
            "acc_filtered": named in true,
        }
        if not is_cued(fact.subject, fact.object):
            values["acc_uncued"] = values["acc"]
        counts = {
            "several_answers": hedges,
            "answer_not_first": not reading.name and mentions(line, fact.object, blank),
        }
        return item.outcome(named or line or None, dict(values), dict(counts))

    def _build_matcher(self, name: str) -> Matcher:
        return Matcher(self._relations[name].objects, self._relations[name].aliases)

    def _example_pool(self, name: str) -> list[Item[Fact]]:
        """Return the facts to draw examples from: the training facts, or else the tested ones."""
        relation = self._relations[name]
        return hash_order(as_items(relation, relation.train or relation.test), lambda i: i.id)
