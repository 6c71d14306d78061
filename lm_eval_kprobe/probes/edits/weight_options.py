"""The options of the editors that change weights, and the editors that they describe."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.data.corpus import opening_passages
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editing.editors import Editor
from lm_eval_kprobe.probes.base import Options, Positive

WeightMethod = Literal["ft", "ft_l", "rome"]
_Size = Annotated[float, Field(gt=0)]

# Twice what common tokenizers need, so that every model is offered the same passages.
_CHARACTERS_PER_TOKEN = 10


class FtOptions(Options):
    """None stands for the editor's own default."""

    layer: Annotated[int, Field(ge=0, strict=True)] | None = None
    steps: Positive | None = None
    learning_rate: _Size | None = None


class FtLOptions(FtOptions):
    radius: _Size | None = None


class RomeOptions(FtOptions):
    corpus: Path | None = None
    corpus_tokens: Positive | None = None
    seed: int = 0


def weight_editor(method: WeightMethod, options: Any, inputs: Inputs) -> Editor:
    # Imported here, since they load torch.
    from lm_eval_kprobe.editing.finetuning import ConstrainedFineTuning, FineTuning
    from lm_eval_kprobe.editing.rome import Rome

    def given(*names: str) -> dict[str, Any]:
        wanted = {"layer", "steps", "learning_rate", *names}
        return {name: value for name, value in options if name in wanted and value is not None}

    if method == "ft":
        return FineTuning(**given())
    if method == "ft_l":
        return ConstrainedFineTuning(**given("radius"))
    editor = Rome(**given("corpus_tokens", "seed"))
    if options.corpus:
        editor.passages = opening_passages(
            options.corpus, _CHARACTERS_PER_TOKEN * editor.corpus_tokens
        )
        inputs.record("corpus", digest(editor.passages))
    return editor
