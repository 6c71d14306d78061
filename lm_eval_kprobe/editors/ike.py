"""IKE (Zheng et al. 2023): the new facts behind demonstrations of how to use such facts."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Annotated, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from lm_eval_kprobe.common import digest, log
from lm_eval_kprobe.data.cache import cached
from lm_eval_kprobe.data.edits import EditRecord, read_authors_neighbours
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.base import Edit, NewFact
from lm_eval_kprobe.editors.cases import Cases, Ratio, shuffled
from lm_eval_kprobe.editors.context import Demonstration, Kind, PromptEditor, PromptOptions
from lm_eval_kprobe.models.auxiliary import DEFAULT_ENCODER, load_encoder
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.options import Positive, expecting

# Just above CounterFact's own pool, whose stored runs were drawn by a shuffle.
_LARGEST_SHUFFLED_POOL = 20_000
_Part = Annotated[int, Field(ge=0)]


def _not_all_zero(ratio: Ratio) -> Ratio:
    """Return the ratio unchanged, or raise ValueError if all its parts are 0."""
    if not any(ratio):
        raise ValueError
    return ratio


class DemonstrationOptions(PromptOptions):
    k: Positive = 32
    ratio: Annotated[
        tuple[_Part, _Part, _Part],
        AfterValidator(_not_all_zero),
        expecting("whole numbers for [copy, update, retain], such as [1, 3, 4]"),
    ] = (1, 3, 4)
    seed: int = 0


class IkeOptions(DemonstrationOptions):
    """How IKE chooses and orders its demonstrations."""

    selection: Literal["nearest", "random", "shared"] = "nearest"
    order: Literal["similarity", "random"] = "similarity"
    encoder: str = DEFAULT_ENCODER


class DemonstratingEditor(PromptEditor):
    """Edits in context: puts worked examples, and then the new facts, before each question."""

    shows_demonstrations = True

    def __init__(self, options: DemonstrationOptions, cases: Cases, inputs: Inputs) -> None:
        self._pool, self._ratio = cases.demonstrable(options.ratio)
        super().__init__(options, cases, inputs)

    @abstractmethod
    def demonstrations(self, record: EditRecord) -> list[Demonstration]:
        """Return a case's in-context examples, in prompt order. The choice is deterministic."""

    @contextmanager
    def apply(self, model: Model, edit: Edit) -> Iterator[EditedModel]:
        offered = self.demonstrations(edit.record)
        edited, kept = self._with_context(model, edit, offered)
        edited.counts |= {
            "demonstrations_dropped": len(offered) - len(kept),
            "prompts_shortened": int(len(kept) < len(offered)),
            "demonstrations_missing": self.options.k - sum(d.rank >= 0 for d in offered),
        }
        edited.details["demonstrations"] = [f"{d.kind} {d.record_id}" for d in kept]
        yield edited

    def _demonstrate_first_k(self, ranked: Sequence[EditRecord], salt: str) -> list[Demonstration]:
        """Turn the first k records into in-context examples, mixing the kinds as `ratio` says."""
        sources = ranked[: self.options.k]
        kinds = shuffled(apportion(len(sources), self._ratio), f"{salt}/kinds")
        return [
            _make_demonstration(source, kind, rank, f"{salt}/{source.id}")
            for rank, (source, kind) in enumerate(zip(sources, kinds, strict=True))
        ]


class Ike(DemonstratingEditor):
    """In-context editing (IKE), with examples that are the most similar, random, or fixed."""

    options_type = IkeOptions

    def __init__(self, options: IkeOptions, cases: Cases, inputs: Inputs) -> None:
        super().__init__(options, cases, inputs)
        self._embeddings = None
        if options.selection == "nearest" or options.order == "similarity":
            self._embeddings = Embeddings(cases.records, options.encoder, inputs)
        if options.selection == "shared":
            self._pool = shuffled(self._pool, f"{options.seed}/selection")

    def demonstrations(self, record: EditRecord) -> list[Demonstration]:
        options, salt = self.options, f"{self.options.seed}/{record.id}"
        if options.selection == "shared":  # cases that get the same records also get the same kinds
            sources, salt = eligible(record, self._pool)[: options.k], str(options.seed)
        elif options.selection == "random":
            sources = drawn(record, self._pool, options.k, f"{salt}/selection")
        else:
            sources = eligible(record, self._pool)
        if self._embeddings:
            sources = self._embeddings.nearest_first(record, sources)
        chosen = self._demonstrate_first_k(sources, salt)
        return shuffled(chosen, f"{salt}/order") if options.order == "random" else chosen[::-1]


class AuthorsIke(DemonstratingEditor):
    """IKE as in its paper's code: with the in-context examples that its authors published."""

    options_type = DemonstrationOptions

    def __init__(self, options: DemonstrationOptions, cases: Cases, inputs: Inputs) -> None:
        self._neighbours = read_authors_neighbours(inputs)
        super().__init__(options, cases, inputs)
        self._by_id = {record.id: record for record in self._pool}
        wanted = {i for record in cases.tested for i in self._neighbours.get(record.id, [""])}
        if not wanted <= self._by_id.keys():
            log.warning(
                "The edits lack some of the authors' demonstrations, so this is not the paper's "
                "protocol. It needs the whole CounterFact file."
            )

    def demonstrations(self, record: EditRecord) -> list[Demonstration]:
        """Return the examples that IKE's authors used for this case, then the tested fact."""
        listed = (self._by_id[i] for i in self._neighbours.get(record.id, ()) if i in self._by_id)
        salt = f"{self.options.seed}/{record.id}"
        chosen = self._demonstrate_first_k(eligible(record, listed), salt)
        return [*reversed(chosen), _make_demonstration(record, "copy", -1, salt)]


class Embeddings:
    """The sentence embeddings of edit records, by which IKE finds similar cases.

    All records are embedded together, so a vector does not depend on which ones are tested.
    """

    def __init__(self, records: Sequence[EditRecord], encoder: str, inputs: Inputs) -> None:
        helper = load_encoder(encoder)
        inputs.record("encoder", helper.weights_hash)
        texts = [f"{record.prompt} {record.old} {record.new}" for record in records]

        def embed_records() -> NDArray[np.float32]:
            log.info("Embedding %d records with %s. This is done once.", len(texts), encoder)
            vectors: NDArray[np.float32] = helper.model.encode(
                texts, batch_size=128, normalize_embeddings=True, show_progress_bar=True
            )
            return vectors

        self._vectors = cached("embeddings", [helper.weights_hash, texts], embed_records)
        self._row = {record.id: row for row, record in enumerate(records)}

    def nearest_first(self, record: EditRecord, others: Sequence[EditRecord]) -> list[EditRecord]:
        """Return `others` sorted by their embeddings' cosine with `record`'s, highest first."""
        rows, own = [self._row[other.id] for other in others], self._vectors[self._row[record.id]]
        # Picking rows copies them, which pays only for a few.
        is_few = 4 * len(rows) < len(self._vectors)
        cosines = self._vectors[rows] @ own if is_few else (self._vectors @ own)[rows]
        return [others[place] for place in np.argsort(-cosines, kind="stable")]


def apportion(count: int, ratio: Ratio) -> list[Kind]:
    """List the kinds of `count` demonstrations, in the ratio of copy, update and retain.

    They are rounded by largest remainder, and a tie goes to the earlier kind.
    """
    quotas = [Fraction(count * part, sum(ratio)) for part in ratio]
    by_remainder = sorted(range(len(ratio)), key=lambda place: -(quotas[place] % 1))
    rounded_up = by_remainder[: count - sum(map(int, quotas))]
    return [
        kind
        for place, kind in enumerate(get_args(Kind))
        for _ in range(int(quotas[place]) + (place in rounded_up))
    ]


def eligible(record: EditRecord, pool: Iterable[EditRecord]) -> list[EditRecord]:
    """Return the pool without the records that share both subject and relation with `record`."""
    return [
        other
        for other in pool
        if (other.subject, other.relation) != (record.subject, record.relation)
    ]


def drawn(record: EditRecord, pool: Sequence[EditRecord], k: int, salt: str) -> list[EditRecord]:
    """Draw up to k pool records, seeded by `salt`, none with `record`'s subject and relation."""
    if len(pool) > _LARGEST_SHUFFLED_POOL:
        places = (int(digest([salt, draw]), 16) % len(pool) for draw in range(2 * k))
        chosen = eligible(record, (pool[place] for place in dict.fromkeys(places)))
        if len(chosen) >= k:
            return chosen[:k]
    return shuffled(eligible(record, pool), salt)[:k]


def _make_demonstration(source: EditRecord, kind: Kind, rank: int, salt: str) -> Demonstration:
    """Build a demonstration from a record's new fact and one question of the given kind."""
    choices = {
        "copy": [(source.prompt, source.new)],
        "update": [(paraphrase, source.new) for paraphrase in source.paraphrases],
        "retain": [(neighbour.prompt, neighbour.answer) for neighbour in source.neighbours],
    }[kind]
    fact = NewFact(source.prompt, source.new)
    return Demonstration(kind, fact, *shuffled(choices, salt)[0], source.id, rank)
