"""Lets a GGUF model write. The harness's own client would ignore the limit on tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lm_eval_kprobe.models.engines.client import Client
from lm_eval_kprobe.models.engines.llama_cpp import LlamaEncoder
from lm_eval_kprobe.models.writing import Decoding, Reply, Writer

# llama-server shows this template, its own, for a file that has none.
_STAND_IN_TEMPLATE = "{%- for message in messages -%}\n  {{- '<|im_start|>' + message.role"


def llama_writer(client: Client, properties: Mapping[str, Any]) -> Writer:
    """`properties` are llama-server's. Other servers of GGUF files have none, and get raw text."""
    if not properties:
        return Writer(partial(_write, client))
    encoder, template = LlamaEncoder(client), properties.get("chat_template")

    def as_turn(prompt: str) -> str:
        return encoder.render_chat([{"role": "user", "content": prompt}], {})

    return Writer(
        partial(_write, replace(client, in_flight=properties["total_slots"])),
        as_turn=as_turn if template and not template.startswith(_STAND_IN_TEMPLATE) else None,
        count_tokens=lambda text: len(encoder.opening + encoder.encode_special(text)),
        window=properties["default_generation_settings"]["n_ctx"],
        special_tokens=set(filter(None, (properties["bos_token"], properties["eos_token"]))),
    )


def _write(client: Client, texts: Sequence[str], decoding: Decoding) -> list[Reply]:
    settings = {"max_tokens": decoding.max_tokens, "stop": decoding.stop}
    greedy = {"temperature": 0, "repeat_penalty": 1}

    def ask(text: str) -> Reply:
        (choice,) = client.post("/v1/completions", {"prompt": text, **settings, **greedy})[
            "choices"
        ]
        return Reply(choice["text"], cut_off=choice["finish_reason"] == "length")

    return client.each(ask, texts)
