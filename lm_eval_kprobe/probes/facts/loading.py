"""Assembles a task's relations from its own data and the user's files."""

from collections.abc import Callable, Collection
from dataclasses import replace

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.facts import Prompt, Relation, UnknownRelationError, select_relations
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.own_facts import read_facts
from lm_eval_kprobe.data.prompt_sets import PromptSet, read_prompts
from lm_eval_kprobe.probes.facts.base import RelationOptions

ReadPublished = Callable[[Collection[str] | None], list[Relation]]


def load_relations(
    published: ReadPublished,
    inputs: Inputs,
    options: RelationOptions,
    seed: int | None = None,
) -> list[Relation]:
    """`seed` divides facts that name no split, for probes that need some to fit on."""
    relations = options.relations
    own_prompts = read_prompts(options.prompts, inputs) if options.prompts else None
    if not options.facts:
        if own_prompts is None:
            return published(relations)
        named = None if "" in own_prompts.relations() else own_prompts.relations()
        found = published(relations or named)
        prompts = {r.name: _own_prompts(r.name, own_prompts) for r in found}
        return [replace(r, manual=prompts[r.name][0], prompts=prompts[r.name][1]) for r in found]

    facts = read_facts(options.facts, inputs, seed)
    names = select_relations(facts, relations)
    if own_prompts is None:
        prompts = {r.name: (r.manual, r.prompts) for r in _published_prompts(published, names)}
    else:
        if unused := sorted(set(own_prompts.relations()) - {"", *facts}):
            log.warning("Prompts for relations without facts are unused: %s.", ", ".join(unused))
        prompts = {name: _own_prompts(name, own_prompts) for name in names}
    return [
        Relation(
            name, manual, facts[name].test, all_prompts, facts[name].train, facts[name].answers
        )
        for name, (manual, all_prompts) in prompts.items()
    ]


def _own_prompts(relation: str, prompt_set: PromptSet) -> tuple[Prompt, tuple[Prompt, ...]]:
    """Return a relation's manual prompt, and all its prompts."""
    if not (prompts := prompt_set.of(relation)):
        raise KprobeError(
            f"No prompt is given for the relation {relation!r}; there are some for "
            f"{', '.join(prompt_set.relations())}. Add one, or leave it out with `relations`."
        )
    return prompts[0], prompts


def _published_prompts(published: ReadPublished, names: Collection[str]) -> list[Relation]:
    try:
        return published(names)
    except UnknownRelationError as error:
        raise KprobeError(
            f"There is no published prompt for {', '.join(error.names)}. Give a file of prompts, "
            'such as "[X] was founded in [Y].", as `prompts`.'
        ) from error
