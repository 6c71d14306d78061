"""Lets any model of the harness generate text, through its `generate_until`."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.api_models import JsonChatStr, TemplateAPI
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalChatCompletion
from transformers import PreTrainedTokenizerBase

from lm_eval_kprobe.common import KprobeError, first_line, log
from lm_eval_kprobe.harness.requests import has_module, send
from lm_eval_kprobe.models.generation import (
    THINKING_ENDS,
    THINKING_STARTS,
    Decoding,
    Generator,
    Reply,
)

# A checkpoint's generation_config.json may set these. The penalty would punish copying a new fact.
_PLAIN_GREEDY = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "num_beams": 1}
# Some APIs refuse an empty list of stop texts.
_NEVER_WRITTEN = "<|endoftext|>"


def restore_output_layer(lm: HFLM) -> None:
    """Undo the harness's `tie_weights()`, after which Flan-T5 and T5 1.1 write nonsense.

    transformers 5 marks every T5 as tied, and unties it on loading if the checkpoint differs.
    """
    head, embeddings = lm.model.get_output_embeddings(), lm.model.get_input_embeddings()
    untied = lm.model.get_expanded_tied_weights_keys().keys() - lm.model.all_tied_weights_keys
    if "lm_head.weight" not in untied or head.weight is not embeddings.weight:
        return
    if not isinstance(lm.pretrained, str):
        raise KprobeError(
            "The harness has replaced this model's output layer by its embeddings. Load the model "
            "again, and set model.config.tie_word_embeddings = False before you pass it."
        )
    log.warning("The harness replaced the output layer of %s. Reading it again.", lm.pretrained)
    saved = lm.AUTO_MODEL_CLASS.from_pretrained(
        lm.pretrained, revision=lm.revision, dtype=head.weight.dtype
    )
    head.weight = saved.get_output_embeddings().to(head.weight.device).weight


def is_chat_api(lm: LM) -> bool:
    # Anthropic's does not derive from the others' class.
    return isinstance(lm, LocalChatCompletion) or hasattr(lm, "anthropic_version")


def is_seq2seq(lm: LM) -> bool:
    return getattr(lm, "backend", None) == "seq2seq"


def generator_for(lm: LM) -> Generator:
    """Build the generator for any model of the harness."""
    if is_chat_api(lm):
        return Generator(partial(_generate_by_api, lm), as_turn=str, only_chats=True)
    if is_seq2seq(lm) and has_module(lm):
        restore_output_layer(lm)
    ask = partial(_generate_by_api if isinstance(lm, TemplateAPI) else _generate_locally, lm)
    if (tokenizer := getattr(lm, "tokenizer", None)) is None:
        return Generator(ask)
    window = getattr(lm, "max_length", None)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        return Generator(ask, count_tokens=lambda text: len(lm.tok_encode(text)), window=window)
    return Generator(
        ask,
        as_turn=partial(_as_turn, lm) if getattr(tokenizer, "chat_template", None) else None,
        count_tokens=lambda text: len(tokenizer.encode(text, verbose=False)),
        window=window,
        reply_shares_window=not is_seq2seq(lm),
        special_tokens=tuple(tokenizer.all_special_tokens),
    )


def _as_turn(lm: LM, prompt: str) -> str:
    turns = [{"role": "user", "content": prompt}]
    # An API's method may leave the template to the server, and some backends have no method.
    if isinstance(lm, TemplateAPI) or type(lm).apply_chat_template is LM.apply_chat_template:
        return str(
            lm.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        )
    return str(lm.apply_chat_template(turns))


def _generate(lm: LM, texts: Sequence[object], decoding: Decoding, **more: object) -> list[str]:
    settings = {"max_gen_toks": decoding.max_tokens, "do_sample": False, **more}
    # Each request gets its own list, to which the harness adds.
    requests = [(text, {"until": list(decoding.stop), **settings}) for text in texts]
    return send(lm, "generate_until", requests)


def _generate_locally(lm: LM, texts: Sequence[str], decoding: Decoding) -> list[Reply]:
    """Generate in this process. A reply that has `max_tokens` tokens counts as cut off."""
    written = _generate(lm, texts, decoding, **(_PLAIN_GREEDY if has_module(lm) else {}))
    if not isinstance(tokenizer := getattr(lm, "tokenizer", None), PreTrainedTokenizerBase):
        return list(map(Reply, written))
    replies = []
    for text in written:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        cut_off = len(tokens) >= decoding.max_tokens
        if cut_off and is_seq2seq(lm):  # the harness lets it write as much again as it read
            text = tokenizer.decode(tokens[: decoding.max_tokens])
        # The harness removes thinking that has ended, so a reply of full length is still thinking.
        thinks = getattr(lm, "think_end_token", None) and decoding.chat and cut_off
        is_marked = THINKING_STARTS in text or THINKING_ENDS in text
        replies.append(Reply(THINKING_STARTS + text if thinks and not is_marked else text, cut_off))
    return replies


def _generate_by_api(lm: TemplateAPI, texts: Sequence[str], decoding: Decoding) -> list[Reply]:
    from aiohttp import ClientError

    requests: Sequence[object] = texts
    if is_chat_api(lm):
        requests = [JsonChatStr(json.dumps([{"role": "user", "content": t}])) for t in texts]
        decoding = replace(decoding, stop=decoding.stop or (_NEVER_WRITTEN,))
    # As under `hf`: raw text gets the tokenizer's BOS, and a chat template writes its own.
    usual, lm.add_bos_token = lm.add_bos_token, not decoding.chat
    try:
        with _noting_cut_replies(lm) as cut_off:
            return [Reply(text, text in cut_off) for text in _generate(lm, requests, decoding)]
    except (OSError, ClientError) as error:
        raise KprobeError(
            f"The API gave no reply ({first_line(error)}). Check base_url, the key and the "
            "model's name, and any message of the server above. With --use_cache, a new run "
            "goes on from here."
        ) from error
    finally:
        lm.add_bos_token = usual


@contextmanager
def _noting_cut_replies(lm: TemplateAPI) -> Iterator[set[str]]:
    """Collect the replies that ended at the limit. The API says which, but the harness drops it."""
    parse: Callable[..., list[str | None]] = lm.parse_generations
    cut_off: set[str] = set()

    def parse_and_note(outputs: Any, **more: Any) -> list[str | None]:
        # Gateways may send an error with the status 200. The harness takes it for an empty reply.
        if isinstance(outputs, dict) and outputs.get("error"):
            raise ConnectionError(outputs["error"])
        texts = list(map(_as_text, parse(outputs=outputs, **more)))
        ends = outputs.get("choices", [outputs]) if isinstance(outputs, dict) else []
        for text, end in zip(texts, sorted(ends, key=lambda e: e.get("index", 0)), strict=False):
            if end.get("finish_reason") == "length" or end.get("stop_reason") == "max_tokens":
                cut_off.add(text or "")
        return texts

    lm.parse_generations = parse_and_note
    try:
        yield cut_off
    finally:
        del lm.parse_generations


def _as_text(content: str | list[dict[str, Any]] | None) -> str | None:
    """Some APIs give a reply in parts, of which the thinking has no `text`."""
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content
