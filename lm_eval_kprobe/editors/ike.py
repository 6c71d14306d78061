"""IKE (Zheng et al. 2023): the new facts behind demonstrations of how to use such facts."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.edits import EditRecord, read_authors_neighbours
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.cases import Cases
from lm_eval_kprobe.editors.context import PromptEditor, PromptOptions
from lm_eval_kprobe.editors.demonstrations import Demonstrator, drawn, eligible, shuffled
from lm_eval_kprobe.editors.retrieval import Embeddings
from lm_eval_kprobe.models.auxiliary import DEFAULT_ENCODER
from lm_eval_kprobe.options import Positive, expecting

_Part = Annotated[int, Field(ge=0)]


def _not_all_zero(ratio: tuple[int, int, int]) -> tuple[int, int, int]:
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


class Ike(PromptEditor):
    """Puts demonstrations from similar cases, and then the new fact, before each question."""

    options_type = IkeOptions

    def __init__(self, options: IkeOptions, cases: Cases, inputs: Inputs) -> None:
        pool, ratio = cases.demonstrable(options.ratio)
        needs_similarity = options.selection == "nearest" or options.order == "similarity"
        vectors = Embeddings(cases.records, options.encoder, inputs) if needs_similarity else None
        are_shared = options.selection == "shared"
        if are_shared:
            pool = shuffled(pool, f"{options.seed}/selection")

        def retrieve(record: EditRecord) -> Sequence[EditRecord]:
            if are_shared:
                others = eligible(record, pool)[: options.k]
            elif options.selection == "random":
                others = drawn(record, pool, options.k, f"{options.seed}/{record.id}/selection")
            else:
                others = eligible(record, pool)
            return vectors.nearest_first(record, others) if vectors else others

        self._demonstrator = Demonstrator(
            retrieve,
            options.k,
            ratio,
            options.seed,
            shuffle=options.order == "random",
            are_shared=are_shared,
        )
        super().__init__(options, cases, inputs)


class AuthorsIke(PromptEditor):
    """IKE as in its authors' code: their neighbours, and a last copy of the tested fact itself."""

    options_type = DemonstrationOptions

    def __init__(self, options: DemonstrationOptions, cases: Cases, inputs: Inputs) -> None:
        neighbours = read_authors_neighbours(inputs)
        usable, ratio = cases.demonstrable(options.ratio)
        pool = {record.id: record for record in usable}
        wanted = [i for record in cases.tested for i in neighbours.get(record.id, [""])]
        if not all(i in pool for i in wanted):
            log.warning(
                "The edits lack some of the authors' demonstrations, so this is not the paper's "
                "protocol. It needs the whole CounterFact file."
            )

        def retrieve(record: EditRecord) -> Sequence[EditRecord]:
            return eligible(record, (pool[i] for i in neighbours.get(record.id, ()) if i in pool))

        self._demonstrator = Demonstrator(
            retrieve, options.k, ratio, options.seed, copy_tested_fact=True
        )
        super().__init__(options, cases, inputs)
