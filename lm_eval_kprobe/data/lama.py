"""Readers for T-REx, its prompt sets, BEAR and the mini facts."""

import io
import tarfile
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from pydantic import BaseModel

from lm_eval_kprobe.data.columns import column
from lm_eval_kprobe.data.facts import Fact, Prompt, Relation, select_relations
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.prompt_sets import prompt_rows
from lm_eval_kprobe.data.sources import is_published
from lm_eval_kprobe.data.tables import RecordReader
from lm_eval_kprobe.data.text import VerbatimText

PublishedPrompts = Literal["manual", "mine", "paraphrase", "manual_paraphrase", "pararel"]
TrainingSet = Literal["autoprompt", "lpaqa"]

Names = Mapping[str, Sequence[str]]

# Shorter ones are codes such as "it" and "no", with which any reply might begin.
_SHORTEST_ALIAS = 3


class _FactRow(BaseModel):
    subject: VerbatimText = column("sub_label", "sub")
    object: VerbatimText = column("obj_label", "obj")


def read_trex(
    inputs: Inputs,
    relations: Collection[str] | None,
    prompt_sets: Sequence[PublishedPrompts] = (),
    training: TrainingSet | None = None,
) -> list[Relation]:
    """Read T-REx's relations, with the named sets of prompts and of training facts."""
    manual = {
        row.relation: Prompt(row.prompt)
        for row in prompt_rows(inputs.published("lama/LAMA_relations.jsonl"))
        if is_published(f"trex/{row.relation}/test.jsonl")
    }
    names = select_relations(manual, relations)
    train = _training_facts(inputs, names, training) if training else {}
    return [
        Relation(
            name,
            manual[name],
            test=_read_facts(inputs.published(f"trex/{name}/test.jsonl"), name),
            prompts=tuple(
                prompt
                for prompt_set in prompt_sets
                for prompt in _published_prompts(inputs, prompt_set, name, manual[name])
            ),
            train=train.get(name, ()),
        )
        for name in names
    ]


def read_bear(
    inputs: Inputs, relations: Collection[str] | None, *, all_templates: bool = False
) -> list[Relation]:
    """Read BEAR's relations, each with its list of answers and its first template, or all three."""
    metadata = inputs.published("bear/metadata_relations.json").json()
    return [
        Relation(
            name,
            Prompt(metadata[name]["templates"][0]),
            test=_read_facts(inputs.published(f"bear/{name}.jsonl"), name),
            prompts=tuple(map(Prompt, metadata[name]["templates"])) if all_templates else (),
            answer_list=tuple(metadata[name]["answer_space_labels"]),
        )
        for name in select_relations(metadata, relations)
    ]


def read_mini_facts(inputs: Inputs, relations: Collection[str] | None) -> list[Relation]:
    """Read the few relations that ship with the package."""
    entries = inputs.mini("facts.json").json()["relations"]

    def facts_of_split(name: str, split: str) -> tuple[Fact, ...]:
        subjects_by_object = entries[name][split].items()
        return tuple(Fact(name, sub, obj) for obj, subs in subjects_by_object for sub in subs)

    return [
        Relation(
            name,
            Prompt(entries[name]["prompts"][0]),
            test=facts_of_split(name, "test"),
            prompts=tuple(map(Prompt, entries[name]["prompts"])),
            train=facts_of_split(name, "train"),
        )
        for name in select_relations(entries, relations)
    ]


def read_common_vocabulary(inputs: Inputs) -> tuple[str, ...]:
    """Read LAMA's list of the words that all of its models have as one token."""
    return tuple(word for _, word in inputs.published("lama/common_vocab_cased.txt").lines())


def _read_facts(file: InputFile, relation: str) -> tuple[Fact, ...]:
    return tuple(Fact(relation, row.subject, row.object) for _, row in RecordReader(file, _FactRow))


def _published_prompts(
    inputs: Inputs, prompt_set: PublishedPrompts, relation: str, manual: Prompt
) -> list[Prompt]:
    """Read a relation's prompts from one published set. There are none if the set lacks it."""
    if prompt_set == "manual":
        return [manual]
    folder = "pararel" if prompt_set == "pararel" else f"lpaqa/prompt/{prompt_set}"
    path = f"{folder}/{relation}.{'txt' if prompt_set == 'manual_paraphrase' else 'jsonl'}"
    if not is_published(path):
        return []
    return [Prompt(row.prompt) for row in prompt_rows(inputs.published(path))]


def _training_facts(
    inputs: Inputs, relations: Sequence[str], training: TrainingSet
) -> dict[str, tuple[Fact, ...]]:
    """Read each relation's training facts from AutoPrompt's files or LPAQA's archive."""
    if training == "autoprompt":
        return {
            name: _read_facts(inputs.published(f"trex/{name}/train.jsonl"), name)
            for name in relations
        }
    members = {f"TREx_train/{name}.jsonl": name for name in relations}
    facts = {}
    content = inputs.published("lpaqa/TREx_train.tar.gz").content
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        for member in archive:
            if (name := members.get(member.name)) and (stream := archive.extractfile(member)):
                facts[name] = _read_facts(InputFile(member.name, stream.read(), "published"), name)
    return facts


def read_entity_names(inputs: Inputs) -> Names:
    """Map each name to all names of its entity. A shared name goes to the lowest Wikidata id."""
    rows = [line.split("\t") for _, line in inputs.published("aliases/trex-en.txt").lines()]
    rows.sort(key=lambda row: -int(row[0].removeprefix("Q")))
    return {name: names for _, *names in rows for name in names}


def aliases_among(candidates: Sequence[str], entity_names: Names) -> dict[str, tuple[str, ...]]:
    """Map each candidate to its aliases of 3 or more characters that no other candidate has."""
    uses = Counter(name for own in candidates for name in {own, *entity_names.get(own, ())})
    return {
        own: tuple(
            name
            for name in entity_names.get(own, ())
            if name != own and uses[name] == 1 and len(name) >= _SHORTEST_ALIAS
        )
        for own in candidates
    }
