"""ROME (Meng et al. 2022): a rank-one update that maps the subject's key to a new value."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lm_eval_kprobe.common import KprobeError, warn_once
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.cases import Cases
from lm_eval_kprobe.editors.demonstrations import NewFact
from lm_eval_kprobe.editors.moment import ordinary_text, second_moment
from lm_eval_kprobe.editors.projection import Projection, find_projection, gradient
from lm_eval_kprobe.editors.sampling import sample_tokens
from lm_eval_kprobe.editors.weights import Layer, WeightEditor
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.local.cpu_kernels import lacks_instructions
from lm_eval_kprobe.models.local.rows import Row
from lm_eval_kprobe.models.local.weights import Weights, cross_entropies
from lm_eval_kprobe.options import Options, Positive, Size

_PREFIX_LENGTHS = (5, 5, 10, 10)
_KL_WEIGHT = 0.0625
_DECAY = 0.5
_MAX_NORM_FACTOR = 4
# Keeps the moment invertible where a unit never fires. It is a share of the mean diagonal.
_RIDGE = 1e-4


class RomeOptions(Options):
    layer: Layer = "17%"
    steps: Positive = 20
    learning_rate: Size = 0.5
    corpus: Path | None = None
    corpus_tokens: Positive = 100_000
    seed: int = 0


@dataclass(frozen=True)
class _Background:
    """What ROME needs to know of the unedited model."""

    module: PreTrainedModel
    prefixes: Sequence[str]
    moment_factor: Tensor
    """The Cholesky factor of the keys' second moment."""


class Rome(WeightEditor):
    options_type = RomeOptions

    def __init__(self, options: RomeOptions, cases: Cases, inputs: Inputs) -> None:
        super().__init__(options, cases, inputs)
        if nameless := cases.without_subject:
            raise KprobeError(
                f"ROME edits at the subject, and {len(nameless)} cases have none in their prompt, "
                f"such as case {nameless[0]}. Give each a 'subject', spelled as in the prompt."
            )
        self.text = ordinary_text(options.corpus, options.corpus_tokens, options.seed, inputs)
        self._background: _Background | None = None

    def check(self, model: Model) -> None:
        width = find_projection(model.weights.module, self.options.layer).weight.shape[1]
        if (count := self.text.count(model.weights)) < width:
            raise KprobeError(
                f"ROME needs at least {width} tokens of text for this model, and has {count}. "
                "Raise corpus_tokens, or give a longer corpus."
            )
        if count < self.text.tokens:
            warn_once(f"The corpus gives {count} of the {self.text.tokens} tokens asked for.")
        if lacks_instructions(model.weights.module):
            warn_once("This CPU emulates half precision. ROME is faster with dtype=float32.")
        self._background = None  # a run begins, and the weights may have changed since the last

    def prepare(self, weights: Weights, projection: Projection) -> None:
        if self._background is None or self._background.module is not weights.module:
            moment = second_moment(weights, projection, self.text).double()
            moment.diagonal().add_(_RIDGE * moment.diagonal().mean())
            factor = torch.linalg.cholesky(moment)
            self._background = _Background(weights.module, self._prefixes(weights), factor)

    def edited_weight(self, weights: Weights, projection: Projection, fact: NewFact) -> Tensor:
        assert self._background
        key, shift = self._key_and_shift(weights, projection, fact, self._background.prefixes)
        return rank_one_update(projection.weight, key, shift, self._background.moment_factor)

    def _prefixes(self, weights: Weights) -> list[str]:
        generator = self.text.generator()
        drawn = sample_tokens(weights, len(_PREFIX_LENGTHS), max(_PREFIX_LENGTHS), generator)
        texts = (
            weights.decode(tokens[:length])
            for tokens, length in zip(drawn, _PREFIX_LENGTHS, strict=True)
        )
        return ["", *(f"{text.strip()}. " for text in texts)]

    def _key_and_shift(
        self, weights: Weights, projection: Projection, fact: NewFact, prefixes: Sequence[str]
    ) -> tuple[Tensor, Tensor]:
        """Return the subject's mean key, and what its value must gain for the new answer."""
        rows, subject_cells = _rows(weights, fact, prefixes)
        shift = projection.weight.new_zeros(len(projection.weight), dtype=torch.float32)
        shift.requires_grad_()
        keys: list[Tensor] = []

        def shifted(all_keys: Tensor, values: Tensor) -> Tensor:
            cells = subject_cells.to(values.device)
            keys[:] = all_keys[cells[:-1]].float()
            return values.float().index_put((cells,), shift, accumulate=True)

        optimiser = torch.optim.Adam([shift], self.options.learning_rate)
        with projection.intercepted(shifted):
            for step in range(self.options.steps):
                logits = weights.logits(rows)
                essence = logits[-1].log_softmax(dim=-1)
                if step == 0:
                    key, essence_before = torch.stack(keys).mean(dim=0).detach(), essence.detach()
                    norm_before = projection.value_of(key).norm().item()
                loss = cross_entropies(logits[:-1], rows[:-1]).mean()
                loss = loss + _KL_WEIGHT * (essence.exp() * (essence - essence_before)).sum()
                loss = loss + _DECAY * shift.norm().to(loss.device) / norm_before**2
                shift.grad = gradient(loss, shift)
                optimiser.step()
                shift.detach()[None].renorm_(2, 0, _MAX_NORM_FACTOR * norm_before)
        return key, shift.detach()


def rank_one_update(weight: Tensor, key: Tensor, shift: Tensor, moment_factor: Tensor) -> Tensor:
    """Return W + (v - W k)(C⁻¹k)ᵀ / (kᵀC⁻¹k), where `shift` is v - W k.

    Of all matrices that map k to v, it changes the values of ordinary keys least.
    """
    column = key.cpu().double()[:, None]  # Apple's GPUs have no float64
    direction = torch.cholesky_solve(column, moment_factor)
    return weight + shift[:, None] * (direction / (column.T @ direction)).T.float().to(shift)


def _rows(weights: Weights, fact: NewFact, prefixes: Sequence[str]) -> tuple[list[Row], Tensor]:
    """Return the fact behind each prefix, and last "<subject> is a".

    Also return where the subject ends in each, counted through the padded rows.
    """
    assert fact.subject
    start, end = fact.subject
    subject = fact.prompt[start:end]
    asked = [(prefix + fact.prompt, len(prefix) + end) for prefix in prefixes]
    asked.append((f"{subject} is a", len(subject)))
    rows = [weights.answer_row(prompt, fact.answer) for prompt, _ in asked]
    rows[-1] = rows[-1].first_read()
    width = max(len(row.tokens) for row in rows)
    columns = [weights.column_of(prompt, subject_end - 1) for prompt, subject_end in asked]
    return rows, torch.tensor(columns) + width * torch.arange(len(rows))
