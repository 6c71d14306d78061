"""Picks the best scorer for a harness model."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, CacheHook
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import simple_parse_args_string as parse_model_args
from transformers import PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.base import Scorer
from lm_eval_kprobe.models.chat import ChatOpening, ReplyEncoder, as_reply, chat_opening
from lm_eval_kprobe.models.engines.plain import BackendScorer, Loglikelihood, Pair
from lm_eval_kprobe.models.local.causal import CausalScorer
from lm_eval_kprobe.models.local.masked import MaskedScorer, is_masked
from lm_eval_kprobe.models.local.network import DEFAULT_TOKENS_PER_PASS, Network
from lm_eval_kprobe.models.tokens import FunctionEncoder, TextEncoder, TransformersEncoder
from lm_eval_kprobe.probes.base import Options

__all__ = ["LM", "choose_scorer", "local_scorer", "model_name", "parse_model_args", "scorer_for"]

_LARGEST_BATCH = 16


def scorer_for(lm: LM, options: Options) -> Scorer:
    return choose_scorer(lm, force_harness=options.scorer == "harness", chat=bool(options.chat))


def choose_scorer(lm: LM, *, force_harness: bool = False, chat: bool = False) -> Scorer:
    if isinstance(lm, HFLM) and is_masked(lm.config):
        _require_masked_head(lm)
        if force_harness or chat:
            option = "chat: true" if chat else 'scorer: "harness"'
            raise KprobeError(
                f"A masked model does not read left to right, so {option} cannot run it. "
                "Remove that option."
            )
        return local_scorer(lm)
    opening = _chat_opening(lm) if chat else None
    if force_harness or not _runs_directly(lm):
        return _backend_scorer(lm, opening)
    scorer = local_scorer(lm)
    if opening is None:
        return scorer
    encoder = ReplyEncoder(lm.tokenizer, opening, lm.tok_encode)
    return CausalScorer(scorer.network, encoder, prefix=encoder.opening, window=lm.max_length)


def _runs_directly(lm: LM) -> bool:
    # A subclass that changes how the model is called must be called in its own way.
    is_stock = isinstance(lm, HFLM) and type(lm)._model_call is HFLM._model_call
    return is_stock and lm.backend == "causal"


def _chat_opening(lm: LM) -> ChatOpening:
    template_args = getattr(lm, "chat_template_args", None) or {}
    return chat_opening(getattr(lm, "tokenizer", None), template_args)


def local_scorer(lm: HFLM) -> CausalScorer | MaskedScorer:
    """Return the scorer that runs the model directly. It is built, and checked, once."""
    if not hasattr(lm, "_kprobe_scorer"):
        lm._kprobe_scorer = _build_local_scorer(lm)
    scorer: CausalScorer | MaskedScorer = lm._kprobe_scorer
    return scorer


def _build_local_scorer(lm: HFLM) -> CausalScorer | MaskedScorer:
    batch = lm.batch_size
    if batch == "auto":
        batch = 1 if lm.device.type == "cpu" else _LARGEST_BATCH
    network = Network(
        lm.model,
        tokens_per_pass=min(batch, _LARGEST_BATCH) * DEFAULT_TOKENS_PER_PASS,
        autocast=lm.mixed_precision_dtype,
    )
    if is_masked(lm.config):
        return MaskedScorer(network, TransformersEncoder(lm.tokenizer), window=lm.max_length)
    encoder = TransformersEncoder(lm.tokenizer, add_special=lm.add_bos_token is not False)
    return CausalScorer(network, encoder, prefix=(lm.prefix_token_id,), window=lm.max_length)


def _require_masked_head(lm: HFLM) -> None:
    model = lm.model.get_base_model() if hasattr(lm.model, "get_base_model") else lm.model
    head = type(model).__name__
    expected = MODEL_FOR_MASKED_LM_MAPPING_NAMES.get(lm.config.model_type)
    if head != expected and not head.endswith("ForMaskedLM"):
        raise KprobeError(
            f"{model_name(lm)} is a masked language model, but it was loaded as {head}, whose "
            "scores would mean nothing. Use --model kprobe, with the same --model_args."
        )


def _backend_scorer(lm: LM, opening: ChatOpening | None) -> BackendScorer:
    tokenizer = getattr(lm, "tokenizer", None)
    encoder: TextEncoder | None = None
    special_tokens = set(getattr(tokenizer, "special_tokens_set", ()))
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        adds_special = getattr(lm, "add_bos_token", None) is not False
        encoder = TransformersEncoder(tokenizer, add_special=adds_special)
        if isinstance(added := tokenizer.added_tokens_decoder, dict):  # Mistral's is a stub
            special_tokens |= {token.content for token in added.values() if token.special}
        special_tokens |= set(tokenizer.all_special_tokens)
    elif tokenizer is not None:
        encoder = FunctionEncoder(partial(lm.tok_encode, add_special_tokens=False))
    window = getattr(lm, "max_length", None)
    if window and not isinstance(lm, HFLM):
        window -= 2  # servers also count the answer's last token, and vLLM one that it generates
    ask: Loglikelihood = partial(_loglikelihood, lm)
    if opening:
        ask, encoder = as_reply(ask, opening), ReplyEncoder(tokenizer, opening, lm.tok_encode)
    return BackendScorer(ask, encoder, special_tokens=special_tokens, window=window)


def _loglikelihood(lm: LM, pairs: Sequence[Pair]) -> list[float]:
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    has_bars = "disable_tqdm" in inspect.signature(lm.loglikelihood).parameters
    quiet: dict[str, Any] = {"disable_tqdm": True} if has_bars else {}
    # The harness would cache every pair, under keys that ignore which model answered.
    hook, lm.cache_hook = getattr(lm, "cache_hook", CacheHook(None)), CacheHook(None)
    try:
        return [logprob for logprob, _ in lm.loglikelihood(requests, **quiet)]
    finally:
        lm.cache_hook = hook


def model_name(lm: LM) -> str:
    if isinstance(lm, HFLM):
        return str(lm.config.name_or_path or type(lm.model).__name__)
    served = getattr(lm, "model", None)
    if isinstance(served, str):
        return served
    return str(getattr(getattr(lm, "tokenizer", None), "name_or_path", type(lm).__name__))
