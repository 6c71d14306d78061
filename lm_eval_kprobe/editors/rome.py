"""ROME (Meng et al. 2022): a rank-one update that maps the subject's key to a new value."""

from collections.abc import Sequence

from torch import Tensor

from lm_eval_kprobe.editors.base import NewFact
from lm_eval_kprobe.editors.moment import solve_moment
from lm_eval_kprobe.editors.projection import Projection, read_states
from lm_eval_kprobe.editors.subject import SubjectEditor, SubjectOptions
from lm_eval_kprobe.editors.weights import Layer
from lm_eval_kprobe.models.local.weights import Weights


class RomeOptions(SubjectOptions):
    layer: Layer = "17%"


class Rome(SubjectEditor):
    """Writes one fact at a time into one MLP projection, by a rank-one update."""

    options_type = RomeOptions
    name, largest_shift, learns_one_by_one = "ROME", 4, True

    def edited_weights(
        self, weights: Weights, projections: Sequence[Projection], facts: Sequence[NewFact]
    ) -> list[Tensor]:
        (projection,), (fact,) = projections, facts
        contexts = self.contexts(weights, fact)
        key = read_states(contexts.batch, projection).keys[contexts.cells[:-1]].mean(dim=0)
        shift = self.shift(contexts, projection, projection.value_of(key).norm().item())
        factor = self.moment_factors[projection.layer]
        return [rank_one_update(projection.weight, key, shift, factor)]


def rank_one_update(weight: Tensor, key: Tensor, shift: Tensor, moment_factor: Tensor) -> Tensor:
    """Return W + (v - W k)(C⁻¹k)ᵀ / (kᵀC⁻¹k), where `shift` is v - W k.

    Of all matrices that map k to v, it changes the values of ordinary keys least.
    """
    column = key.cpu().double()[:, None]  # Apple's GPUs have no float64
    direction = solve_moment(moment_factor, column)
    return weight + shift[:, None] * (direction / (column.T @ direction)).T.float().to(shift)
