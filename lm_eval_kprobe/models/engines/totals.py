"""Any backend that takes tokens, and gives one total for each answer."""

from collections.abc import Callable, Sequence

import numpy as np

from lm_eval_kprobe.models.engines.base import Engine, Question
from lm_eval_kprobe.models.queries import Floats


class TotalsEngine(Engine):
    gives_totals_only = True

    def __init__(self, totals: Callable[[Sequence[Question]], Sequence[float]]) -> None:
        self._totals = totals

    def answer_logprobs(self, questions: Sequence[Question]) -> list[Floats]:
        self.requests_sent += len(questions)
        return [
            np.append(np.zeros(len(answer) - 1), total)
            for (_, answer), total in zip(questions, self._totals(questions), strict=True)
        ]
