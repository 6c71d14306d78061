"""Adapts a harness model to the runner: its identity, its cache and its ranks."""

import os
from itertools import chain
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from torch import distributed

from lm_eval_kprobe.common import warn_once
from lm_eval_kprobe.harness.adapters import model_name
from lm_eval_kprobe.models.base import Scorer
from lm_eval_kprobe.models.fingerprint import fingerprint
from lm_eval_kprobe.running.work import Respondent


def as_respondent(lm: LM, scorer: Scorer) -> Respondent:
    on_cpu = isinstance(lm, HFLM) and lm.device.type == "cpu"
    if on_cpu and lm.world_size < int(os.environ.get("WORLD_SIZE", "1")):
        warn_once("--model hf repeats all the work in each CPU process. --model kprobe shares it.")
    return Respondent(
        scorer,
        name=model_name(lm),
        fingerprint=fingerprint(scorer),
        cache=getattr(getattr(lm, "cache_hook", None), "dbdict", None),
        rank=lm.rank,
        ranks=lm.world_size,
        gather=_gather_everywhere if lm.world_size > 1 else list,
    )


def _gather_everywhere(mine: list[Any]) -> list[Any]:
    gathered: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(gathered, mine)
    return list(chain.from_iterable(gathered))
