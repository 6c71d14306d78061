"""The probes of `kprobex_generate`: facts, edits and dual tests, judged by what the model writes.

They are the counterparts of LAMA, IKE (Zheng et al. 2023) and the dual tests (Zhou et al. 2020).
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import get_args

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.edits import EditRecord
from lm_eval_kprobe.data.facts import Fact, Relation
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import aliases_among, read_entity_names, read_mini_facts, read_trex
from lm_eval_kprobe.data.ordering import hash_order, round_robin
from lm_eval_kprobe.editors.base import Edit, NewFact
from lm_eval_kprobe.editors.cases import CaseOptions, load_cases
from lm_eval_kprobe.editors.ike import Ike, IkeOptions
from lm_eval_kprobe.grading.choices import in_both_orders, pair_outcome
from lm_eval_kprobe.grading.outcomes import AnswerIndex, edit_outcome, fact_outcome
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.models.generation import Decoding, Reply
from lm_eval_kprobe.models.queries import Gap
from lm_eval_kprobe.options import first
from lm_eval_kprobe.probes.base import Item, Setup
from lm_eval_kprobe.probes.facts.base import RelationOptions, as_items, load_relations
from lm_eval_kprobe.probes.generation.base import Prompts, ReplyOptions, ReplyProbe, load_template
from lm_eval_kprobe.probes.sentences import Dual, DualOptions, DualPair, DualSetup, DualTest
from lm_eval_kprobe.stats.metrics import Outcome, with_headline
from lm_eval_kprobe.stats.standard import WRITTEN_DUAL, WRITTEN_EDITS, WRITTEN_FACTS, is_cued

_EXAMPLES = 5


class GeneratedFactOptions(ReplyOptions, RelationOptions):
    pass


class GeneratedFacts(ReplyProbe[Fact]):
    """Asks for the missing object of each fact, after five examples of its relation."""

    options_type = GeneratedFactOptions
    metrics = WRITTEN_FACTS

    def __init__(self, setup: Setup, options: GeneratedFactOptions, inputs: Inputs) -> None:
        def read_published_relations(names: Collection[str] | None) -> list[Relation]:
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
        relations = load_relations(read_published_relations, inputs, options)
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
            candidates = AnswerIndex([*true, *fact.wrong], relation.aliases)
        cued = is_cued(fact.subject, fact.object)
        return fact_outcome(item.outcome(), replies[0], candidates, true, is_cued=cued)

    def _index_candidates(self, name: str) -> AnswerIndex:
        """Index a relation's objects and their aliases, so that they can be found in replies."""
        return AnswerIndex(self._relations[name].objects, self._relations[name].aliases)

    def _example_pool(self, name: str) -> list[Item[Fact]]:
        """Return the facts to draw examples from: the training facts, or else the tested ones."""
        relation = self._relations[name]
        return hash_order(as_items(relation, relation.train or relation.test), lambda i: i.id)


class GeneratedIkeOptions(ReplyOptions, CaseOptions, IkeOptions):
    pass


class GeneratedIke(ReplyProbe[EditRecord]):
    """Puts a new fact in the prompt, and tests that the model writes it only where it applies."""

    options_type = GeneratedIkeOptions
    fixed_editor = "ike"
    batch_size = 8

    def __init__(self, setup: Setup, options: GeneratedIkeOptions, inputs: Inputs) -> None:
        cases = load_cases(options, inputs, mini=setup.data == "mini")
        self.options, self._editor = options, Ike(options, cases, inputs)
        self.counts = cases.counts
        self.items = [Item(r.id, "", f"{r.prompt} ___", r.new, r) for r in cases.tested]
        left_out = set()
        for name, prompts in {"ps": "paraphrases", "ns": "neighbours"}.items():
            if not any(getattr(record, prompts) for record in cases.tested):
                log.warning("The edits have no %s, so %s and score are left out.", prompts, name)
                left_out |= {name, "score"}
        headline = "es" if left_out else "score"
        metrics = [metric for metric in WRITTEN_EDITS if metric.name not in left_out]
        self.metrics = with_headline(metrics, headline)

    def prompts(self, model: Model, item: Item[EditRecord]) -> Prompts:
        gaps = [Gap(text, ()) for text in item.record.prompts()]
        edit = Edit(item.record, [NewFact.of(item.record)], gaps)
        with self._editor.applied(_WithRoomToReply(model, self._decoding(model)), edit) as edited:
            prompts = [edited.in_context(gap).before for gap in gaps]
        return Prompts(prompts, edited.counts, edited.details)

    def grade(self, item: Item[EditRecord], replies: Sequence[Reply]) -> Outcome:
        record = item.record
        counts = {
            "new_equals_old": int(record.new == record.old),
            "no_paraphrases": int(not record.paraphrases),
            "no_neighbours": int(not record.neighbours),
        }
        details = {"relation": record.relation, "old": record.old, "new": record.new}
        blank = item.outcome(counts=counts, details=details)
        prompts = [f"{prompt} ___" for prompt in record.prompts()]
        return edit_outcome(blank, prompts, replies, record.old, len(record.paraphrases))


class _WithRoomToReply(EditedModel):
    """Wraps a model so that its length check leaves room for the chat template and a reply."""

    def __init__(self, model: Model, decoding: Decoding) -> None:
        super().__init__(model)
        self._decoding = decoding

    def fits(self, gap: Gap) -> bool:
        """Tell whether the prompt `gap.before`, the chat template and a reply fit the window."""
        return self.generator.fits(gap.before, self._decoding)


class GeneratedDualOptions(ReplyOptions, DualOptions):
    """The options of `kprobex_generate_dual`."""


class GeneratedDual(ReplyProbe[DualPair]):
    """Asks which of two sentences makes sense, and again after a word in them is changed."""

    options_type = GeneratedDualOptions
    metrics = WRITTEN_DUAL
    batch_size = 32

    def __init__(self, setup: Setup, options: GeneratedDualOptions, inputs: Inputs) -> None:
        self.options = options
        self._template = load_template(inputs, options.template, "dual.jinja", a="90001", b="90002")
        all_tests = DualSetup(data=setup.data, test=get_args(DualTest))
        self.items = Dual(all_tests, options, inputs).items
        self.counts = inputs.counts()

    def prompts(self, model: Model, item: Item[DualPair]) -> Prompts:
        orders = in_both_orders(item.record)
        return Prompts([self._template.render(a=a, b=b).strip() for a, b in orders])

    def grade(self, item: Item[DualPair], replies: Sequence[Reply]) -> Outcome:
        return pair_outcome(item.outcome(), replies, item.record)
