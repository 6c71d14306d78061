"""Text to tokens. Text is always text here: a subject that spells a special token is not one."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING

from lm_eval_kprobe.common import digest

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

Tokens = tuple[int, ...]

# Any word serves: it stands in for the text before an answer.
ANCHOR = "a"
# Every backend can tokenise a text, and few show their vocabulary.
_TELLING_TEXTS = (
    "Ouagadougou's 1,984 beekeepers weren't photosynthesising in Reykjavík.",
    "東京 Москва القاهرة ירושלים दिल्ली",
    "def quux(x_1):\n    return x_1 ** 3.14159",
)
# In the notation of byte-level and SentencePiece vocabularies: a character, then a space.
_BEFORE_INNER_SPACE = re.compile("(.)(?=[ \u0120\u2581])", re.DOTALL)
_UP_TO_A_SPACE_BETWEEN_WORDS = re.compile(r".*\w(?= \w)", re.DOTALL)


class TextEncoder(ABC):
    opening: Tokens = ()
    """The special tokens that the tokenizer puts before a text, such as BOS."""
    closing: Tokens = ()
    unknown_id: int | None = None

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Tokenise without adding or recognising special tokens."""

    def settings(self) -> dict[str, str]:
        """`tokenizer` is equal for two models that split text alike, whose token scores compare."""
        opens = "yes" if self.opening else "no"
        return {"bos": opens, "tokenizer": digest(self.encode(_TELLING_TEXTS))}

    def may_merge_with_space(self, token: int) -> bool:
        """Tell whether a following space might become part of this token."""
        return True

    def behind(self, anchor: str, texts: Sequence[str]) -> list[Tokens]:
        """Return the tokens that each text has when it follows `anchor`, or else on its own."""
        start, *wholes = self.encode([anchor, *(anchor + text for text in texts)])
        return [
            whole[len(start) :] if whole[: len(start)] == start else self.encode([text])[0]
            for text, whole in zip(texts, wholes, strict=True)
        ]

    def spell(self, words: Sequence[str]) -> list[Tokens | None]:
        """Return each word's tokens behind a space, or None if the model cannot read it."""
        spellings = self.behind(ANCHOR, [f" {word}" for word in words])
        return [
            tokens if tokens and self.unknown_id not in tokens else None for tokens in spellings
        ]

    def split(self, prefixes: Sequence[str]) -> tuple[Tokens, list[int]]:
        """Tokenise the last of growing prefixes, and find where each ends in those tokens.

        A token that spans a join belongs to the later side.
        """
        encoded = self.encode(prefixes)
        ends = (shared_length(tokens, encoded[-1]) for tokens in encoded)
        return encoded[-1], list(accumulate(ends, max))


class TransformersEncoder(TextEncoder):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, *, add_special: bool = True) -> None:
        self.tokenizer = tokenizer
        self.unknown_id = tokenizer.unk_token_id
        # Mistral's own backend never reads special tokens out of text, and rejects the argument.
        is_mistral = type(tokenizer).__name__ == "MistralCommonBackend"
        self._as_text = {} if is_mistral else {"split_special_tokens": True}
        if add_special:
            bare, wrapped = self.encode([ANCHOR])[0], tuple(tokenizer.encode(ANCHOR))
            start = wrapped.index(bare[0])
            self.opening, self.closing = wrapped[:start], wrapped[start + len(bare) :]

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return [tuple(ids) for ids in self._tokenise(texts)["input_ids"]] if texts else []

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


class FunctionEncoder(TextEncoder):
    """For backends that offer only a function from text to tokens."""

    def __init__(self, encode_one: Callable[[str], Sequence[int]]) -> None:
        self._encode_one = encode_one

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return [tuple(self._encode_one(text)) for text in texts]


def context_tokeniser(encoder: TextEncoder) -> Callable[[str], Tokens]:
    """Return a function like `encode`, which tokenises the lines that texts share only once."""

    @lru_cache(maxsize=16)
    def head_tokens(head: str) -> Tokens:
        return encoder.encode([head])[0]

    def tokenise(text: str) -> Tokens:
        if found := _UP_TO_A_SPACE_BETWEEN_WORDS.match(text, endpos=text.rfind("\n")):
            head = head_tokens(found[0])
            if head and not encoder.may_merge_with_space(head[-1]):
                return head + encoder.behind(ANCHOR, [text[found.end() :]])[0]
        return encoder.encode([text])[0]

    return tokenise


def shared_length(first: Tokens, second: Tokens) -> int:
    """Return the length of the longest common prefix."""
    if second[: len(first)] == first:
        return len(first)
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, len(second))


def split_trailing_space(text: str) -> tuple[str, str]:
    """Tokenizers attach a space to the word after it, so it must travel with the answer."""
    stripped = text.rstrip()
    return stripped, text[len(stripped) :]
