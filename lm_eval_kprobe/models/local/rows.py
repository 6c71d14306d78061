"""What goes into a pass through a model, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from lm_eval_kprobe.models.queries import Bools, Floats, Ints
from lm_eval_kprobe.models.tokens import Tokens


@dataclass(frozen=True)
class Row:
    """One input sequence, and the question "how likely is this target at this column?"."""

    tokens: Sequence[int]
    columns: Ints
    targets: Ints
    depths: Sequence[int] | None = None
    """Set if the row is a tree in depth-first order: each token's distance from its root."""
    parent: int | None = None
    """The number of the row that this one continues, from the state that the model cached."""

    @staticmethod
    def continuing(context: Tokens, answer: Tokens) -> "Row":
        """Ask a causal model for each token of an answer."""
        columns = len(context) - 1 + np.arange(len(answer))
        return Row(context + answer[:-1], columns, np.array(answer))

    def first_read(self) -> "Row":
        """Keep only the first question of a plain row, and the tokens that it needs."""
        return Row(self.tokens[: self.columns[0] + 1], self.columns[:1], self.targets[:1])


ANY_ROW = Row.continuing(tuple(range(10, 18)), (0,))
"""For self-checks in which the words do not matter."""


@dataclass(frozen=True)
class Readout:
    """For each token that was asked for, its score and whether no other token has a higher."""

    logprobs: Floats
    is_greedy: Bools

    @staticmethod
    def join(parts: Sequence["Readout"]) -> "Readout":
        return Readout(
            np.concatenate([part.logprobs for part in parts]),
            np.concatenate([part.is_greedy for part in parts]),
        )

    def take(self, order: Ints) -> "Readout":
        return Readout(self.logprobs[order], self.is_greedy[order])

    def split(self, sizes: Sequence[int]) -> list["Readout"]:
        spans = pairwise(accumulate(sizes, initial=0))
        return [Readout(self.logprobs[a:b], self.is_greedy[a:b]) for a, b in spans]
