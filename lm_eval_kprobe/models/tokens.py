"""Turns text into tokens. Text that spells a special token is tokenised as plain text."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, chain, compress, count
from operator import ne
from typing import TYPE_CHECKING, Any

from lm_eval_kprobe.common import KprobeError, digest
from lm_eval_kprobe.models.queries import UnscorableTextError

Tokens = tuple[int, ...]

# Any word serves: it stands in for the text before an answer.
ANCHOR = "a"
_UNMERGING_ANCHORS = ("q", "7")
_COMMONEST_PHRASES = ("one of the", "born in the", "went to be", "So it is", "yes, and", "No. The")
NO_CHAT_TEMPLATE = (
    "chat: true needs a Hugging Face tokenizer with a chat template, and this model has none. "
    "Remove the option, or name one with tokenizer=NAME in --model_args."
)
SAVE_THE_TOKENIZER = "Save the tokenizer in the model's folder, or name one with tokenizer=NAME."
# Every backend can tokenise a text, and few show their vocabulary.
TELLING_TEXTS = (
    "Ouagadougou's 1,984 beekeepers weren't photosynthesising in Reykjavík.",
    "東京 Москва القاهرة ירושלים दिल्ली",
    "def quux(x_1):\n    return x_1 ** 3.14159",
)
_UP_TO_A_SPACE_BETWEEN_WORDS = re.compile(r".*\w(?= \w)", re.DOTALL)

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

# In the notation of byte-level and SentencePiece vocabularies: a character, then a space.
_BEFORE_INNER_SPACE = re.compile("(.)(?=[ \u0120\u2581])", re.DOTALL)


class TextEncoder(ABC):
    """A tokenizer of any backend."""

    opening: Tokens = ()
    """The special tokens that the tokenizer puts before a text, such as BOS."""
    closing: Tokens = ()
    unknown_id: int | None = None

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Tokenise without adding or recognising special tokens."""

    def settings(self) -> dict[str, str]:
        """Describe the tokenizer for the results file. Equal tokenizers get equal hashes."""
        opens = "yes" if self.opening else "no"
        return {"bos": opens, "tokenizer": digest(self.encode(TELLING_TEXTS))}

    def find_special_tokens(self, wrapped_anchor: Sequence[int]) -> None:
        """Set the BOS and EOS tokens from the ids of the word ANCHOR, encoded with them."""
        (bare,), wrapped = self.encode([ANCHOR]), tuple(wrapped_anchor)
        start = wrapped.index(bare[0])
        self.opening, self.closing = wrapped[:start], wrapped[start + len(bare) :]

    def encode_special(self, text: str) -> Tokens:
        """Tokenise what a chat template wrote, with its special tokens."""
        raise KprobeError(NO_CHAT_TEMPLATE)

    def render_chat(self, turns: list[dict[str, str]], template_args: Mapping[str, Any]) -> str:
        raise KprobeError(NO_CHAT_TEMPLATE)

    def may_merge_with_space(self, token: int) -> bool:
        """Tell whether a following space might become part of this token."""
        return self._joins_words

    @cached_property
    def _joins_words(self) -> bool:
        """Whether the vocabulary has tokens that reach across a space."""
        # A vocabulary with any token that reaches across a space has one for these.
        starts = self.encode([phrase.rpartition(" ")[0] for phrase in _COMMONEST_PHRASES])
        wholes = self.encode(_COMMONEST_PHRASES)
        return any(
            whole[: len(start)] != start for start, whole in zip(starts, wholes, strict=True)
        )

    def behind(self, anchor: str, texts: Sequence[str]) -> list[Tokens]:
        """Return each text's tokens as they are when it directly follows the word `anchor`.

        If a text would merge with that word into one token, another word is used for it.
        """
        found: dict[str, Tokens] = {}
        for word in (anchor, *_UNMERGING_ANCHORS, ""):
            if waiting := [text for text in texts if text not in found]:
                start, *wholes = self.encode([word, *(word + text for text in waiting)])
                for text, whole in zip(waiting, wholes, strict=True):
                    if whole[: len(start)] == start:
                        found[text] = whole[len(start) :]
        return [found[text] for text in texts]

    def spell(self, words: Sequence[str]) -> list[Tokens | None]:
        """Return each word's tokens after a space, or None if it has none or an unknown one."""
        spellings = self.behind(ANCHOR, [f" {word}" for word in words])
        return [
            tokens if tokens and self.unknown_id not in tokens else None for tokens in spellings
        ]

    def split(self, prefixes: Sequence[str]) -> tuple[Tokens, list[int]]:
        """Given ever longer prefixes of a text, return its tokens and where each prefix ends.

        A token that reaches across a prefix's end is not counted in that prefix.
        """
        return self.split_each([prefixes])[0]

    def split_each(self, texts: Sequence[Sequence[str]]) -> list[tuple[Tokens, list[int]]]:
        """For each text, given as growing prefixes, return its tokens and each prefix's end."""
        distinct = list(dict.fromkeys(chain.from_iterable(texts)))
        encoded, splits = dict(zip(distinct, self.encode(distinct), strict=True)), []
        for prefixes in texts:
            whole = encoded[prefixes[-1]]
            ends = (shared_length(encoded[prefix], whole) for prefix in prefixes)
            splits.append((whole, list(accumulate(ends, max))))
        return splits


def context_tokeniser(encoder: TextEncoder) -> Callable[[str], Tokens]:
    """Return a function that tokenises one text, and caches the leading lines that texts share."""

    @lru_cache(maxsize=16)
    def cached_tokens_of_leading_lines(head: str) -> Tokens:
        return encoder.encode([head])[0]

    @lru_cache(maxsize=1024)  # whoever asks whether a batch's texts fit then has them scored
    def tokenise(text: str) -> Tokens:
        if found := _UP_TO_A_SPACE_BETWEEN_WORDS.match(text, endpos=text.rfind("\n")):
            head = cached_tokens_of_leading_lines(found[0])
            if head and not encoder.may_merge_with_space(head[-1]):
                return head + encoder.behind(ANCHOR, [text[found.end() :]])[0]
        return encoder.encode([text])[0]

    return tokenise


def require_plain_text(text: str, special_tokens: Collection[str]) -> None:
    """Refuse a text in which the backend would read a special token."""
    for token in special_tokens:
        if token in text:
            raise UnscorableTextError(
                text,
                f"this backend would read {token!r} as a special token, not as text. "
                "Remove it, or name a Hugging Face tokenizer with tokenizer=NAME in --model_args.",
            )


def shared_length(first: Tokens, second: Tokens) -> int:
    """Return the length of the longest common prefix."""
    differences = compress(count(), map(ne, first, second))
    return next(differences, min(len(first), len(second)))


def split_trailing_space(text: str) -> tuple[str, str]:
    """Return the text without its trailing whitespace, and that whitespace."""
    stripped = text.rstrip()
    return stripped, text[len(stripped) :]


def require_vocabulary(tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse the empty tokenizer that transformers makes up for a folder that has none."""
    if not set(tokenizer.encode(ANCHOR, add_special_tokens=False)) - {tokenizer.unk_token_id}:
        raise KprobeError(f"{tokenizer.name_or_path} has no tokenizer. {SAVE_THE_TOKENIZER}")


class TransformersEncoder(TextEncoder):
    """Wraps a tokenizer of transformers."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, add_special: bool = True) -> None:
        require_vocabulary(tokenizer)
        self.tokenizer = tokenizer
        self.unknown_id = tokenizer.unk_token_id
        # Mistral's own backend never reads special tokens out of text, and rejects the argument.
        is_mistral = type(tokenizer).__name__ == "MistralCommonBackend"
        self._as_text = {} if is_mistral else {"split_special_tokens": True}
        self._is_plain_fast_tokenizer = _is_plain_fast_tokenizer(tokenizer)
        if add_special:
            self.find_special_tokens(tokenizer.encode(ANCHOR))

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        if not self._is_plain_fast_tokenizer:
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
        """Turn tokens into text, without the special ones."""
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def layout(self, text: str) -> list[tuple[int, int, int]]:
        """Return each token's start and end character offsets, and the index of its word."""
        encoding = self._tokenise([text]).encodings[0]
        return [
            (*span, word) for span, word in zip(encoding.offsets, encoding.word_ids, strict=True)
        ]

    def may_merge_with_space(self, token: int) -> bool:
        return self.tokenizer.convert_ids_to_tokens(token)[-1] in self._merging_characters

    @cached_property
    def _merging_characters(self) -> frozenset[str]:
        """The characters that some token of the vocabulary has just before a space."""
        found = (_BEFORE_INNER_SPACE.findall(str(token)) for token in self.tokenizer.get_vocab())
        return frozenset(chain.from_iterable(found))

    def _tokenise(self, texts: Sequence[str]) -> BatchEncoding:
        return self.tokenizer(
            list(texts),
            add_special_tokens=False,
            **self._as_text,
            return_attention_mask=False,
            verbose=False,
        )


def _is_plain_fast_tokenizer(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Tell whether the `tokenizers` library does all the work, with no Python code before it."""
    from transformers import PreTrainedTokenizerFast

    return isinstance(tokenizer, PreTrainedTokenizerFast) and all(
        getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name, None)
        for name in ("__call__", "_encode_plus")
    )


class FunctionEncoder(TextEncoder):
    """Wraps a backend's function from text to tokens."""

    def __init__(
        self, encode_one: Callable[[str], Sequence[int]], special_tokens: Collection[str]
    ) -> None:
        self._encode_one, self._special_tokens = encode_one, special_tokens

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        for text in texts:
            require_plain_text(text, self._special_tokens)
        return [tuple(self._encode_one(text)) for text in texts]
