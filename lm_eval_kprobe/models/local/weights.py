"""A local causal model's weights, as editors and training use them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.data.text import space_after
from lm_eval_kprobe.models.answers import ScoreRequest
from lm_eval_kprobe.models.local.checksum import checksum
from lm_eval_kprobe.models.local.forward import Row
from lm_eval_kprobe.models.local.network import Network, quantisation
from lm_eval_kprobe.models.makeup import network_makeup
from lm_eval_kprobe.models.queries import Gap, Sentence
from lm_eval_kprobe.models.tokens import TextEncoder, Tokens, shared_length

_PLAIN_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Batch:
    """Rows laid out for passes with gradients. A cell is a token's index in the flat batch."""

    def __init__(self, rows: Sequence[Row], network: Network, packing_limit: int) -> None:
        """Lay token sequences out for one pass: end to end if short enough in all, else padded."""
        self.rows, self._network = rows, network
        sizes = [len(row.tokens) for row in rows]
        packs = len(rows) > 1 and sum(sizes) <= packing_limit
        if not packs:
            sizes = [max(sizes)] * len(rows)
        self.starts = torch.tensor(list(accumulate(sizes[:-1], initial=0)))
        """Each row's first cell."""
        self.owners = torch.arange(len(rows)).repeat_interleave(torch.tensor(sizes))
        """Each cell's row."""
        self._laid_out = [_end_to_end(rows, self.starts.tolist())] if packs else rows

    def logits(self) -> Tensor:
        """Run the model, and return one logit vector for each target token of the batch."""
        return self._network.logits(self._laid_out)

    def means(self, by_target: Tensor) -> Tensor:
        """Given a value for each target token of the batch, return the mean for each sequence."""
        parts = torch.split(by_target, [len(row.targets) for row in self.rows])
        return torch.stack([part.mean() for part in parts])

    def losses(self, logits: Tensor | None = None) -> Tensor:
        """Return each sequence's mean cross-entropy over its target tokens."""
        logits = self.logits() if logits is None else logits
        targets = torch.from_numpy(np.concatenate([row.targets for row in self.rows]))
        return self.means(
            torch.nn.functional.cross_entropy(logits, targets.to(logits.device), reduction="none")
        )


def _end_to_end(rows: Sequence[Row], starts: Sequence[int]) -> Row:
    """Join rows into one packed row, in which none attends to another."""
    return Row(
        tuple(chain.from_iterable(row.tokens for row in rows)),
        np.concatenate([row.columns + start for row, start in zip(rows, starts, strict=True)]),
        np.concatenate([row.targets for row in rows]),
        depths=[depth for row in rows for depth in range(len(row.tokens))],
    )


@dataclass(frozen=True, eq=False)
class Weights:
    """A causal model's weights, with gradients for the same tokens that it is scored on."""

    module: PreTrainedModel
    """The transformers model. Whoever changes it puts it back."""
    encoder: TextEncoder
    decode: Callable[[Sequence[int]], str]
    prefix: Tokens
    window: int
    _network: Network
    _tokenise_gap: Callable[[Gap], ScoreRequest]
    _tokenise_sentence: Callable[[Sentence], ScoreRequest]
    _packing_limit: int

    def identity(self) -> str:
        """Return a hash of the weights, the config and any adapter's config, as a cache key."""
        makeup = network_makeup(self.module.config, getattr(self.module, "peft_config", {}))
        return digest([checksum(self.module), makeup])

    def answer_row(self, prompt: str, answer: str) -> Row:
        """Tokenise a prompt and its answer into one sequence, whose targets are the answer."""
        return _first_answer_row(self._tokenise_gap(Gap(prompt + space_after(prompt), (answer,))))

    def sentence_rows(self, texts: Sequence[str]) -> list[Row]:
        """Tokenise each text into a sequence in which every token is a target to be predicted."""
        return [_first_answer_row(self._tokenise_sentence(Sentence((text,)))) for text in texts]

    def logits(self, rows: Sequence[Row]) -> Tensor:
        """Run the model on token sequences, and return one logit vector for each target token."""
        return self._network.logits(rows)

    def losses(self, rows: Sequence[Row]) -> Tensor:
        """Return each row's mean loss per target."""
        return self.batch(rows, packed=False).losses()

    def batch(self, rows: Sequence[Row], *, packed: bool = True) -> Batch:
        """Return the rows as a reusable `Batch`, packed into one row if asked and possible."""
        return Batch(rows, self._network, self._packing_limit if packed else 0)

    def fixed_output_layer(self) -> AbstractContextManager[None]:
        """Return a context in which passes share one float32 copy of the frozen output layer."""
        return self._network.fixed_output_layer()

    def column_of(self, context: str, character: int) -> int:
        """Return the input position of the token that holds `context[character]`."""
        head, whole = self.encoder.encode([context[: character + 1], context])
        shared = shared_length(head, whole)
        return len(self.encoder.opening) + shared - (shared == len(head))


def _first_answer_row(request: ScoreRequest) -> Row:
    """Return the token sequence that scores a request's first answer after its context."""
    return Row.continuing(request.context, request.answers.answers[0])


def why_unchangeable(module: PreTrainedModel) -> str | None:
    """Say why the weights cannot be edited or trained, or return None if they can."""
    if quantisation(module) or any(
        weight.dtype not in _PLAIN_TYPES for weight in module.parameters()
    ):
        return "this one is quantised. Load it in bfloat16 or float32."
    if any(type(w) is not torch.nn.Parameter or w.is_meta for w in module.parameters()):
        return "this one's are offloaded or sharded. Load each layer whole, on one device."
    if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
        return "this one's adapter adds virtual tokens. Load it without peft=."
    return None
