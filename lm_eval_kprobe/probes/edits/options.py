"""The options of the in-context editors, and the editors that they describe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from lm_eval_kprobe.common import shipped_folder
from lm_eval_kprobe.data.edits import EditRecord
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.templates import Template
from lm_eval_kprobe.editors.base import ContextEditor
from lm_eval_kprobe.editors.demonstrations import Demonstrator, eligible, shuffled
from lm_eval_kprobe.editors.retrieval import Embeddings
from lm_eval_kprobe.models.auxiliary import DEFAULT_ENCODER
from lm_eval_kprobe.probes.base import Options, Positive, expecting

_Part = Annotated[int, Field(ge=0)]


def _not_all_zero(ratio: tuple[int, int, int]) -> tuple[int, int, int]:
    if not any(ratio):
        raise ValueError
    return ratio


class PromptOptions(Options):
    template: Path | None = None


class DemonstrationOptions(PromptOptions):
    k: Positive = 32
    ratio: Annotated[
        tuple[_Part, _Part, _Part],
        AfterValidator(_not_all_zero),
        expecting("whole numbers for [copy, update, retain], such as [1, 3, 4]"),
    ] = (1, 3, 4)
    seed: int = 0


class IkeOptions(DemonstrationOptions):
    selection: Literal["nearest", "random"] = "nearest"
    order: Literal["similarity", "random"] = "similarity"
    encoder: str = DEFAULT_ENCODER


def context_editor(
    options: PromptOptions, inputs: Inputs, demonstrator: Demonstrator | None = None
) -> ContextEditor:
    file = inputs.open(
        "template", options.template or shipped_folder("templates") / "editing.jinja"
    )
    return ContextEditor(Template(file.text, file.name), demonstrator)


def ike_editor(
    options: IkeOptions, inputs: Inputs, records: Sequence[EditRecord], pool: Sequence[EditRecord]
) -> ContextEditor:
    """Build IKE. `records` are all that may be tested or shown, `pool` those that may be shown."""
    needs_similarity = options.selection == "nearest" or options.order == "similarity"
    embeddings = Embeddings(records, options.encoder, inputs) if needs_similarity else None

    def retrieve(record: EditRecord) -> Sequence[EditRecord]:
        others = eligible(record, pool)
        if options.selection == "random":
            others = shuffled(others, f"{options.seed}/{record.id}/selection")[: options.k]
        return embeddings.nearest_first(record, others) if embeddings else others

    demonstrator = Demonstrator(
        retrieve, options.k, options.ratio, options.seed, shuffle=options.order == "random"
    )
    return context_editor(options, inputs, demonstrator)
