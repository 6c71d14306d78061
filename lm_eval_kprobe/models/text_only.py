"""A model that is asked only to write, such as one behind a chat API."""

from collections.abc import Sequence

from transformers import PreTrainedModel

from lm_eval_kprobe.models.base import Capability, Model, Origin
from lm_eval_kprobe.models.generation import Decoding
from lm_eval_kprobe.models.local.checksum import checksum
from lm_eval_kprobe.models.queries import Gap, Pll, Scores, Sentence


class TextOnlyModel(Model):
    kind = "causal"

    def __init__(self, origin: Origin, why: str, module: PreTrainedModel | None = None) -> None:
        """`why` says why it gives no scores. `module` has the weights, if they are at hand."""
        super().__init__(None, origin)
        self._why, self._module = why, module

    def lacks(self, capability: Capability) -> str | None:
        if capability == "generation":
            return None
        return f"{self._why}. Run kprobex_generate, whose tasks ask for answers in words."

    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        raise self.refusal("scores", "This call")

    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        raise self.refusal("scores", "This call")

    def fits(self, gap: Gap) -> bool:
        return self.generator.fits(gap.before, Decoding(chat=self.generator.only_chats))

    def settings(self) -> dict[str, str]:
        settings = super().settings()
        if self.generator.window:
            settings["window"] = str(self.generator.window)
        if self._module is not None:
            settings["dtype"] = str(self._module.dtype).removeprefix("torch.")
        return settings

    def weights_hash(self) -> str | None:
        return None if self._module is None else checksum(self._module)

    def parameters(self) -> int | None:
        return None if self._module is None else int(self._module.num_parameters())
