"""MEND's network, which rewrites a gradient into an edit, and its training.

It is trained on records that are not tested. The model itself stays as it is.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lm_eval_kprobe.data.edits import EditRecord
from lm_eval_kprobe.data.ordering import hash_order
from lm_eval_kprobe.editors.cases import shuffled
from lm_eval_kprobe.editors.weights import Projection, gradients
from lm_eval_kprobe.models.local.forward import Row
from lm_eval_kprobe.models.local.weights import Batch, Weights

_DEPTH = 2
# Negative, so that the untrained edit is a step downhill.
_FIRST_RATE = -1e-4
# A rate is so small that at the full step size, noise would soon flip its sign.
_SLOWER_FOR_RATES = 0.2
_LEAST_SPREAD = 1e-7

EDITS_PER_STEP = 10
UNRELATED_TOKENS = 12
_STEPS_FOR_STATISTICS = 10
_NEIGHBOURS = 2
_ANSWER_WEIGHT = 0.1
_PAIR_WEIGHT = 0.5
_LARGEST_GRADIENT = 100


@dataclass(frozen=True)
class Factors:
    """A matrix's gradient, or its change, as a sum of one outer product per token."""

    keys: Tensor
    values: Tensor
    owners: Tensor
    """Each token's row."""

    def joined(self) -> Tensor:
        """Return each token's layer input and output gradient, concatenated into one vector."""
        return torch.cat([self.keys, self.values], dim=1)


def gradient_factors(batch: Batch, projections: Sequence[Projection]) -> list[Factors]:
    """Return each matrix's loss gradient as two factors: per-token inputs and output gradients."""
    keys: dict[int, Tensor] = {}
    taps: dict[int, Tensor] = {}

    def tap(place: int, own_keys: Tensor, values: Tensor) -> Tensor:
        """Forward hook: save a layer's input, and add zeros whose gradient is the output's."""
        keys[place] = own_keys.detach().float()
        taps[place] = torch.zeros_like(values, requires_grad=True)
        return values + taps[place]

    with ExitStack() as hooks:
        for place, projection in enumerate(projections):
            hooks.enter_context(projection.intercepted(partial(tap, place)))
        slopes = gradients(batch.losses().sum(), [taps[place] for place in range(len(projections))])
    factors = []
    for place, slope in enumerate(slopes):
        adds = keys[place].any(dim=1) & slope.any(dim=1)
        owners = batch.owners.to(adds.device)
        factors.append(Factors(keys[place][adds], slope[adds].float(), owners[adds]))
    return factors


class _LowRankLayer(nn.Module):
    def __init__(self, width: int, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(width, rank, generator=generator))
        self.up = nn.Parameter(torch.zeros(rank, width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, z: Tensor) -> Tensor:
        """Apply a low-rank linear map with a bias to `z`."""
        return z @ self.down @ self.up + self.bias


class _MatrixPart(nn.Module):
    """The network's parameters that each edited matrix has for itself."""

    mean: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.scales = nn.Parameter(torch.ones(_DEPTH, width))
        self.offsets = nn.Parameter(torch.zeros(_DEPTH, width))
        self.rate = nn.Parameter(torch.tensor(_FIRST_RATE))


class Rewriter(nn.Module):
    """MEND's network, which turns gradients into edits. Matrices of one shape share layers."""

    def __init__(
        self, projections: Sequence[Projection], rank: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        shapes = [projection.weight.shape for projection in projections]
        stacks = {
            shape: nn.ModuleList(_LowRankLayer(sum(shape), rank, generator) for _ in range(_DEPTH))
            for shape in dict.fromkeys(shapes)
        }
        self._stacks = [stacks[shape] for shape in shapes]
        self._parts = [_MatrixPart(sum(shape)) for shape in shapes]
        self.pieces = nn.ModuleList([*stacks.values(), *self._parts])
        self.to(projections[-1].weight.device)

    def optimiser(self, learning_rate: float) -> torch.optim.Adam:
        """Return Adam for this network, with a lower learning rate for the edits' step sizes."""
        rates = [part.rate for part in self._parts]
        others = [weight for name, weight in self.named_parameters() if not name.endswith("rate")]
        slower: dict[str, Any] = {"params": rates, "lr": _SLOWER_FOR_RATES * learning_rate}
        return torch.optim.Adam([{"params": others}, slower], learning_rate)

    def standardise_by(self, samples: Sequence[Sequence[Factors]]) -> None:
        """Set each matrix's input mean and spread from sample gradients."""
        for part, own in zip(self._parts, zip(*samples, strict=True), strict=True):
            z = torch.cat([factors.joined() for factors in own])
            part.mean.copy_(z.mean(dim=0))
            part.spread.copy_(z.std(dim=0, correction=0) + _LEAST_SPREAD)

    def changes(self, found: Sequence[Factors]) -> list[Factors]:
        """Turn the factors of each matrix's gradient into the factors of its edit."""
        changes = []
        for factors, stack, part in zip(found, self._stacks, self._parts, strict=True):
            z = (factors.joined().to(part.mean.device) - part.mean) / part.spread
            for layer, scale, offset in zip(stack, part.scales, part.offsets, strict=True):
                z = z + _positive_part(scale * layer(z) + offset)
            width, device = factors.keys.shape[1], factors.keys.device
            keys, values = z[:, :width].to(device), (part.rate * z[:, width:]).to(device)
            changes.append(Factors(keys, values, factors.owners))
        return changes


def _positive_part(x: Tensor) -> Tensor:
    """Apply ReLU, but with a gradient at exactly 0, where training starts."""
    return torch.where(x >= 0, x, 0)


@dataclass(frozen=True)
class _Example:
    """One edit to train on, with the rows that test it."""

    edit: Row
    reworded: Row
    neighbours: list[Row]
    text: Row
    """Ordinary text. There, and on the neighbours, the edit must change nothing."""


class Training:
    """Trains MEND's network. Batches are fixed by step number, so training resumes exactly."""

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
        """Set the mean and spread that normalise MEND's input, from the first gradients."""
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
        """Build training example `number`: an edit, a paraphrase, and texts to leave unchanged."""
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
        """Return the gradient of the loss on the new answers, as per-token low-rank factors."""
        batch = self._weights.batch([example.edit for example in examples])
        return gradient_factors(batch, self._projections)

    def _losses(self, rewriter: Rewriter, examples: Sequence[_Example]) -> tuple[Tensor, Tensor]:
        """Return the edited model's loss on the new answers, and its KL drift on unrelated text."""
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
        """Return a batch's logits with each row under its own edit, without building any matrix."""
        edit_of_cell = torch.tensor(edit_of_row)[batch.owners]

        def changed(change: Factors, keys: Tensor, values: Tensor) -> Tensor:
            """Forward hook: add to each token's output the low-rank update of its own edit."""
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
