"""Copy, update and retain demonstrations (Zheng et al. 2023)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, TypeVar, get_args

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.data.edits import EditRecord
from lm_eval_kprobe.data.ordering import hash_order

T = TypeVar("T")
# Just above CounterFact's own pool, whose stored runs were drawn by a shuffle.
_LARGEST_SHUFFLED_POOL = 20_000

Kind = Literal["copy", "update", "retain"]
Ratio = tuple[int, int, int]
Retrieve = Callable[[EditRecord], Sequence[EditRecord]]
"""From a tested record to the records for its demonstrations, the most similar first."""


@dataclass(frozen=True)
class NewFact:
    """A prompt, and the answer that an edit teaches for it."""

    prompt: str
    answer: str
    subject: tuple[int, int] | None = None
    """The characters of the prompt that name the subject, for an editor that needs them."""

    @staticmethod
    def of(record: EditRecord) -> "NewFact":
        """Return the fact that a record's edit teaches."""
        return NewFact(record.prompt, record.new, record.subject_span)


@dataclass(frozen=True)
class Demonstration:
    """A new fact with a question and its answer, which shows how to use such facts."""

    kind: Kind
    fact: NewFact
    prompt: str
    answer: str
    record_id: str
    rank: int
    """Its place by similarity. When the prompt is too long, the highest ranks go first."""


@dataclass(frozen=True)
class Demonstrator:
    """Chooses a case's demonstrations from the seed and the case alone."""

    retrieve: Retrieve
    k: int
    ratio: Ratio
    seed: int
    shuffle: bool = False
    copy_tested_fact: bool = False
    are_shared: bool = False
    """If so, cases that retrieve the same records also get the same demonstrations of them."""

    def demonstrations(self, record: EditRecord) -> list[Demonstration]:
        """Return them in the order of the prompt."""
        sources = self.retrieve(record)[: self.k]
        salt = str(self.seed) if self.are_shared else f"{self.seed}/{record.id}"
        kinds = shuffled(apportion(len(sources), self.ratio), f"{salt}/kinds")
        chosen = [
            _make_demonstration(source, kind, rank, f"{salt}/{source.id}")
            for rank, (source, kind) in enumerate(zip(sources, kinds, strict=True))
        ]
        ordered = shuffled(chosen, f"{salt}/order") if self.shuffle else chosen[::-1]
        if self.copy_tested_fact:
            ordered.append(_make_demonstration(record, "copy", -1, salt))
        return ordered


def apportion(count: int, ratio: Ratio) -> list[Kind]:
    """Share `count` among the kinds by largest remainder. A tie goes to the earlier kind."""
    quotas = [Fraction(count * part, sum(ratio)) for part in ratio]
    by_remainder = sorted(range(len(ratio)), key=lambda place: -(quotas[place] % 1))
    rounded_up = by_remainder[: count - sum(map(int, quotas))]
    return [
        kind
        for place, kind in enumerate(get_args(Kind))
        for _ in range(int(quotas[place]) + (place in rounded_up))
    ]


def eligible(record: EditRecord, pool: Iterable[EditRecord]) -> list[EditRecord]:
    """Return the pool's records that do not give away this record's answer."""
    return [
        other
        for other in pool
        if (other.subject, other.relation) != (record.subject, record.relation)
    ]


def drawn(record: EditRecord, pool: Sequence[EditRecord], k: int, salt: str) -> list[EditRecord]:
    """Draw k eligible records at random, at a cost that is bounded however large the pool."""
    if len(pool) > _LARGEST_SHUFFLED_POOL:
        places = (int(digest([salt, draw]), 16) % len(pool) for draw in range(2 * k))
        chosen = eligible(record, (pool[place] for place in dict.fromkeys(places)))
        if len(chosen) >= k:
            return chosen[:k]
    return shuffled(eligible(record, pool), salt)[:k]


def shuffled(items: Iterable[T], salt: str) -> list[T]:
    """Shuffle by hashing, which unlike `random` is promised to stay the same in every Python."""
    return [item for _, item in hash_order(enumerate(items), lambda pair: f"{salt}/{pair[0]}")]


def _make_demonstration(source: EditRecord, kind: Kind, rank: int, salt: str) -> Demonstration:
    """Pick one of a record's questions that suits the kind of demonstration."""
    choices = {
        "copy": [(source.prompt, source.new)],
        "update": [(paraphrase, source.new) for paraphrase in source.paraphrases],
        "retain": [(neighbour.prompt, neighbour.answer) for neighbour in source.neighbours],
    }[kind]
    fact = NewFact(source.prompt, source.new)
    return Demonstration(kind, fact, *shuffled(choices, salt)[0], source.id, rank)
