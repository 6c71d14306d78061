"""What the editors that change weights share."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch

from lm_eval_kprobe.editors.base import Edit, Edited, Editor
from lm_eval_kprobe.editors.demonstrations import NewFact
from lm_eval_kprobe.editors.projection import Projection, find_projection
from lm_eval_kprobe.models.base import Gap, Scorer
from lm_eval_kprobe.models.local.causal import CausalScorer
from lm_eval_kprobe.models.local.rows import Row
from lm_eval_kprobe.models.local.trainable import trainable
from lm_eval_kprobe.models.transcript import Transcript


@dataclass
class WeightEditor(Editor):
    """Writes each fact into one MLP output projection, on top of the facts before it."""

    name: ClassVar[str]

    layer: int | str
    steps: int
    learning_rate: float

    @abstractmethod
    def edited_weight(
        self, scorer: CausalScorer, projection: Projection, fact: NewFact
    ) -> torch.Tensor:
        """Return weights under which the fact holds, and change nothing."""

    def prepare(self, scorer: CausalScorer, projection: Projection) -> None:
        """Look at the model as it is before any edit."""

    def check(self, scorer: Scorer) -> None:
        self._target(scorer)

    @contextmanager
    def apply(self, scorer: Scorer, edit: Edit) -> Iterator[Edited]:
        if isinstance(scorer, Transcript):  # it has no weights, and only lists the questions
            yield Edited(scorer.score_answers)
            return
        local, projection = self._target(scorer)
        with ExitStack() as edits:
            with torch.inference_mode(False):  # which turns gradients on, whatever the caller did
                self.prepare(local, projection)
                for fact in edit.facts:
                    weight = self.edited_weight(local, projection, fact)
                    edits.enter_context(projection.holding(weight))
            yield Edited(scorer.score_answers, details={"layer": projection.layer})

    def _target(self, scorer: Scorer) -> tuple[CausalScorer, Projection]:
        local = trainable(scorer, self.name)
        return local, find_projection(local.network.model, self.layer)


def answer_row(scorer: CausalScorer, prompt: str, answer: str) -> Row:
    """Ask for an answer with the very tokens that it is scored with later."""
    ((context, answers),) = scorer.tokenise(Gap(f"{prompt} ", (answer,)))
    return Row.continuing(context, answers.answers[0])
