"""What an edit does besides: over-editing and forgetting (Zheng et al. 2023)."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from lm_eval_kprobe.models.queries import Floats
from lm_eval_kprobe.options import Options


class SideEffectOptions(Options):
    cka_threshold: Annotated[float, Field(gt=0)] = 1.0


def forgetting(old_before: float, old_after: float) -> dict[str, float]:
    """Compare the old answer's mean token log-probabilities."""
    before, after = math.exp(old_before), math.exp(old_after)
    return {"prob_drop": before - after, "forgotten": float(after < before / 2)}


def over_editing(new: float, under_wrong: Sequence[Floats], threshold: float) -> dict[str, float]:
    """Compare the new answer's score with those that it has under wrong relations, if any."""
    if not under_wrong:
        return {}
    log_mean = np.logaddexp.reduce(np.concatenate(under_wrong)) - math.log(len(under_wrong))
    return {"log_cka": new - log_mean, "cka_false": float(new - log_mean < math.log(threshold))}
