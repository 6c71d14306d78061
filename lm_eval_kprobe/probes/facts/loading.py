"""Assembles a task's relations from its own data and the user's files."""

from collections.abc import Callable, Collection
from dataclasses import replace

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.facts import Prompt, Relation, UnknownRelationError, select_relations
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import listing
from lm_eval_kprobe.data.own_facts import read_facts
from lm_eval_kprobe.data.prompt_sets import PromptSet, read_prompts
from lm_eval_kprobe.probes.facts.base import RelationOptions

ReadPublished = Callable[[Collection[str] | None], list[Relation]]
# It stands in the results file where a relation's prompt would, and is never asked.
_OWN_WORDS = Prompt("(each fact's own sentence on [X] and [Y])")


def load_relations(
    published: ReadPublished,
    inputs: Inputs,
    options: RelationOptions,
    seed: int | None = None,
) -> list[Relation]:
    """`seed` divides facts that name no split, for probes that need some to fit on."""
    relations, layout = options.relations, options.layout()
    own_prompts = None
    if options.prompts:
        own_layout = layout.for_prompts() if options.facts else layout
        own_prompts = read_prompts(options.prompts, inputs, own_layout)
    if not options.facts:
        if own_prompts is None:
            return published(relations)
        named = None if "" in own_prompts.relations() else own_prompts.relations()
        found = published(relations or named)
        prompts = {r.name: _own_prompts(r.name, own_prompts) for r in found}
        return [replace(r, manual=prompts[r.name][0], prompts=prompts[r.name][1]) for r in found]

    facts = read_facts(options.facts, inputs, seed, layout.for_facts() if own_prompts else layout)
    names = select_relations(facts, relations)
    unworded = [name for name in names if not all(fact.prompt for fact in facts[name].test)]
    if own_prompts is None:
        found = _published_prompts(published, unworded) if unworded else []
        prompts = {r.name: (r.manual, r.prompts) for r in found}
    else:
        if idle := sorted(set(own_prompts.relations()) - {"", *facts}):
            log.warning("Prompts for relations without facts are unused: %s.", listing(idle))
        prompts = {name: _own_prompts(name, own_prompts) for name in unworded}
    if worded := [name for name in names if name not in prompts]:
        log.info("The facts of %s are asked in their own words.", listing(worded))
        prompts |= dict.fromkeys(worded, (_OWN_WORDS, ()))
    return [
        Relation(
            *(name, manual, facts[name].test, all_prompts, facts[name].train),
            answer_list=facts[name].answers,
            aliases=facts[name].aliases,
            untested=facts[name].untested,
        )
        for name, (manual, all_prompts) in prompts.items()
    ]


def _own_prompts(relation: str, prompt_set: PromptSet) -> tuple[Prompt, tuple[Prompt, ...]]:
    """Return a relation's manual prompt, and all its prompts."""
    if not (prompts := prompt_set.of(relation)):
        raise KprobeError(
            f"No prompt is given for the relation {relation!r}; there are some for "
            f"{listing(prompt_set.relations())}. Add one, or leave it out with `relations`."
        )
    return prompts[0], prompts


def _published_prompts(published: ReadPublished, names: Collection[str]) -> list[Relation]:
    try:
        return published(names)
    except UnknownRelationError as error:
        raise KprobeError(
            f"There is no published prompt for {listing(error.names)}. Give a file of prompts, "
            'such as "[X] was founded in [Y].", as `prompts`, or give each fact a sentence '
            "with a gap, or a question."
        ) from error
