"""Trains MEND's network on records that are not tested. The model itself stays as it is."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lm_eval_kprobe.data.edits import EditRecord
from lm_eval_kprobe.data.ordering import hash_order
from lm_eval_kprobe.editors.cases import shuffled
from lm_eval_kprobe.editors.mend.network import Factors, Rewriter, gradient_factors
from lm_eval_kprobe.editors.projection import Projection, gradients
from lm_eval_kprobe.models.local.forward import Row
from lm_eval_kprobe.models.local.weights import Batch, Weights

EDITS_PER_STEP = 10
UNRELATED_TOKENS = 12
_STEPS_FOR_STATISTICS = 10
_NEIGHBOURS = 2
_ANSWER_WEIGHT = 0.1
_PAIR_WEIGHT = 0.5
_LARGEST_GRADIENT = 100


@dataclass(frozen=True)
class _Example:
    """One edit to train on, with the rows that test it."""

    edit: Row
    reworded: Row
    neighbours: list[Row]
    text: Row
    """Ordinary text. There, and on the neighbours, the edit must change nothing."""


class Training:
    """Trains the network. A step's examples follow from its number, so it resumes exactly."""

    def __init__(
        self,
        weights: Weights,
        projections: Sequence[Projection],
        records: Sequence[EditRecord],
        texts: Sequence[Sequence[int]],
        seed: int,
    ) -> None:
        self._weights, self._projections, self._seed = weights, projections, seed
        self._records = hash_order(records, lambda record: f"{seed}/{record.id}")
        self._texts = texts

    def measure_statistics(self, rewriter: Rewriter) -> None:
        """Standardise the network's input by the gradients of the first examples."""
        steps = tqdm(range(_STEPS_FOR_STATISTICS), "Measuring gradients", leave=False)
        rewriter.standardise_by([self._edit_gradients(self._examples(step)) for step in steps])

    def run(
        self, rewriter: Rewriter, optimiser: torch.optim.Optimizer, steps: range, kl_weight: float
    ) -> Iterator[int]:
        """Take the training steps, and after each yield how many are done in all."""
        parameters = list(rewriter.parameters())
        with tqdm(steps, "Training MEND", initial=steps.start, total=steps.stop) as progress:
            for step in progress:
                answer_loss, divergence = self._losses(rewriter, self._examples(step))
                loss = _ANSWER_WEIGHT * answer_loss + kl_weight * divergence
                for parameter, slope in zip(parameters, gradients(loss, parameters), strict=True):
                    parameter.grad = slope
                torch.nn.utils.clip_grad_norm_(parameters, _LARGEST_GRADIENT)
                optimiser.step()
                progress.set_postfix(answer_loss=answer_loss.item(), kl=divergence.item())
                yield step + 1

    def _examples(self, step: int) -> list[_Example]:
        """Return the examples of one training step."""
        return [self._numbered_example(step * EDITS_PER_STEP + n) for n in range(EDITS_PER_STEP)]

    def _numbered_example(self, number: int) -> _Example:
        record, ask = self._records[number % len(self._records)], self._weights.answer_row
        salt = f"{self._seed}/{number}"
        neighbours = shuffled(record.neighbours, salt)[:_NEIGHBOURS]
        text = tuple(self._texts[number % len(self._texts)])
        wording = shuffled([record.prompt, *record.paraphrases], salt)[0]
        return _Example(
            edit=ask(record.prompt, record.new),
            reworded=ask(wording, record.new),
            neighbours=[ask(other.prompt, other.answer).first_read() for other in neighbours],
            text=Row.continuing(self._weights.prefix, text),
        )

    def _edit_gradients(self, examples: Sequence[_Example]) -> list[Factors]:
        batch = self._weights.batch([example.edit for example in examples])
        return gradient_factors(batch, self._projections)

    def _losses(self, rewriter: Rewriter, examples: Sequence[_Example]) -> tuple[Tensor, Tensor]:
        """Return the new answers' loss, and how far the edits move other predictions."""
        changes = rewriter.changes(self._edit_gradients(examples))
        reworded = self._weights.batch([example.reworded for example in examples])
        answers = self._edited_logits(reworded, range(len(examples)), changes)

        neighbours = [(edit, row) for edit, one in enumerate(examples) for row in one.neighbours]
        edits, rows = zip(*neighbours, *enumerate(one.text for one in examples), strict=True)
        unrelated = self._weights.batch(rows)
        with torch.no_grad():
            before = unrelated.logits()
        after = self._edited_logits(unrelated, edits, changes)
        divergence = unrelated.means(_divergences(before, after)).mean()
        if neighbours:
            # Over the whole vocabulary, it costs almost nothing to lift an unlikely new answer
            # above an unlikely true one. Between those two alone it does.
            pairs = [[row.targets[0], examples[edit].edit.targets[0]] for edit, row in neighbours]
            cells = torch.arange(len(pairs))[:, None], torch.tensor(pairs)
            divergence += _PAIR_WEIGHT * _divergences(before[cells], after[cells]).mean()
        return reworded.losses(answers).mean(), divergence

    def _edited_logits(
        self, batch: Batch, edit_of_row: Sequence[int], changes: Sequence[Factors]
    ) -> Tensor:
        """Run each row under its own edit alone, without building any edited matrix."""
        edit_of_cell = torch.tensor(edit_of_row)[batch.owners]

        def changed(change: Factors, keys: Tensor, values: Tensor) -> Tensor:
            is_own = edit_of_cell.to(keys.device)[:, None] == change.owners
            return values + (keys.float() @ change.keys.T * is_own) @ change.values

        with ExitStack() as hooks:
            for projection, change in zip(self._projections, changes, strict=True):
                hooks.enter_context(projection.intercepted(partial(changed, change)))
            return batch.logits()


def _divergences(before: Tensor, after: Tensor) -> Tensor:
    """Return KL(before || after) for each line of logits."""
    before, after = before.log_softmax(dim=-1), after.log_softmax(dim=-1)
    return (before.exp() * (before - after)).sum(dim=-1)
