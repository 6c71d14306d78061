"""The file that `kprobe fit` writes: ranked and weighted prompts, and who they were fitted to."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import readable_version
from lm_eval_kprobe.data.prompt_sets import PromptText

FORMAT_VERSION = 1


class WeightedPrompt(BaseModel):
    prompt: PromptText
    train_acc: float | None
    weight: Annotated[float, Field(ge=0, le=1)]


class SavedFit(BaseModel):
    format_version: Annotated[int, readable_version(FORMAT_VERSION)]
    model: str
    fingerprint: str
    relations: dict[str, list[WeightedPrompt]]
    """Each relation's prompts, the best first."""


def read_fit(path: Path, inputs: Inputs) -> SavedFit:
    file = inputs.open("fit", path)
    return file.validate(SavedFit, file.json(), "which should come from `kprobe fit`")
