"""Scores a text as the start of an assistant's reply to one fixed user turn."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from lm_eval_kprobe.common import KprobeError, digest, first_line
from lm_eval_kprobe.models.tokens import ANCHOR, TextEncoder, Tokens

USER_TURN = "Write some text."
_REPLY_MARK = "90001"
_SAMPLE_REPLY = "Peru is"


class ReplyEncoder(TextEncoder):
    """Gives a text the tokens that it has behind all that the template puts before a reply."""

    def __init__(self, plain: TextEncoder, template_args: Mapping[str, Any]) -> None:
        self._plain, self.unknown_id = plain, plain.unknown_id
        before_reply = _before_reply(plain, template_args)
        text = before_reply.rstrip(" ")
        self._space = before_reply[len(text) :]  # tokenizers attach it to the reply's first word
        written = plain.encode_special(text)
        # Most templates write BOS themselves.
        self.opening = written if written[:1] == plain.opening[:1] else plain.opening + written
        # Users' text must not be searched for special tokens, so it cannot be tokenised behind
        # the template's own. Find a plain text that has the same effect on what follows it.
        real = plain.encode_special(before_reply + _SAMPLE_REPLY)[len(written) :]
        anchors = (text[-20:], "", "\n", ANCHOR)
        alike = (a for a in anchors if plain.behind(a, [self._space + _SAMPLE_REPLY]) == [real])
        self._anchor = next(alike, anchors[0])

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return self._plain.behind(self._anchor, [text and self._space + text for text in texts])

    def may_merge_with_space(self, token: int) -> bool:
        return self._plain.may_merge_with_space(token)

    def settings(self) -> dict[str, str]:
        return self._plain.settings() | {"chat": digest(self.opening)}


def _before_reply(encoder: TextEncoder, template_args: Mapping[str, Any]) -> str:
    turns = [{"role": "user", "content": USER_TURN}, {"role": "assistant", "content": _REPLY_MARK}]
    try:
        rendered = encoder.render_chat(turns, template_args)
        return rendered[: rendered.rindex(_REPLY_MARK)]
    except (TemplateError, ValueError) as error:
        raise KprobeError(
            f"The model's chat template cannot write a reply to one user turn "
            f"({first_line(error)}). Remove the option chat."
        ) from error
