"""Finds the engine behind a model of the harness that does not run its weights for us."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.api_models import TemplateAPI
from lm_eval.models.gguf import GGUFLM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.utils import RemoteTokenizer
from transformers import PreTrainedTokenizerBase

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.harness.requests import has_module, send, without_dropout
from lm_eval_kprobe.models.base import Model, Origin
from lm_eval_kprobe.models.engines.base import BadReplyError, Engine, TokenQuery
from lm_eval_kprobe.models.engines.client import Client
from lm_eval_kprobe.models.engines.llama_cpp import LlamaServer, llama_generator, routed
from lm_eval_kprobe.models.engines.model import EngineModel
from lm_eval_kprobe.models.engines.text import ContextAndAnswer, TextRequestModel
from lm_eval_kprobe.models.engines.vllm import CompletionsServer, Vllm
from lm_eval_kprobe.models.queries import Floats
from lm_eval_kprobe.models.tokens import (
    ANCHOR,
    TELLING_TEXTS,
    FunctionEncoder,
    TextEncoder,
    Tokens,
    TransformersEncoder,
)

_FEWEST_IN_FLIGHT = 4


def served_origin(lm: LM, origin: Origin) -> Origin:
    """Return the model's description with a GGUF server's own model name and text generator.

    Also refuse vLLM with data_parallel_size.
    """
    if _is_vllm(lm) and lm.data_parallel_size > 1:
        raise KprobeError(
            "With data_parallel_size, the harness would load the model again for each of thousands "
            "of calls. Start `vllm serve MODEL --data-parallel-size N`, and use --model "
            "local-completions."
        )
    if not isinstance(lm, GGUFLM):
        return origin
    client = _client(lm)
    name = _model_card(client, client.model).get("id", origin.name)
    return replace(origin, name=name, generator=llama_generator(client, client.optional("/props")))


def llama_properties(lm: LM) -> dict[str, Any]:
    """Return a gguf backend's server properties (/props), or {} for any other backend."""
    return _client(lm).optional("/props") if isinstance(lm, GGUFLM) else {}


def served_model(lm: LM, origin: Origin, *, force_harness: bool) -> Model:
    """Open a model that another program runs, on the fastest path that its backend allows."""
    origin = served_origin(lm, origin)
    is_gguf = isinstance(lm, GGUFLM)
    client = _client(lm) if is_gguf or (_speaks_completions(lm) and not force_harness) else None
    card = _model_card(client, getattr(lm, "model", None)) if client else {}
    if client and card.get("owned_by") == "llamacpp":
        if force_harness:
            raise KprobeError('llama-server ignores `echo`. Remove the option scorer: "harness".')
        return _llama_model(lm, client, card["id"], origin)
    if client and is_gguf:
        log.warning(
            "%s is no llama-server, so it gets one request per answer. For vLLM, use --model "
            "local-completions.",
            client.root,
        )
    encoder = _encoder(lm)
    if encoder and client and not is_gguf and lm.tokenized_requests:
        engine = _completions_server(lm, client, str(card.get("owned_by", "unknown")), encoder)
        length = min(_max_length(lm), card.get("max_model_len") or sys.maxsize)
    elif encoder is None or not _takes_tokens(lm):
        return _text_model(lm, encoder, origin)
    elif _is_vllm(lm) and not force_harness:
        engine, length = Vllm(lm.model, lm.lora_request), lm.max_length
    else:
        # A local model generates no token, and does not read the answer's last.
        engine, length = _HarnessEngine(lm), lm.max_length + (2 if isinstance(lm, HFLM) else 0)
    return EngineModel(
        engine,
        encoder,
        origin,
        prefix=_prefix_tokens(lm),
        length=length,
        module=lm.model if has_module(lm) else None,
        is_greedy=partial(_is_greedy, lm),
    )


def _is_vllm(lm: LM) -> bool:
    # By name, since importing the harness's class imports vLLM.
    return any(kind.__name__ == "VLLM" for kind in type(lm).__mro__)


def _speaks_completions(lm: LM) -> bool:
    """Tell whether a backend sends the requests of OpenAI's completions API."""
    return getattr(type(lm), "_create_payload", None) is LocalCompletionsAPI._create_payload


def _takes_tokens(lm: LM) -> bool:
    """Tell whether a backend can be sent token ids, which a plugin's own class may not take."""
    owner = type(lm).loglikelihood.__module__ if isinstance(lm, TemplateLM) else ""
    return owner.startswith("lm_eval") and lm.backend == "causal"


def _llama_model(lm: LM, client: Client, listed_name: str, origin: Origin) -> EngineModel:
    """Wrap the model of a llama.cpp server. If it serves several, take the one the user named."""
    client = routed(client, _wanted_model(lm))
    card = _model_card(client, client.model or listed_name)
    try:
        llama = LlamaServer(client, card["meta"]["n_vocab"])
    except (LookupError, TypeError) as error:
        problem = f"This llama-server does not tell what a run needs ({error!r}). Update it."
        raise KprobeError(problem) from error
    named, length = replace(origin, name=card["id"]), min(llama.length, _max_length(lm))
    return EngineModel(llama, llama.encoder, named, prefix=llama.prefix, length=length)


def _completions_server(lm: LM, client: Client, owner: str, encoder: TextEncoder) -> Engine:
    """Return the scorer for an OpenAI-style completions server. For vLLM, check its tokenizer."""
    if owner == "vllm":
        owner += f" {client.optional('/version').get('version', 'unknown')}"
        _require_same_tokenizer(client, lm.model, encoder)
    return CompletionsServer(client, lm.base_url, lm.model, engine=owner, batch=lm._batch_size)


def _client(lm: LM) -> Client:
    """Build our HTTP client with a backend's address, key, time-out and retries."""
    # After 0.4.13, the harness's gguf backend keeps the address as `server_url`.
    if not (address := getattr(lm, "server_url", None) or lm.base_url):
        raise KprobeError("Give the server's address as base_url in --model_args.")
    root = re.sub(r"/v1(/completions)?$", "", address.rstrip("/"))
    if isinstance(lm, GGUFLM):
        key = os.environ.get("LLAMA_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return routed(Client(root, headers), _wanted_model(lm))
    verify = lm.verify_certificate and (lm.ca_cert_path or True)
    in_flight = max(lm._concurrent, _FEWEST_IN_FLIGHT)
    return Client(root, lm.header, verify, lm.timeout, lm.max_retries, in_flight)


def _wanted_model(lm: LM) -> str | None:
    """Return the model name that the user gave the backend, or None if none is known."""
    given = getattr(lm, "stored_arguments", None) or {}
    name = getattr(lm, "model", None) or given.get("model") or given.get("pretrained")
    return str(name) if name else None


def _model_card(client: Client, name: str | None) -> dict[str, Any]:
    """Return the entry of /v1/models that has this name, or else the first."""
    listed = client.optional("/v1/models").get("data")
    cards = [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
    return next((card for card in cards if card.get("id") == name), cards[0] if cards else {})


def _require_same_tokenizer(client: Client, name: str, encoder: TextEncoder) -> None:
    """Raise an error if the server's tokenizer differs from ours, whose ids it would misread."""
    body = {"model": name, "prompt": TELLING_TEXTS[0], "add_special_tokens": False}
    served = client.optional("/tokenize", body).get("tokens")
    if served and [tuple(served)] != encoder.encode(TELLING_TEXTS[:1]):
        raise KprobeError(
            f"The server splits text into other tokens than the tokenizer given for {name}. "
            "Name the served model's own with tokenizer=NAME in --model_args."
        )


def _max_length(lm: LM) -> int:
    """Return the backend's context length, as the user gave it."""
    # The harness's API client has taken one off what the user gave.
    return int(lm.max_length) + isinstance(lm, TemplateAPI)


def _prefix_tokens(lm: LM) -> Tokens:
    """Return the token that stands in for an empty context, or raise if there is none."""
    if lm.prefix_token_id is None:
        raise KprobeError(
            "The tokenizer has no token to start a text with. Name one with prefix_token_id, or "
            "for a server custom_prefix_token_id, in --model_args."
        )
    return (lm.prefix_token_id,)


def _encoder(lm: LM) -> TextEncoder | None:
    """Wrap a backend's tokenizer for scoring, or return None if it has none."""
    tokenizer = getattr(lm, "tokenizer", None)
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        # These two leave BOS out by default, where `hf` adds it if the tokenizer does.
        omits_by_default = isinstance(lm, TemplateAPI) or type(lm).__name__ == "SGLangLM"
        adds_special = omits_by_default or getattr(lm, "add_bos_token", None) is not False
        return TransformersEncoder(tokenizer, add_special=adds_special)
    if tokenizer is None:
        return None
    encode = partial(lm.tok_encode, add_special_tokens=False)
    encoder = FunctionEncoder(encode, _special_tokens(tokenizer))
    if isinstance(tokenizer, RemoteTokenizer):
        body = {"prompt": ANCHOR, "add_special_tokens": True}
        encoder.find_special_tokens(_client(lm).request("/tokenize", body)["tokens"])
    return encoder


def _special_tokens(tokenizer: Any) -> set[str]:
    """Return the texts of the special tokens, for any backend's kind of tokenizer."""
    if isinstance(tokenizer, RemoteTokenizer):
        return set(filter(None, (tokenizer.bos_token, tokenizer.eos_token)))
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        return set(getattr(tokenizer, "special_tokens_set", ()))
    added = tokenizer.added_tokens_decoder  # Mistral's is a stub
    special = [t.content for t in added.values() if t.special] if isinstance(added, dict) else []
    return {*special, *tokenizer.all_special_tokens}


def _text_model(lm: LM, encoder: TextEncoder | None, origin: Origin) -> TextRequestModel:
    """Open a model that is scored through the harness's requests of text pairs."""
    window = getattr(lm, "max_length", None)
    if window and not isinstance(lm, HFLM):
        window -= 2  # servers also count the answer's last token, and one that they generate
    special_tokens = _special_tokens(getattr(lm, "tokenizer", None))

    def loglikelihood_of_pairs(pairs: Sequence[ContextAndAnswer]) -> list[float]:
        return [logprob for logprob, _ in send(lm, "loglikelihood", pairs)]

    return TextRequestModel(
        loglikelihood_of_pairs, encoder, origin, special_tokens=special_tokens, window=window
    )


class _HarnessEngine(Engine):
    """Scores through the harness's own requests, which give only each answer's total."""

    gives_totals_only = True

    def __init__(self, lm: TemplateLM) -> None:
        self._lm = lm

    def answer_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        """Return an array per answer, all 0 but for its last entry: the total log-probability."""
        self.requests_sent += len(questions)
        scored = zip(questions, _score_tokens(self._lm, questions), strict=True)
        return [np.append(np.zeros(len(answer) - 1), total) for (_, answer), (total, _) in scored]


def _is_greedy(lm: TemplateLM, questions: Sequence[TokenQuery]) -> list[bool]:
    """Tell for each query whether greedy decoding of its prefix gives its answer."""
    return [is_greedy for _, is_greedy in _score_tokens(lm, questions)]


def _score_tokens(lm: TemplateLM, questions: Sequence[TokenQuery]) -> list[tuple[float, bool]]:
    """Return each query's (log-probability, is greedy) from the harness, without caching."""
    requests = [(None, list(context), list(answer)) for context, answer in questions]
    try:
        with without_dropout(lm):
            return list(lm._loglikelihood_tokens(requests, disable_tqdm=True))
    except (KeyError, TypeError) as error:
        if not isinstance(lm, TemplateAPI):
            raise
        raise BadReplyError(f"its reply to `echo` lacks the scores ({error!r:.60})") from error
