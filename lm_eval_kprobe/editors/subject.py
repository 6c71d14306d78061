"""What ROME and MEMIT share: they edit the value that an MLP gives for a subject's last token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lm_eval_kprobe.common import KprobeError, warn_once
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.base import NewFact
from lm_eval_kprobe.editors.cases import Cases
from lm_eval_kprobe.editors.moment import TextOptions, moment_factor, ordinary_text
from lm_eval_kprobe.editors.projection import Projection, gradients
from lm_eval_kprobe.editors.sampling import sample_tokens
from lm_eval_kprobe.editors.weights import WeightEditor
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.local.cpu_kernels import lacks_instructions
from lm_eval_kprobe.models.local.weights import Batch, Weights
from lm_eval_kprobe.options import Positive, Size

_PREFIX_LENGTHS = (5, 5, 10, 10)
_KL_WEIGHT = 0.0625
_DECAY = 0.5


class SubjectOptions(TextOptions):
    steps: Positive = 20
    learning_rate: Size = 0.5


@dataclass(frozen=True)
class Contexts:
    """A batch with the fact behind each prefix (the first is empty), and "<subject> is a"."""

    batch: Batch
    cells: Tensor
    """Where the subject ends in each."""


class SubjectEditor(WeightEditor):
    """An editor that changes what an MLP gives for the subject's last token."""

    name: ClassVar[str]
    largest_shift: ClassVar[float]
    """In norms of what is shifted."""
    good_enough_loss: ClassVar[float] = 0.0

    def __init__(self, options: SubjectOptions, cases: Cases, inputs: Inputs) -> None:
        super().__init__(options, cases, inputs)
        if nameless := cases.without_subject:
            raise KprobeError(
                f"{self.name} edits at the subject, and {len(nameless)} cases have none in their "
                f"prompt, such as case {nameless[0]}. Give each a 'subject', spelled as in the "
                "prompt."
            )
        self.text = ordinary_text(options, inputs)

    def check(self, model: Model) -> None:
        """Also refuse too short a corpus, and warn of a precision that is slow on this CPU."""
        super().check(model)
        width = max(p.weight.shape[1] for p in self.projections(model.weights.module))
        self.text.require(model.weights, width, self.name)
        if lacks_instructions(model.weights.module):
            warn_once(
                f"This CPU emulates half precision. {self.name} is faster with dtype=float32."
            )

    def prepare(self, weights: Weights, projections: Sequence[Projection]) -> None:
        """Factorise the second moment of each layer's keys, and sample the prefixes."""
        self.moment_factors = {p.layer: moment_factor(weights, p, self.text) for p in projections}
        self._prefix_texts = self._prefixes(weights)

    def contexts(self, weights: Weights, fact: NewFact) -> Contexts:
        """Lay out a fact behind each prefix, and find where its subject ends."""
        assert fact.subject
        start, end = fact.subject
        subject = fact.prompt[start:end]
        asked = [(text + fact.prompt, len(text) + end) for text in self._prefix_texts]
        asked.append((f"{subject} is a", len(subject)))
        rows = [weights.answer_row(prompt, fact.answer) for prompt, _ in asked]
        rows[-1] = rows[-1].first_read()
        batch = weights.batch(rows)
        columns = [weights.column_of(prompt, subject_end - 1) for prompt, subject_end in asked]
        return Contexts(batch, batch.starts + torch.tensor(columns))

    def shift(self, contexts: Contexts, projection: Projection, norm: float) -> Tensor:
        """Optimise what is added to the subject's value, on the scale `norm`, for the answer."""
        shift = projection.weight.new_zeros(len(projection.weight), dtype=torch.float32)
        optimiser = torch.optim.Adam([shift.requires_grad_()], self.options.learning_rate)
        with projection.intercepted(shifting(contexts.cells, shift)):
            for step in range(self.options.steps):
                logits = contexts.batch.logits()
                essence = logits[-1].log_softmax(dim=-1)
                if step == 0:
                    essence_before = essence.detach()
                loss = contexts.batch.losses(logits)[:-1].mean()
                loss = loss + _KL_WEIGHT * (essence.exp() * (essence - essence_before)).sum()
                loss = loss + _DECAY * shift.norm().to(loss.device) / norm**2
                if loss < self.good_enough_loss:
                    break
                (shift.grad,) = gradients(loss, [shift])
                optimiser.step()
                shift.detach()[None].renorm_(2, 0, self.largest_shift * norm)
        return shift.detach()

    def _prefixes(self, weights: Weights) -> list[str]:
        """Sample the short texts that are put before a fact, so that the edit generalises."""
        generator = self.text.generator()
        drawn = sample_tokens(weights, len(_PREFIX_LENGTHS), max(_PREFIX_LENGTHS), generator)
        texts = (
            weights.decode(tokens[:length])
            for tokens, length in zip(drawn, _PREFIX_LENGTHS, strict=True)
        )
        return ["", *(f"{text.strip()}. " for text in texts)]


def shifting(cells: Tensor, shift: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the change to a projection that adds `shift` to the values of some cells."""
    return lambda _, values: values.float().index_put(
        (cells.to(values.device),), shift, accumulate=True
    )
