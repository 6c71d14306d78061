"""What the probes of relational facts share: options, items and candidates."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, Field

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.facts import Fact, Prompt, Relation, UnknownRelationError, select_relations
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import read_common_vocabulary
from lm_eval_kprobe.data.ordering import hash_order, listing, round_robin, unique_ids
from lm_eval_kprobe.data.own_facts import read_facts
from lm_eval_kprobe.data.prompt_sets import PromptSet, read_prompts
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Floats, Pll, PruningRule
from lm_eval_kprobe.options import FileOptions, HowMany, expecting, first
from lm_eval_kprobe.probes.base import Fit, Item, Probe
from lm_eval_kprobe.probes.candidates import Candidates, CandidateSource, logp
from lm_eval_kprobe.probes.facts.asking import Asker, FactQuery, Scoring
from lm_eval_kprobe.stats.metrics import Outcome
from lm_eval_kprobe.stats.standard import is_cued

_Relations = Annotated[
    tuple[str, ...],
    Field(min_length=1),
    expecting('a list such as ["P19"]'),
    # Neither order nor repeats change what is asked, so they must not change the signature.
    AfterValidator(lambda names: tuple(sorted(set(names)))),
]

ReadPublished = Callable[[Collection[str] | None], list[Relation]]


class RelationOptions(FileOptions):
    """The options that choose facts, prompts and relations."""

    facts: Path | None = None
    prompts: Path | None = None
    relations: _Relations | None = None
    test_facts: HowMany = "all"
    pll: Pll = "original"

    def asker(self) -> Asker:
        """Return the `Asker` that scores candidates. By default it scores whole statements."""
        return Asker("statement", self.pll, capitalise=True)

    def vocabulary(self, inputs: Inputs) -> tuple[str, ...] | None:
        """Return a candidate vocabulary for all relations, or None if each uses its own objects."""
        return None


class LamaOptions(RelationOptions):
    """The options that also choose the candidates, and how they are scored."""

    answers: CandidateSource = "typed"
    scoring: Scoring = "cloze"

    def asker(self) -> Asker:
        """Return the scorer of candidate answers, set up from `scoring`, `pll` and `scorer`."""
        return Asker(self.scoring, self.pll, prunes=self.prunes)

    def vocabulary(self, inputs: Inputs) -> tuple[str, ...] | None:
        return read_common_vocabulary(inputs) if self.answers == "vocab" else None


class Coverage(Fit):
    """How many of a relation's answers the model can read."""

    candidates: int = 0
    candidates_dropped: int = 0


class RelationProtocol(NamedTuple):
    """How the tested facts of one relation are asked and judged."""

    prompts: Callable[[Item[Fact]], Sequence[Prompt]]
    """Gives a fact's prompts: the rows of its (prompt x candidate) table of scores."""
    pruning_rule: Callable[[int | None], PruningRule]
    """Given the gold's index, gives the rule that marks the scores which `judge` needs exact."""
    judge: Callable[[Item[Fact], Candidates, Floats], Outcome]


class FactProbe(Probe[Fact]):
    """Tests factual knowledge by ranking the candidate objects of each (subject, relation)."""

    batch_size = 512

    def __init__(
        self, relations: Sequence[Relation], options: RelationOptions, inputs: Inputs
    ) -> None:
        self._relations = {relation.name: relation for relation in relations}
        self._alias_counts = {r.name: sum(map(len, r.aliases.values())) for r in relations}
        self._asker, self._vocabulary = options.asker(), options.vocabulary(inputs)
        self.counts = inputs.counts()
        if self._vocabulary:
            self.needs = ("scores", "tokenizer")
        # Relations are scored one after the other, and with `vocab` all have the same words.
        self._candidates_among = Candidates.remembering_last()
        by_relation = (hash_order(as_items(r, r.test), lambda item: item.id) for r in relations)
        self.items = round_robin(first(items, options.test_facts) for items in by_relation)

    def part(self, item: Item[Fact]) -> str:
        return item.group

    def cost(self, item: Item[Fact], model: Model) -> int:
        return len(self._usable_for(model, item)) * self._name_count(item.record)

    def check(self, model: Model) -> None:
        if not any(self._usable_for(model, item) for item in self.items):
            raise KprobeError(
                "Every prompt has [Y] before [X], and a causal model reads only what stands before "
                'the answer. Put the subject first, or set the option scoring: "statement".'
            )

    @abstractmethod
    def _prompts(self, item: Item[Fact]) -> Sequence[Prompt]:
        """Return an item's prompts, before those that a model cannot use are filtered out."""

    def _usable(self, model: Model, prompts: Sequence[Prompt]) -> Sequence[Prompt]:
        """Leave out the prompts that this model cannot be asked, or would see as repeats."""
        return self._asker.usable(prompts, model.kind)

    def _usable_for(self, model: Model, item: Item[Fact]) -> Sequence[Prompt]:
        """Return the item's prompts without duplicates and those that hide the subject."""
        return self._usable(model, self._prompts(item))

    def _words(self, relation: str) -> tuple[str, ...]:
        """Return a relation's candidates: the common vocabulary if it is used, else its objects."""
        return self._vocabulary or self._relations[relation].objects

    def _name_count(self, fact: Fact) -> int:
        """Count the names that are scored for a fact: its candidates and their aliases."""
        aliases = self._relations[fact.relation].aliases
        if own := _own_candidates(fact):
            return sum(1 + len(aliases.get(word, ())) for word in own)
        return len(self._words(fact.relation)) + self._alias_counts[fact.relation]

    def _candidates(self, model: Model, relation: str, own: tuple[str, ...] = ()) -> Candidates:
        """Return a fact's `own` candidates if there are any, or else the relation's."""
        answers: CandidateSource = "vocab" if self._vocabulary and not own else "typed"
        words, known = own or self._words(relation), self._relations[relation].aliases
        aliases = tuple((word, known[word]) for word in words if word in known) if known else ()
        return self._candidates_among(model, words, answers, aliases)

    def _coverage(self, model: Model, name: str) -> dict[str, int]:
        """Count a relation's candidate answers that the tokenizer can spell, and the others."""
        relation = self._relations[name]
        wrong = {word for fact in relation.test for word in fact.wrong}
        own = tuple(sorted({*relation.objects, *wrong})) if wrong else ()
        candidates = self._candidates(model, name, own)
        return {"candidates": len(candidates.words), "candidates_dropped": candidates.dropped}

    def score(self, model: Model, items: Sequence[Item[Fact]], fit: Fit) -> list[Outcome]:
        return self.score_across_parts(model, items, {items[0].group: fit})

    def score_across_parts(
        self, model: Model, items: Sequence[Item[Fact]], fits: Mapping[str, Any]
    ) -> list[Outcome]:
        """Rank the candidate answers of facts from several relations, in shared batches."""
        relations = {item.group for item in items}
        protocols = {name: self._protocol(model, name, fits[name]) for name in relations}
        candidates_of = cache(partial(self._candidates, model))
        outcomes, queries = {}, {}
        for item in items:
            protocol = protocols[item.group]
            if not (prompts := protocol.prompts(item)):
                outcomes[item.id] = item.outcome(counts={"no_usable_prompt": 1})
                continue
            candidates = candidates_of(item.group, _own_candidates(item.record))
            if candidates.excuses(item.gold):
                outcomes[item.id] = item.outcome(counts=candidates.counts([item.gold]))
                continue
            gold = candidates.index.get(item.gold)
            pruning = protocol.pruning_rule(gold)
            queries[item.id] = FactQuery(item.record.subject, prompts, candidates, gold, pruning)
        asked = [item for item in items if item.id in queries]
        tables = self._asker.tables(model, list(queries.values()))
        for item, (table, means) in zip(asked, tables, strict=True):
            candidates = queries[item.id].candidates
            outcome = protocols[item.group].judge(item, candidates, table)
            outcomes[item.id] = _with_logp(outcome, item.record, candidates, means)
        return [outcomes[item.id] for item in items]

    @abstractmethod
    def _protocol(self, model: Model, relation: str, fit: Any) -> RelationProtocol:
        """Return how to test a relation: its prompts, its rule for pruning, and how to grade."""


def _own_candidates(fact: Fact) -> tuple[str, ...]:
    """Return a fact's object and its listed wrong answers, sorted, or () if it lists none."""
    return tuple(sorted((fact.object, *fact.wrong))) if fact.wrong else ()


def accuracy_by_wording(gold: str, answers: Sequence[str | None]) -> tuple[float, list[str]]:
    """Return the share of `answers` that equal `gold`, and the answers with "" for None (a tie)."""
    return answers.count(gold) / len(answers), [answer or "" for answer in answers]


def _with_logp(outcome: Outcome, fact: Fact, candidates: Candidates, means: Floats) -> Outcome:
    """Add the true answer's `logp`, and `acc_uncued` if the subject does not contain the answer."""
    values = dict(outcome.values)
    if not is_cued(fact.subject, fact.object):
        values["acc_uncued"] = values["acc"]
    if fact.object in candidates.index:
        values |= logp(means[:, candidates.index[fact.object]])
    return replace(outcome, values=values)


def as_items(relation: Relation, facts: Sequence[Fact]) -> list[Item[Fact]]:
    """Turn facts into items, with ids of the form "relation/subject/object"."""
    ids = unique_ids(f"{fact.relation}/{fact.subject}/{fact.object}" for fact in facts)
    return [
        Item(
            name, fact.relation, relation.prompt_of(fact).question(fact.subject), fact.object, fact
        )
        for name, fact in zip(ids, facts, strict=True)
    ]


def load_relations(
    published: ReadPublished, inputs: Inputs, options: RelationOptions, seed: int | None = None
) -> list[Relation]:
    """Load the relations to test, with facts and prompts from the user's files or published.

    With `seed`, a user's facts that have no split column are halved into training and test.
    """
    relations, layout = options.relations, options.layout()
    own_prompts = None
    if options.prompts:
        own_layout = layout.for_prompts() if options.facts else layout
        own_prompts = read_prompts(options.prompts, inputs, own_layout)
    if not options.facts:
        if own_prompts is None:
            return published(relations)
        named = None if "" in own_prompts.relations() else own_prompts.relations()
        return [_with_own_prompts(found, own_prompts) for found in published(relations or named)]

    facts = read_facts(options.facts, inputs, seed, layout.for_facts() if own_prompts else layout)
    names = select_relations(facts, relations)
    unworded = [name for name in names if not all(fact.prompt for fact in facts[name].test)]
    if own_prompts is None:
        found = _published_prompts(published, unworded) if unworded else []
        prompted = [replace(facts[r.name], manual=r.manual, prompts=r.prompts) for r in found]
    else:
        if idle := sorted(set(own_prompts.relations()) - {"", *facts}):
            log.warning(
                "These relations have prompts but no facts, so their prompts are not used: %s.",
                listing(idle),
            )
        prompted = [_with_own_prompts(facts[name], own_prompts) for name in unworded]
    if worded := [name for name in names if name not in unworded]:
        log.info(
            "No prompt is needed, since each fact has its own question (relations: %s).",
            listing(worded),
        )
    return prompted + [replace(facts[name], prompts=()) for name in worded]


def _with_own_prompts(relation: Relation, prompt_set: PromptSet) -> Relation:
    """Return a relation with the user's prompts, of which the first is its manual prompt."""
    if not (prompts := prompt_set.of(relation.name)):
        raise KprobeError(
            f"No prompt is given for the relation {relation.name!r}; there are some for "
            f"{listing(prompt_set.relations())}. Add one, or leave it out with `relations`."
        )
    return replace(relation, manual=prompts[0], prompts=prompts)


def _published_prompts(published: ReadPublished, names: Collection[str]) -> list[Relation]:
    """Load the published relations `names`, or raise an error that asks for a prompts file."""
    try:
        return published(names)
    except UnknownRelationError as error:
        raise KprobeError(
            f"There is no published prompt for {listing(error.names)}. Give a file of prompts, "
            'such as "[X] was founded in [Y].", as `prompts`, or give each fact a sentence '
            "with a gap, or a question."
        ) from error
