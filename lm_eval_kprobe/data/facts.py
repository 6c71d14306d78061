"""Record types for relational facts and their prompts."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.ordering import grouped


class UnknownRelationError(KprobeError):
    def __init__(self, unknown: Sequence[str], available: Sequence[str]) -> None:
        super().__init__(
            f"The data has no relation {', '.join(unknown)}; it has {', '.join(available)}. "
            'To choose relations for some tasks only, write {"kprobe_lama": {"relations": [...]}}.'
        )
        self.names = unknown


@dataclass(frozen=True)
class Fact:
    relation: str
    subject: str
    object: str


@dataclass(frozen=True)
class Prompt:
    """A sentence with [X] for the subject and [Y] for the object."""

    text: str

    @property
    def subject_first(self) -> bool:
        return self.text.index("[X]") < self.text.index("[Y]")

    def around_object(self, subject: str) -> tuple[str, str]:
        """Return the text before and after the object. The subject is never searched for slots."""
        before, _, after = self.text.partition("[Y]")
        return before.replace("[X]", subject), after.replace("[X]", subject)

    def question(self, subject: str) -> str:
        return "___".join(self.around_object(subject))


@dataclass(frozen=True)
class Relation:
    name: str
    manual: Prompt
    test: tuple[Fact, ...]
    prompts: tuple[Prompt, ...] = ()
    train: tuple[Fact, ...] = ()
    answer_list: tuple[str, ...] = ()

    @cached_property
    def objects(self) -> tuple[str, ...]:
        """The typed candidates: the data's own answer list, or else every test object."""
        return self.answer_list or tuple(sorted({fact.object for fact in self.test}))

    @cached_property
    def commonest_object(self) -> str:
        return Counter(sorted(fact.object for fact in self.test)).most_common(1)[0][0]

    @cached_property
    def true_objects(self) -> dict[str, set[str]]:
        """Each test subject's objects."""
        by_subject = grouped(self.test, lambda fact: fact.subject)
        return {subject: {fact.object for fact in facts} for subject, facts in by_subject.items()}


def with_both_slots(text: str) -> str:
    if text.count("[X]") != 1 or text.count("[Y]") != 1:
        raise ValueError("should hold [X] for the subject and [Y] for the object, once each")
    return text


def select_relations(available: Iterable[str], wanted: Collection[str] | None) -> list[str]:
    """Return the wanted relations in the data's own order."""
    names = list(available)
    if wanted is None:
        return names
    if unknown := sorted(set(wanted) - set(names)):
        raise UnknownRelationError(unknown, names)
    return [name for name in names if name in wanted]
