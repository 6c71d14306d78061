"""Gives a model of the harness a runner, with the harness's cache and ranks."""

import os
from functools import partial
from itertools import chain
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from torch import distributed

from lm_eval_kprobe.common import KprobeError, warn_once
from lm_eval_kprobe.harness.adapters import open_as
from lm_eval_kprobe.running.cache import Store
from lm_eval_kprobe.running.ranks import Ranks
from lm_eval_kprobe.running.runner import Runner


def runner_for(lm: LM, store: Store | None = None) -> Runner:
    """Without a `store`, the cache is that of `--use_cache`, if there is one."""
    if isinstance(lm, HFLM):
        _check_ranks(lm)
    if store is None:
        store = getattr(getattr(lm, "cache_hook", None), "dbdict", None)
    return Runner(
        partial(open_as, lm),
        store,
        Ranks(lm.rank, lm.world_size, _gather_everywhere if lm.world_size > 1 else list),
    )


def _check_ranks(lm: HFLM) -> None:
    # Under tp_plan, which makes no accelerator, the processes are rightly one model.
    could_share = lm.device.type == "cpu" or hasattr(lm, "accelerator")
    if could_share and lm.world_size < int(os.environ.get("WORLD_SIZE", "1")):
        warn_once("--model hf repeats all the work in each process. --model kprobe shares it.")
    if lm.world_size > 1 and len(set(_gather_everywhere([lm.rank]))) < lm.world_size:
        raise KprobeError(
            "--model hf numbers its processes anew on each machine, so some items would be scored "
            "twice and others never. Use --model kprobe, with the same --model_args."
        )


def _gather_everywhere(mine: list[Any]) -> list[Any]:
    gathered: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(gathered, mine)
    return list(chain.from_iterable(gathered))
