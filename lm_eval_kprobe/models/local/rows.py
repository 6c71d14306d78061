"""What goes into a pass through a model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lm_eval_kprobe.models.queries import Ints
from lm_eval_kprobe.models.tokens import Tokens


@dataclass(frozen=True)
class Row:
    """One input sequence, and the question "how likely is this target at this column?"."""

    tokens: Sequence[int]
    columns: Ints
    targets: Ints
    depths: Sequence[int] | None = None
    """Set if the row is a tree in depth-first order: each token's distance from its root."""

    @staticmethod
    def continuing(context: Tokens, answer: Tokens) -> "Row":
        """Ask a causal model for each token of an answer."""
        columns = len(context) - 1 + np.arange(len(answer))
        return Row(context + answer[:-1], columns, np.array(answer))

    def first_read(self) -> "Row":
        """Keep only the first question of a plain row, and the tokens that it needs."""
        return Row(self.tokens[: self.columns[0] + 1], self.columns[:1], self.targets[:1])
