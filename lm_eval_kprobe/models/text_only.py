"""Models that give no log-probabilities, such as those behind a chat API."""

from collections.abc import Sequence

from transformers import PreTrainedModel

from lm_eval_kprobe.models.base import Capability, Model, Origin
from lm_eval_kprobe.models.generation import Decoding
from lm_eval_kprobe.models.local.checksum import checksum
from lm_eval_kprobe.models.queries import Gap, Pll, Scores, Sentence


class ModelWithoutScores(Model):
    """A model that gives no log-probabilities. `module` has its weights, if they are at hand."""

    module: PreTrainedModel | None = None

    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        """Raise an error that says why this model gives no log-probabilities."""
        raise self.refusal("scores", "This call")

    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        """Raise an error that says why this model gives no log-probabilities."""
        raise self.refusal("scores", "This call")

    def settings(self) -> dict[str, str]:
        dtype = {"dtype": str(self.module.dtype).removeprefix("torch.")} if self.module else {}
        return super().settings() | dtype

    def weights_hash(self) -> str | None:
        """Hash the weights if they are in this process, or else return None."""
        return checksum(self.module) if self.module else None

    def parameters(self) -> int | None:
        return int(self.module.num_parameters()) if self.module else None


class TextOnlyModel(ModelWithoutScores):
    """A model that only generates text. `why` tells users why it gives no scores."""

    kind = "causal"

    def __init__(self, origin: Origin, why: str, module: PreTrainedModel | None = None) -> None:
        super().__init__(None, origin)
        self._why, self.module = why, module

    def lacks(self, capability: Capability) -> str | None:
        if capability == "generation":
            return None
        return f"{self._why}. Run kprobex_generate, whose tasks ask for answers in words."

    def fits(self, gap: Gap) -> bool:
        """Tell whether the text before the gap, as a prompt, fits the generator's window."""
        return self.generator.fits(gap.before, Decoding(chat=self.generator.only_chats))

    def settings(self) -> dict[str, str]:
        window = self.generator.window
        return super().settings() | ({"window": str(window)} if window else {})
