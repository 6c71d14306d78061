"""Scores a text as the start of an assistant's reply to one fixed user turn."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from lm_eval_kprobe.common import KprobeError, digest, first_line
from lm_eval_kprobe.models.engines.plain import Loglikelihood, Pair
from lm_eval_kprobe.models.tokens import Tokens, TransformersEncoder, split_trailing_space

USER_TURN = "Write some text."
_REPLY_MARK = "90001"


@dataclass(frozen=True)
class ChatOpening:
    """All that the chat template puts before the reply's own words."""

    text: str
    space: str
    """A final blank, which tokenizers attach to the reply's first word."""


def chat_opening(tokenizer: object, template_args: Mapping[str, Any]) -> ChatOpening:
    if not (isinstance(tokenizer, PreTrainedTokenizerBase) and tokenizer.chat_template):
        raise KprobeError(
            "chat: true needs a Hugging Face tokenizer with a chat template, and this model has "
            "none. Remove the option, or name one with tokenizer=NAME in --model_args."
        )
    turns = [{"role": "user", "content": USER_TURN}, {"role": "assistant", "content": _REPLY_MARK}]
    try:
        rendered = tokenizer.apply_chat_template(turns, tokenize=False, **template_args)
        opening = rendered[: rendered.rindex(_REPLY_MARK)]
    except (TemplateError, ValueError) as error:
        raise KprobeError(
            f"The model's chat template cannot write a reply to one user turn "
            f"({first_line(error)}). Remove the option chat."
        ) from error
    text = opening.rstrip(" ")
    return ChatOpening(text, opening[len(text) :])


class ReplyEncoder(TransformersEncoder):
    """Gives a text the tokens that it has behind the opening."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        opening: ChatOpening,
        encode_with_special_tokens: Callable[[str], Sequence[int]],
    ) -> None:
        super().__init__(tokenizer, add_special=False)
        self._plain = TransformersEncoder(tokenizer, add_special=False)
        self._space = opening.space
        self.opening = tuple(encode_with_special_tokens(opening.text))
        # Only what follows the last special token can affect how the reply is split.
        self._anchor = opening.text
        for token in tokenizer.get_added_vocab():
            self._anchor = self._anchor.rpartition(token)[2]

    def settings(self) -> dict[str, str]:
        opens = "yes" if self.opening[0] == self.tokenizer.bos_token_id else "no"
        return self._plain.settings() | {"bos": opens, "chat": digest(self.opening)}

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return self._plain.behind(self._anchor, [text and self._space + text for text in texts])


def as_reply(loglikelihood: Loglikelihood, opening: ChatOpening) -> Loglikelihood:
    """Put the opening before each request to a backend."""
    # The harness scores a context's final line break with the continuation: take that off again.
    head, line_break = split_trailing_space(opening.text)
    (break_score,) = loglikelihood([(head, line_break)]) if line_break else (0.0,)

    def behind_opening(pairs: Sequence[Pair]) -> list[float]:
        scores = loglikelihood(
            [
                (opening.text + opening.space + context, text)
                if context
                else (head, line_break + opening.space + text)
                for context, text in pairs
            ]
        )
        return [
            score if context else score - break_score
            for (context, _), score in zip(pairs, scores, strict=True)
        ]

    return behind_opening
