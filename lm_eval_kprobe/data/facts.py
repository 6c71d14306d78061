"""Record types for relational facts and their prompts."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from more_itertools import map_reduce

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.ordering import listing


class UnknownRelationError(KprobeError):
    """Relations were asked for that the data does not have."""

    def __init__(self, unknown: Sequence[str], available: Sequence[str]) -> None:
        super().__init__(
            f"The data has no relation {listing(unknown)}; it has {listing(available)}. "
            'To choose relations for some tasks only, write {"kprobe_lama": {"relations": [...]}}.'
        )
        self.names = unknown


@dataclass(frozen=True, slots=True)
class Prompt:
    """A sentence with [Y] for the object, and [X] for the subject unless it is one fact's own."""

    text: str

    @property
    def subject_first(self) -> bool:
        """Whether [X] precedes [Y] or, in a prompt without [X], any text precedes [Y]."""
        before, _, after = self.text.partition("[Y]")
        return "[X]" in before or (bool(before.strip()) and "[X]" not in after)

    def around_object(self, subject: str) -> tuple[str, str]:
        """Return the text before and after the object, with the subject filled in."""
        before, _, after = self.text.partition("[Y]")
        return before.replace("[X]", subject), after.replace("[X]", subject)

    def question(self, subject: str) -> str:
        """Return the sentence with the subject filled in, and "___" in place of the object."""
        return "___".join(self.around_object(subject))


@dataclass(frozen=True, slots=True)
class Fact:
    """A subject and its true object under a relation."""

    relation: str
    subject: str
    object: str
    prompt: Prompt | None = None
    """Its own sentence, in place of the relation's prompt."""
    wrong: tuple[str, ...] = ()
    """Its own wrong answers, in place of the relation's other objects."""


@dataclass(frozen=True)
class Relation:
    """A relation's facts, with its prompts and its candidate answers."""

    name: str
    manual: Prompt
    test: tuple[Fact, ...]
    prompts: tuple[Prompt, ...] = ()
    train: tuple[Fact, ...] = ()
    answer_list: tuple[str, ...] = ()
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The other names of each object that has any."""
    untested: tuple[Fact, ...] = ()
    """The facts of other splits whose objects count as true."""

    @cached_property
    def objects(self) -> tuple[str, ...]:
        """The candidate answers: the data's own answer list, or else every test object."""
        return self.answer_list or tuple(sorted({fact.object for fact in self.test}))

    @cached_property
    def commonest_object(self) -> str:
        return Counter(sorted(fact.object for fact in self.test)).most_common(1)[0][0]

    def true_objects(self, fact: Fact) -> set[str]:
        """Return every object, of any split, that answers the question of a tested fact."""
        return self._objects_by_subject_and_prompt[fact.subject, fact.prompt]

    @cached_property
    def _objects_by_subject_and_prompt(self) -> dict[tuple[str, Prompt | None], set[str]]:
        asked = map_reduce((*self.test, *self.untested), lambda fact: (fact.subject, fact.prompt))
        return {question: {fact.object for fact in facts} for question, facts in asked.items()}

    def prompt_of(self, fact: Fact) -> Prompt:
        """Return the fact's own prompt if it has one, or else the relation's manual prompt."""
        return fact.prompt or self.manual


def with_both_slots(text: str) -> str:
    """Return a prompt's text, or refuse it unless it has one [X] and one [Y]."""
    if text.count("[X]") != 1 or text.count("[Y]") != 1:
        raise ValueError("should hold [X] for the subject and [Y] for the object, once each")
    return text


def select_relations(available: Iterable[str], wanted: Collection[str] | None) -> list[str]:
    """Return the `wanted` relations (all if None) in `available`'s order. Raise if unknown."""
    names = list(available)
    if wanted is None:
        return names
    wanted = set(wanted)
    if unknown := sorted(wanted - set(names)):
        raise UnknownRelationError(unknown, names)
    return [name for name in names if name in wanted]
