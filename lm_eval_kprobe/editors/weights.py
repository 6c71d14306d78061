"""What the editors that change weights share."""

import weakref
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Annotated

from more_itertools import chunked
from pydantic import AfterValidator, Field
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from lm_eval_kprobe.editors.base import Edit, Editor, NewFact
from lm_eval_kprobe.editors.projection import Projection, find_projection, layer_number
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.models.local.weights import Weights
from lm_eval_kprobe.options import expecting

Layer = Annotated[
    Annotated[int, Field(ge=0, strict=True)] | Annotated[str, Field(pattern=r"^(100|\d\d?)%$")],
    expecting('a layer\'s number, counted from 0, or a share of the depth such as "25%"'),
]

EDITS_PER_PASS = 16


def _first_and_last(layers: tuple[int | str, ...]) -> tuple[int | str, ...]:
    """Reduce a list of consecutive layers to its first and its last."""
    start = layers[0]
    is_run = isinstance(start, int) and layers == tuple(range(start, start + len(layers)))
    if len(layers) > 2 and not is_run:
        raise ValueError
    return layers[0], layers[-1]


Layers = Annotated[
    tuple[Layer, ...],
    Field(min_length=1),
    AfterValidator(_first_and_last),
    expecting('the first and the last of consecutive layers, such as [2, 4] or ["17%", "33%"]'),
]


def layer_range(module: PreTrainedModel, layers: Sequence[int | str]) -> range:
    """Return the numbers of the layers from the first of `layers` to the last."""
    first, last = sorted(layer_number(module, place) for place in layers)
    return range(first, last + 1)


class WeightEditor(Editor):
    """Writes each batch of facts into some matrices, on top of the batches before it."""

    needs = ("weights",)
    learns_one_by_one = False
    """Set if the method has no way to learn several facts at once."""
    # A weak reference, so that the editor keeps no model in memory.
    _prepared_for: weakref.ref[PreTrainedModel] | None = None

    @abstractmethod
    def edited_weights(
        self, weights: Weights, projections: Sequence[Projection], facts: Sequence[NewFact]
    ) -> list[Tensor]:
        """Return a matrix for each projection, under which the facts hold. Change nothing."""

    def projections(self, module: PreTrainedModel) -> list[Projection]:
        """Return the matrices that the editor changes."""
        return [find_projection(module, self.options.layer)]

    def prepare(self, weights: Weights, projections: Sequence[Projection]) -> None:
        """Measure what the editor needs of the unedited model. It is called once for each model."""

    def check(self, model: Model) -> None:
        """Refuse a model that lacks the matrices to be edited."""
        self.projections(model.weights.module)
        self._prepared_for = None  # a run begins, and the weights may have changed since the last

    @contextmanager
    def apply(self, model: Model, edit: Edit) -> Iterator[EditedModel]:
        weights = model.weights
        projections = self.projections(weights.module)
        if not (self._prepared_for and self._prepared_for() is weights.module):
            with weights.fixed_output_layer():
                self.prepare(weights, projections)
            self._prepared_for = weakref.ref(weights.module)
        batches = list(chunked(edit.facts, 1 if self.learns_one_by_one else edit.at_once))
        with ExitStack() as held:
            for facts in tqdm(batches, "Editing", leave=False, disable=len(batches) < 2):
                with weights.fixed_output_layer():
                    matrices = self.edited_weights(weights, projections, facts)
                held.close()  # or a long sequence would keep every matrix on the way
                for projection, matrix in zip(projections, matrices, strict=True):
                    held.enter_context(projection.holding(matrix))
            layers = sorted({projection.layer for projection in projections})
            details = {"layers": layers} if layers[1:] else {"layer": layers[0]}
            yield EditedModel(model, details=details)
