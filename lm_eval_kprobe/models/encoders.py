"""The tokenizers that backends offer, behind one interface."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.tokens import (
    ANCHOR,
    NO_CHAT_TEMPLATE,
    TextEncoder,
    Tokens,
    require_plain_text,
)

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

# In the notation of byte-level and SentencePiece vocabularies: a character, then a space.
_BEFORE_INNER_SPACE = re.compile("(.)(?=[ \u0120\u2581])", re.DOTALL)


class TransformersEncoder(TextEncoder):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, add_special: bool = True) -> None:
        self.tokenizer = tokenizer
        self.unknown_id = tokenizer.unk_token_id
        # Mistral's own backend never reads special tokens out of text, and rejects the argument.
        is_mistral = type(tokenizer).__name__ == "MistralCommonBackend"
        self._as_text = {} if is_mistral else {"split_special_tokens": True}
        self._is_stock = _is_stock(tokenizer)
        if add_special:
            self.find_special_tokens(tokenizer.encode(ANCHOR))

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        if not self._is_stock:
            return [tuple(ids) for ids in self._tokenise(texts)["input_ids"]] if texts else []
        # What transformers does, without the offsets and the checks that take most of its time.
        core = self.tokenizer.backend_tokenizer
        core.no_padding()
        core.no_truncation()
        core.encode_special_tokens = True
        return [tuple(e.ids) for e in core.encode_batch_fast(list(texts), add_special_tokens=False)]

    def encode_special(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def render_chat(self, turns: list[dict[str, str]], template_args: Mapping[str, Any]) -> str:
        if not self.tokenizer.chat_template:
            raise KprobeError(NO_CHAT_TEMPLATE)
        return str(self.tokenizer.apply_chat_template(turns, tokenize=False, **template_args))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def layout(self, text: str) -> list[tuple[int, int, int]]:
        """Return each token's first and last character offset, and the number of its word."""
        encoding = self._tokenise([text]).encodings[0]
        return [
            (*span, word) for span, word in zip(encoding.offsets, encoding.word_ids, strict=True)
        ]

    def may_merge_with_space(self, token: int) -> bool:
        return self.tokenizer.convert_ids_to_tokens(token)[-1] in self._merging_characters

    @cached_property
    def _merging_characters(self) -> frozenset[str]:
        vocabulary = self.tokenizer.get_vocab()
        return frozenset(
            character
            for token in vocabulary
            for character in _BEFORE_INNER_SPACE.findall(str(token))
        )

    def _tokenise(self, texts: Sequence[str]) -> BatchEncoding:
        return self.tokenizer(
            list(texts),
            add_special_tokens=False,
            **self._as_text,
            return_attention_mask=False,
            verbose=False,
        )


def _is_stock(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Tell whether the `tokenizers` library does all the work, with no Python code before it."""
    from transformers import PreTrainedTokenizerFast

    return isinstance(tokenizer, PreTrainedTokenizerFast) and all(
        getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name, None)
        for name in ("__call__", "_encode_plus")
    )


class FunctionEncoder(TextEncoder):
    """For backends that offer only a function from text to tokens."""

    def __init__(
        self, encode_one: Callable[[str], Sequence[int]], special_tokens: Collection[str]
    ) -> None:
        self._encode_one, self._special_tokens = encode_one, special_tokens

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        for text in texts:
            require_plain_text(text, self._special_tokens)
        return [tuple(self._encode_one(text)) for text in texts]
