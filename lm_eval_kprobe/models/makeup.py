"""Describes what a model is made of besides its weights: its makeup.

Runs record the makeup, caches are keyed by it, and `kprobe check` names how two differ.
"""

import json
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError
from transformers import GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.models.queries import Makeup

# These say where and how a model was saved or trained, and change no answer.
_INCIDENTAL = {
    "_commit_hash",
    "_from_model_config",
    "_name_or_path",
    "architectures",
    "auto_mapping",
    "base_model_name_or_path",
    "dtype",
    "id2label",
    "inference_mode",
    "label2id",
    "pad_token_id",
    "peft_version",
    "revision",
    "transformers_version",
    "use_cache",
}
_REPLY_MARK = "90001"


def network_makeup(config: PretrainedConfig, adapters: Mapping[str, Any]) -> Makeup:
    """Describe a model's config, and the configs of its PEFT adapters by name."""
    adapter = {
        key.removeprefix("default."): value
        for key, value in _flat({name: own.to_dict() for name, own in adapters.items()}).items()
        if value  # PEFT has many options that are off, and each release adds some
    }
    return {"config": _flat(json.loads(config.to_json_string(use_diff=False))), "adapter": adapter}


def text_makeup(tokenizer: PreTrainedTokenizerBase, generation: GenerationConfig | None) -> Makeup:
    """Describe a tokenizer, its chat template and end tokens, and any generation settings."""
    template = getattr(tokenizer, "chat_template", None)
    makeup: Makeup = {
        "tokenizer": {"size": len(tokenizer), "hash": _tokenizer_hash(tokenizer)},
        "chat template": {"text": template, "after_reply": template and _after_reply(tokenizer)},
        "end tokens": {"tokenizer": _token_texts(tokenizer, tokenizer.eos_token_id)},
    }
    if generation is not None:
        settings = _flat(json.loads(generation.to_json_string()))
        end_ids = settings.pop("eos_token_id", None)
        makeup["end tokens"]["generation"] = _token_texts(tokenizer, end_ids)
        makeup["generation settings"] = {k: v for k, v in settings.items() if v is not False}
    return makeup


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings to dotted keys, without None and keys that affect no output."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key in _INCIDENTAL or value is None:
            continue
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            ordered = sorted(value) if isinstance(value, set) else value
            flat[f"{prefix}{key}"] = json.loads(json.dumps(ordered, default=str))
    return flat


def _tokenizer_hash(tokenizer: PreTrainedTokenizerBase) -> str:
    """Hash a fast tokenizer's whole definition, or a slow one's vocabulary."""
    if (core := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return digest(tokenizer.get_vocab())
    # Each call of the tokenizer sets these two anew.
    core.no_padding()
    core.no_truncation()
    return digest(core.to_str())


def _after_reply(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Return the text that the chat template puts after an assistant's reply, or None."""
    turns = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": _REPLY_MARK}]
    try:
        text = str(tokenizer.apply_chat_template(turns, tokenize=False))
    except (TemplateError, ArithmeticError, LookupError, TypeError, ValueError):
        return None
    return text.rpartition(_REPLY_MARK)[2] if _REPLY_MARK in text else None


def _token_texts(tokenizer: PreTrainedTokenizerBase, ids: int | list[int] | None) -> list[str]:
    """Return each token id's vocabulary string, or the id as text if it is out of range."""
    listed = [ids] if isinstance(ids, int) else ids or []
    return [
        str(tokenizer.convert_ids_to_tokens(i) if 0 <= i < len(tokenizer) else i) for i in listed
    ]
