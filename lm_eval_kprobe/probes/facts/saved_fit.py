"""The file that `kprobe fit` writes: ranked and weighted prompts, and who they were fitted to."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from lm_eval_kprobe.common import KprobeError, digest
from lm_eval_kprobe.data.facts import Fact
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import readable_version
from lm_eval_kprobe.data.prompt_sets import PromptText

FORMAT_VERSION = 1


class RankedPrompt(BaseModel):
    prompt: str
    train_acc: float | None
    weight: Annotated[float, Field(ge=0, le=1)]


class WeightedPrompt(RankedPrompt):
    """The same in a file, which users may have edited."""

    model_config = ConfigDict(from_attributes=True)

    prompt: PromptText


def _summing_to_one(prompts: list[WeightedPrompt]) -> list[WeightedPrompt]:
    if prompts and not math.isclose(sum(entry.weight for entry in prompts), 1, abs_tol=1e-3):
        raise ValueError("should have weights that sum to 1")
    return prompts


class SavedFit(BaseModel):
    format_version: Annotated[int, readable_version(FORMAT_VERSION)]
    model: str
    fingerprint: str
    relations: dict[str, Annotated[list[WeightedPrompt], AfterValidator(_summing_to_one)]]
    """Each relation's prompts, the best first."""
    training_facts: list[str]
    """Their hashes, so that the fit is never tested on them."""


def fact_hash(fact: Fact) -> str:
    return digest([fact.relation, fact.subject, fact.object])


def read_fit(path: Path, inputs: Inputs, tested: Collection[Fact]) -> SavedFit:
    file = inputs.open("fit", path)
    saved = file.validate(SavedFit, file.json(), "which should come from `kprobe fit`")
    if missing := sorted({fact.relation for fact in tested} - saved.relations.keys()):
        raise KprobeError(
            f"{path} has no fit for {', '.join(missing)}. "
            "Fit those too, or leave them out with `relations`."
        )
    if leaked := set(map(fact_hash, tested)) & set(saved.training_facts):
        raise KprobeError(
            f"{path} was fitted on {len(leaked)} of the facts that this task tests. "
            "Fit again, with the same facts and seed as the task."
        )
    return saved
