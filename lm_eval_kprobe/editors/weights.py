"""What the editors that change weights share."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated

from pydantic import Field
from torch import Tensor

from lm_eval_kprobe.editors.base import Edit, Editor
from lm_eval_kprobe.editors.demonstrations import NewFact
from lm_eval_kprobe.editors.projection import Projection, find_projection
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.models.local.weights import Weights
from lm_eval_kprobe.options import expecting

Layer = Annotated[
    Annotated[int, Field(ge=0, strict=True)] | Annotated[str, Field(pattern=r"^(100|\d\d?)%$")],
    expecting('a layer\'s number, counted from 0, or a share of the depth such as "25%"'),
]


class WeightEditor(Editor):
    """Writes each fact into the MLP output projection of the option `layer`, on top of the last."""

    needs = ("weights",)

    @abstractmethod
    def edited_weight(self, weights: Weights, projection: Projection, fact: NewFact) -> Tensor:
        """Return a matrix under which the fact holds, and change nothing."""

    def prepare(self, weights: Weights, projection: Projection) -> None:
        """Look at the model as it is before any edit."""

    def check(self, model: Model) -> None:
        find_projection(model.weights.module, self.options.layer)

    @contextmanager
    def apply(self, model: Model, edit: Edit) -> Iterator[EditedModel]:
        weights = model.weights
        projection = find_projection(weights.module, self.options.layer)
        with ExitStack() as edits:
            self.prepare(weights, projection)
            for fact in edit.facts:
                matrix = self.edited_weight(weights, projection, fact)
                edits.enter_context(projection.holding(matrix))
            yield EditedModel(model, details={"layer": projection.layer})
