"""ROME (Meng et al. 2022): a rank-one update that maps the subject's key to a new value."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lm_eval_kprobe.common import KprobeError, warn_once
from lm_eval_kprobe.editors.demonstrations import NewFact
from lm_eval_kprobe.editors.moment import OrdinaryText, second_moment
from lm_eval_kprobe.editors.projection import Projection, gradient
from lm_eval_kprobe.editors.sampling import sample_tokens
from lm_eval_kprobe.editors.weights import WeightEditor, answer_row
from lm_eval_kprobe.models.base import Scorer
from lm_eval_kprobe.models.local.causal import CausalScorer
from lm_eval_kprobe.models.local.network import cross_entropies
from lm_eval_kprobe.models.local.rows import Row

_PREFIX_LENGTHS = (5, 5, 10, 10)
_KL_WEIGHT = 0.0625
_DECAY = 0.5
_MAX_NORM_FACTOR = 4
# Keeps the moment invertible where a unit never fires. It is a share of the mean diagonal.
_RIDGE = 1e-4


@dataclass(frozen=True)
class _Background:
    """What ROME needs to know of the unedited model."""

    scorer: CausalScorer
    prefixes: Sequence[str]
    moment_factor: Tensor
    """The Cholesky factor of the keys' second moment."""


@dataclass
class Rome(WeightEditor):
    name = "ROME"

    text: OrdinaryText
    _background: _Background | None = field(default=None, init=False)

    def check(self, scorer: Scorer) -> None:
        local, projection = self._target(scorer)
        if (count := self.text.count(local)) < (width := projection.weight.shape[1]):
            raise KprobeError(
                f"ROME needs at least {width} tokens of text for this model, and has {count}. "
                "Raise corpus_tokens, or give a longer corpus."
            )
        if count < self.text.tokens:
            warn_once(f"The corpus gives {count} of the {self.text.tokens} tokens asked for.")

    def prepare(self, scorer: CausalScorer, projection: Projection) -> None:
        if self._background is None or self._background.scorer is not scorer:
            moment = second_moment(scorer, projection, self.text).double()
            moment.diagonal().add_(_RIDGE * moment.diagonal().mean())
            factor = torch.linalg.cholesky(moment)
            self._background = _Background(scorer, self._prefixes(scorer), factor)

    def edited_weight(self, scorer: CausalScorer, projection: Projection, fact: NewFact) -> Tensor:
        assert self._background
        key, shift = self._key_and_shift(scorer, projection, fact, self._background.prefixes)
        return rank_one_update(projection.weight, key, shift, self._background.moment_factor)

    def _prefixes(self, scorer: CausalScorer) -> list[str]:
        generator = self.text.generator()
        drawn = sample_tokens(scorer, len(_PREFIX_LENGTHS), max(_PREFIX_LENGTHS), generator)
        texts = (
            scorer.encoder.decode(tokens[:length])
            for tokens, length in zip(drawn, _PREFIX_LENGTHS, strict=True)
        )
        return ["", *(f"{text.strip()}. " for text in texts)]

    def _key_and_shift(
        self, scorer: CausalScorer, projection: Projection, fact: NewFact, prefixes: Sequence[str]
    ) -> tuple[Tensor, Tensor]:
        """Return the subject's mean key, and what its value must gain for the new answer."""
        rows, subject_cells = _rows(scorer, fact, prefixes)
        shift = projection.weight.new_zeros(len(projection.weight), dtype=torch.float32)
        shift.requires_grad_()
        keys: list[Tensor] = []

        def shifted(all_keys: Tensor, values: Tensor) -> Tensor:
            cells = subject_cells.to(values.device)
            keys[:] = all_keys[cells[:-1]].float()
            return values.float().index_put((cells,), shift, accumulate=True)

        optimiser = torch.optim.Adam([shift], self.learning_rate)
        with projection.intercepted(shifted):
            for step in range(self.steps):
                logits = scorer.network.logits(rows)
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
    column = key.cpu().double()[:, None]
    direction = torch.cholesky_solve(column, moment_factor)
    return weight + shift[:, None] * (direction / (column.T @ direction)).T.to(shift)


def _rows(scorer: CausalScorer, fact: NewFact, prefixes: Sequence[str]) -> tuple[list[Row], Tensor]:
    """Return the fact behind each prefix, and last "<subject> is a".

    Also return where the subject ends in each, counted through the padded rows.
    """
    assert fact.subject
    start, end = fact.subject
    subject = fact.prompt[start:end]
    asked = [(prefix + fact.prompt, len(prefix) + end) for prefix in prefixes]
    asked.append((f"{subject} is a", len(subject)))
    rows = [answer_row(scorer, prompt, fact.answer) for prompt, _ in asked]
    rows[-1] = rows[-1].first_read()
    width = max(len(row.tokens) for row in rows)
    columns = [scorer.column_of(prompt, subject_end - 1) for prompt, subject_end in asked]
    return rows, torch.tensor(columns) + width * torch.arange(len(rows))
