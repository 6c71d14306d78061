"""Lets any model of the harness generate text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from jinja2 import TemplateError
from lm_eval.api.model import LM
from lm_eval.models.api_models import TemplateAPI
from lm_eval.models.huggingface import HFLM
from transformers import PreTrainedTokenizerBase

from lm_eval_kprobe.common import KprobeError, first_line, log
from lm_eval_kprobe.harness.apis import ApiSender, is_chat_api
from lm_eval_kprobe.harness.requests import has_module, send
from lm_eval_kprobe.models.generation import (
    THINKING_ENDS,
    THINKING_STARTS,
    Decoding,
    Generator,
    Reply,
    Turns,
    thinking_tokens,
)

# A checkpoint's generation_config.json may set these. The penalty would punish copying a new fact.
_PLAIN_GREEDY = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "num_beams": 1}


def restore_output_layer(lm: HFLM) -> None:
    """Reload a T5's output layer if the harness has wrongly tied it to the embeddings.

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


def is_seq2seq(lm: LM) -> bool:
    return getattr(lm, "backend", None) == "seq2seq"


def generator_for(lm: LM) -> Generator:
    """Build the generator for any model of the harness."""
    if is_seq2seq(lm) and has_module(lm):
        restore_output_layer(lm)
    tokenizer = getattr(lm, "tokenizer", None)
    generator = Generator(partial(_generate_locally, lm))
    if isinstance(lm, TemplateAPI):
        api = ApiSender(lm, keeps_special_tokens=bool(_thinking_ids(tokenizer)))
        generator = Generator(api, describe=api.describe)
    if is_chat_api(lm):
        return replace(generator, as_turn=str, only_chats=True)
    if tokenizer is None:
        return generator
    generator = replace(generator, window=getattr(lm, "max_length", None))
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        return replace(generator, count_tokens=lambda text: len(lm.tok_encode(text)))
    if getattr(tokenizer, "chat_template", None):
        generator = generator.with_template(partial(_render_chat, lm))
    return replace(
        generator,
        count_tokens=lambda text: len(tokenizer.encode(text, verbose=False)),
        reply_shares_window=not is_seq2seq(lm),
        special_tokens=tuple(tokenizer.all_special_tokens),
    )


def _render_chat(lm: LM, turns: Turns) -> str:
    """Apply the model's chat template, or raise an error if it refuses these turns."""
    # An API's method may leave the template to the server, and some backends have no method.
    # The method of `hf` would silently drop a system prompt that the template refuses.
    has_method = type(lm).apply_chat_template is not LM.apply_chat_template
    render = partial(lm.tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
    try:
        rendered = render(turns, **getattr(lm, "chat_template_args", None) or {})
        if has_method and not isinstance(lm, TemplateAPI):
            rendered = lm.apply_chat_template(turns)
    except TemplateError as error:
        fix = "Remove the system prompt" if len(turns) > 1 else "Set the option chat to false"
        raise KprobeError(
            f"The model's chat template refuses the prompt ({first_line(error)}). {fix}."
        ) from error
    return str(rendered)


def _generate_locally(lm: LM, texts: Sequence[str], decoding: Decoding) -> list[Reply]:
    """Generate through the backend's `generate_until`, and mark replies that were cut off."""
    settings = decoding.with_user_settings(
        {
            "max_gen_toks": decoding.max_tokens,
            "do_sample": bool(decoding.gen_kwargs.get("temperature")),
            **(_PLAIN_GREEDY if has_module(lm) else {}),
        }
    )
    # Each request gets its own list, to which the harness adds.
    requests = [(text, {"until": list(decoding.stop), **settings}) for text in texts]
    try:
        with _keeping_thinking_tokens(lm):
            written = send(lm, "generate_until", requests)
    except (TypeError, ValueError) as error:
        if not decoding.gen_kwargs:
            raise
        raise KprobeError(f"The model refuses gen_kwargs ({first_line(error)}).") from error
    if not isinstance(tokenizer := getattr(lm, "tokenizer", None), PreTrainedTokenizerBase):
        return list(map(Reply, written))
    replies = []
    for text in written:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        is_marked = THINKING_STARTS.search(text) or THINKING_ENDS.search(text)
        # Some special tokens are gone from the text, so thinking that never ended also tells.
        cut_off = len(tokens) >= decoding.max_tokens or bool(is_marked and Reply(text).is_missing)
        if cut_off and is_seq2seq(lm):  # the harness lets it write as much again as it read
            text = tokenizer.decode(tokens[: decoding.max_tokens])
        # The harness removes thinking that has ended, so a reply of full length is still thinking.
        thinks = getattr(lm, "think_end_token", None) and decoding.chat and cut_off
        replies.append(Reply(f"<think>{text}" if thinks and not is_marked else text, cut_off))
    return replies


def _thinking_ids(tokenizer: Any) -> set[int]:
    """Return the ids of the special tokens that mark a model's thinking, as gpt-oss has."""
    added = getattr(tokenizer, "added_tokens_decoder", None)
    if not isinstance(added, dict):
        return set()
    special = {token.content: number for number, token in added.items() if token.special}
    return {special[mark] for mark in thinking_tokens(special)}


@contextmanager
def _keeping_thinking_tokens(lm: LM) -> Iterator[None]:
    """Keep the special tokens that mark thinking in the text that the harness decodes.

    Without them, the thinking would be joined to the answer.
    """
    if not (isinstance(lm, HFLM) and (kept := _thinking_ids(lm.tokenizer))):
        yield
        return
    dropped = {n for n, token in lm.tokenizer.added_tokens_decoder.items() if token.special} - kept

    def decode_keeping_thinking_tags(tokens: Any, skip_special_tokens: bool = True) -> str:
        if skip_special_tokens:
            tokens = [token for token in tokens if token not in dropped]
        return str(lm.tokenizer.decode(tokens, skip_special_tokens=False))

    lm.tok_decode = decode_keeping_thinking_tags
    try:
        yield
    finally:
        del lm.tok_decode
