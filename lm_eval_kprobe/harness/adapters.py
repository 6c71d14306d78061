"""Wraps a model of the harness as a `Model`, on the fastest path that it allows."""

import os
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from lm_eval.api.model import LM
from lm_eval.api.registry import model_registry
from lm_eval.models.huggingface import HFLM
from lm_eval.models.mistral3 import Mistral3LM
from torch import distributed
from transformers import PretrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from lm_eval_kprobe.common import KprobeError, warn_once
from lm_eval_kprobe.harness.apis import is_chat_api
from lm_eval_kprobe.harness.batches import BatchedGeneration, tokens_per_pass
from lm_eval_kprobe.harness.engines import llama_properties, served_model, served_origin
from lm_eval_kprobe.harness.generators import generator_for, is_seq2seq
from lm_eval_kprobe.harness.requests import has_module
from lm_eval_kprobe.models.base import Model, Origin
from lm_eval_kprobe.models.causal import CausalModel
from lm_eval_kprobe.models.local.decoder import LocalCausalModel
from lm_eval_kprobe.models.local.forward import unwrapped
from lm_eval_kprobe.models.local.masked import MaskedModel, is_masked
from lm_eval_kprobe.models.local.network import Network
from lm_eval_kprobe.models.makeup import network_makeup, text_makeup
from lm_eval_kprobe.models.queries import Makeup
from lm_eval_kprobe.models.reading.reader import READER_HEAD, ReaderModel, is_reader
from lm_eval_kprobe.models.text_only import TextOnlyModel
from lm_eval_kprobe.models.tokens import NO_CHAT_TEMPLATE, TransformersEncoder
from lm_eval_kprobe.options import Options
from lm_eval_kprobe.running.outcome_cache import Store
from lm_eval_kprobe.running.runner import Runner
from lm_eval_kprobe.running.task_run import Ranks


def model_for(lm: LM, options: Options) -> Model:
    """Wrap a harness model as a `Model`, following a task's options `scorer` and `chat`."""
    return open_model(lm, force_harness=options.scorer == "harness", chat=bool(options.chat))


def open_model(
    lm: LM, *, force_harness: bool = False, chat: bool = False, only_generates: bool = False
) -> Model:
    """Wrap an lm-eval model in our `Model` interface, using the fastest way to score it.

    `force_harness` scores only through lm-eval's `loglikelihood`. `chat` scores texts as replies in
    the chat template. `only_generates` wraps a server as a model that gives no scores.
    """
    if holds_reader(lm):
        _require_head(lm, "question-answering model", READER_HEAD, f"{READER_HEAD}Simple")
        return local_model(lm)
    if _has_transformers_config(lm) and is_masked(lm.config):
        expected = MODEL_FOR_MASKED_LM_MAPPING_NAMES.get(lm.config.model_type, "ForMaskedLM")
        _require_head(lm, "masked language model", "ForMaskedLM", expected)
        if force_harness or chat:
            option = "chat: true" if chat else 'scorer: "harness"'
            raise KprobeError(
                f"A masked model does not read left to right, so {option} cannot run it. "
                "Remove that option."
            )
        return local_model(lm)
    if is_chat_api(lm) or is_seq2seq(lm) or (only_generates and not _runs_directly(lm)):
        return _text_only_model(lm)
    is_direct = _runs_directly(lm) and not force_harness
    model = local_model(lm) if is_direct else _served(lm, force_harness)
    if not chat:
        return model
    if not isinstance(model, CausalModel):
        raise KprobeError(NO_CHAT_TEMPLATE)
    return model.in_chat(getattr(lm, "chat_template_args", None) or {})


def _served(lm: LM, force_harness: bool) -> Model:
    """Return a `Model` for a backend such as vLLM or a server, built once and kept on `lm`."""
    opened: dict[bool, Model] = vars(lm).setdefault("_kprobe_served", {})
    if force_harness not in opened:
        opened[force_harness] = served_model(lm, _origin(lm), force_harness=force_harness)
    return opened[force_harness]


def _text_only_model(lm: LM) -> Model:
    """Wrap a model as one that generates, and gives no scores."""
    origin = served_origin(lm, _origin(lm))
    what = "behind an API that gives none"
    if is_seq2seq(lm):
        what = "a sequence-to-sequence model, which does not continue a text"
    return TextOnlyModel(origin, f"{origin.name} is {what}", lm.model if has_module(lm) else None)


def _has_transformers_config(lm: LM) -> bool:
    return isinstance(lm, HFLM) and isinstance(lm.config, PretrainedConfig)  # mamba_ssm's is a dict


def holds_reader(lm: LM) -> bool:
    """Tell whether `lm` holds an extractive question-answering model, by config or class."""
    loaded = type(unwrapped(vars(lm).get("_model"))).__name__
    return _has_transformers_config(lm) and (is_reader(lm.config) or READER_HEAD in loaded)


def _runs_directly(lm: LM) -> bool:
    """Tell whether we can call the weights ourselves, as with the stock `hf` backend."""
    return (
        _has_transformers_config(lm)
        and has_module(lm)
        and type(lm)._model_call in (HFLM._model_call, Mistral3LM._model_call)
        and lm.backend == "causal"
    )


def local_model(lm: HFLM) -> Model:
    """Return the `Model` that runs `lm`'s weights directly, built once and cached on `lm`."""
    if not hasattr(lm, "_kprobe_model"):
        lm._kprobe_model = _build_local_model(lm)
    model: Model = lm._kprobe_model
    return model


def _build_local_model(lm: HFLM) -> Model:
    """Wrap the weights as a reader, a masked model or a causal one, as the config says."""
    tokens = tokens_per_pass(lm)
    if holds_reader(lm):
        if lm.mixed_precision_dtype:
            raise KprobeError("A reader takes no mixed_precision_dtype. Give dtype in its place.")
        origin = replace(_origin(lm), generator=None)
        return ReaderModel(
            lm.model, lm.tokenizer, origin, window=lm.max_length, tokens_per_pass=tokens
        )
    causal, autocast = not is_masked(lm.config), lm.mixed_precision_dtype
    network = Network(lm.model, causal=causal, tokens_per_pass=tokens, autocast=autocast)
    if not causal:
        encoder, origin = TransformersEncoder(lm.tokenizer), replace(_origin(lm), generator=None)
        return MaskedModel(network, encoder, origin, window=lm.max_length)
    encoder = TransformersEncoder(lm.tokenizer, add_special=lm.add_bos_token is not False)
    return LocalCausalModel(
        network, encoder, _origin(lm), prefix=(lm.prefix_token_id,), window=lm.max_length
    )


def _require_head(lm: HFLM, kind: str, *endings: str) -> None:
    """Raise an error unless the loaded model's class name ends in one of `endings`."""
    head = type(unwrapped(lm.model)).__name__
    if not head.endswith(endings):
        raise KprobeError(
            f"{model_name(lm)} is a {kind}, but it was loaded as {head}, whose "
            "scores would mean nothing. Use --model kprobe, with the same --model_args."
        )


def _origin(lm: LM) -> Origin:
    """Collect an lm-eval model's name, backend, loading arguments and means of generating."""
    generator = generator_for(lm)
    if has_module(lm):
        generator = replace(generator, send=BatchedGeneration(lm, generator.send))
    arguments = getattr(lm, "stored_arguments", None)
    return Origin(model_name(lm), _backend_name(lm), generator, arguments, partial(makeup_of, lm))


def makeup_of(lm: LM) -> Makeup:
    """Return a model's config, adapter, tokenizer and chat template, as far as visible."""
    if template := (served := llama_properties(lm)).get("chat_template"):
        return {
            "chat template": {"text": template},
            "end tokens": {"tokenizer": [served.get("eos_token")]},
        }
    makeup, generation = {}, None
    if has_module(lm) and _has_transformers_config(lm):
        makeup = network_makeup(lm.model.config, getattr(lm.model, "peft_config", {}))
        generation = getattr(lm.model, "generation_config", None)
    elif isinstance(config := getattr(lm, "_config", None), PretrainedConfig):  # as under vLLM
        makeup = {"config": network_makeup(config, {})["config"]}
    if isinstance(tokenizer := getattr(lm, "tokenizer", None), PreTrainedTokenizerBase):
        makeup |= text_makeup(tokenizer, generation)
    return makeup


def _backend_name(lm: LM) -> str:
    """Return the name of `lm`'s backend as `--model` takes it, or else its class name."""
    kind = type(lm)
    names = (
        name
        for name, target in model_registry.items()
        if target is kind or str(getattr(target, "value", target)).endswith(f":{kind.__name__}")
    )
    # Of several, take the one in the class's own name, or else the shortest.
    lower = kind.__name__.lower()
    return min(names, key=lambda name: (name not in lower, len(name)), default=kind.__name__)


def model_name(lm: LM) -> str:
    """Return the name that runs record. A model with an adapter goes by the adapter's."""
    if isinstance(lm, HFLM):
        name = lm.config.name_or_path if _has_transformers_config(lm) else lm.pretrained
        name = str(name or type(unwrapped(lm.model)).__name__)
        if isinstance(lm.pretrained, str):
            return str(lm.peft or lm.delta or name)
        return f"{name} + adapter" if getattr(lm.model, "peft_config", None) else name
    if adapter := getattr(lm, "lora_request", None):  # vLLM's
        return str(adapter.lora_path)
    served = getattr(lm, "model", None)
    if isinstance(served, str):
        return served
    return str(getattr(getattr(lm, "tokenizer", None), "name_or_path", type(lm).__name__))


def runner_for(lm: LM, store: Store | None = None) -> Runner:
    """Return a runner for a model. Without a `store`, it caches where `--use_cache` says."""
    if isinstance(lm, HFLM):
        _require_distinct_ranks(lm)
    if store is None:
        store = getattr(getattr(lm, "cache_hook", None), "dbdict", None)
    return Runner(
        partial(open_model, lm),
        store,
        Ranks(lm.rank, lm.world_size, _gather_everywhere if lm.world_size > 1 else list),
    )


def _require_distinct_ranks(lm: HFLM) -> None:
    """Raise if two distributed processes have one rank. Warn if they don't share the work."""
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
    """Join the lists of all processes, and give each of them the result."""
    gathered: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(gathered, mine)
    return list(chain.from_iterable(gathered))
