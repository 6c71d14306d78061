"""The options of the editors that change weights, and the editors that they describe."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.data.corpus import opening_passages
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.base import Editor
from lm_eval_kprobe.probes.base import Options, Positive, expecting

WeightMethod = Literal["ft", "ft_l", "rome"]
Size = Annotated[float, Field(gt=0)]
Layer = Annotated[
    Annotated[int, Field(ge=0, strict=True)] | Annotated[str, Field(pattern=r"^(100|\d\d?)%$")],
    expecting('a layer\'s number, counted from 0, or a share of the depth such as "25%"'),
]

# Twice what common tokenizers need, so that every model is offered the same passages.
_CHARACTERS_PER_TOKEN = 10


class FtOptions(Options):
    layer: Layer = "10%"
    steps: Positive = 25
    learning_rate: Size = 5e-4


class FtLOptions(FtOptions):
    layer: Layer = 0
    radius: Size = 1e-3


class RomeOptions(Options):
    layer: Layer = "17%"
    steps: Positive = 20
    learning_rate: Size = 0.5
    corpus: Path | None = None
    corpus_tokens: Positive = 100_000
    seed: int = 0


WEIGHT_OPTIONS: dict[str, type[Options]] = {
    "ft": FtOptions,
    "ft_l": FtLOptions,
    "rome": RomeOptions,
}


def weight_editor(method: WeightMethod, options: Any, inputs: Inputs) -> Editor:
    # Imported here, since they load torch.
    from lm_eval_kprobe.editors.finetuning import ConstrainedFineTuning, FineTuning
    from lm_eval_kprobe.editors.moment import OrdinaryText
    from lm_eval_kprobe.editors.rome import Rome

    shared = (options.layer, options.steps, options.learning_rate)
    if method == "ft":
        return FineTuning(*shared)
    if method == "ft_l":
        return ConstrainedFineTuning(*shared, options.radius)
    passages = None
    if options.corpus:
        passages = opening_passages(options.corpus, _CHARACTERS_PER_TOKEN * options.corpus_tokens)
        inputs.record("corpus", digest(passages))
    return Rome(*shared, OrdinaryText(options.corpus_tokens, options.seed, passages))
