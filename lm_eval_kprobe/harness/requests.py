"""Sends the harness's own kinds of request to one of its models."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, CacheHook
from lm_eval.models.huggingface import HFLM

from lm_eval_kprobe.models.local.network import evaluating


def has_module(lm: LM) -> bool:
    """Tell whether a backend runs a torch module in this process."""
    return isinstance(lm, HFLM) and isinstance(lm.model, torch.nn.Module)


def without_dropout(lm: LM) -> AbstractContextManager[None]:
    """Keep a local model in evaluation mode while the context lasts."""
    return evaluating(lm.model) if has_module(lm) else nullcontext()


def send(lm: LM, kind: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Call `lm`'s method `kind` on requests, with no cache, progress bar or dropout."""
    method = getattr(lm, kind)
    quiet = {"disable_tqdm": True} if "disable_tqdm" in inspect.signature(method).parameters else {}
    # The harness would cache every answer, under keys that ignore which model gave it.
    hook, lm.cache_hook = getattr(lm, "cache_hook", CacheHook(None)), CacheHook(None)
    try:
        with without_dropout(lm):
            return list(method([Instance(kind, {}, own, 0) for own in arguments], **quiet))
    finally:
        lm.cache_hook = hook
