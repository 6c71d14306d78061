"""How a model generates text, whatever runs it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from lm_eval_kprobe.common import KprobeError, digest
from lm_eval_kprobe.models.queries import UnscorableTextError, too_long

DEFAULT_MAX_TOKENS = 32
THINKING_STARTS, THINKING_ENDS = "<think>", "</think>"


@dataclass(frozen=True)
class Decoding:
    """Generation settings: token limit, stop strings and chat template. Decoding is greedy."""

    max_tokens: int = DEFAULT_MAX_TOKENS
    stop: tuple[str, ...] = ()
    chat: bool = False
    """Whether a prompt is a user's turn in the model's chat template, or raw text to continue."""


@dataclass(frozen=True)
class Reply:
    """The text that a model generated for one prompt."""

    text: str
    cut_off: bool = False
    """Whether it ended only because `max_tokens` were written."""


@dataclass(frozen=True)
class Generator:
    """Generates text with one model, on any backend. It never shortens a prompt."""

    send: Callable[[Sequence[str], Decoding], list[Reply]]
    """Takes texts that are already in the chat template, if that is applied in this process."""
    as_turn: Callable[[str], str] | None = None
    """Puts a prompt into the chat template. None if the model has none."""
    only_chats: bool = False
    count_tokens: Callable[[str], int] | None = None
    window: int | None = None
    reply_shares_window: bool = True
    special_tokens: Collection[str] = ()
    context: Callable[[str], str] = str
    """Turns a prompt into what an edited model reads in its place."""

    def write(self, prompts: Sequence[str], decoding: Decoding) -> list[Reply]:
        """Generate a reply to each prompt, after checking that all of them fit the window."""
        for prompt in prompts:
            if self.window and (length := self._room_needed(prompt, decoding)) > self.window:
                raise too_long(prompt, length, self.window)
        texts = [self.as_sent(prompt, decoding) for prompt in prompts]
        replies = self.send(texts, decoding) if texts else []
        return list(map(_with_thinking_mark, texts, replies))

    def for_answers(self, max_tokens: int, chat: bool | None) -> Decoding:
        """Choose the settings for short answers. By default, they use any chat template."""
        if chat and not self.as_turn:
            raise KprobeError("chat is true, but this model has no chat template. Remove it.")
        if chat is False and self.only_chats:
            raise KprobeError("chat is false, but a chat API takes no raw text. Remove it.")
        if chat is False or not self.as_turn:
            return Decoding(max_tokens, stop=("\n",))
        # A chat model may think, or lead in, for some lines before it answers.
        return Decoding(max_tokens, chat=True)

    def settings(self, decoding: Decoding) -> dict[str, str]:
        """Describe what shapes the replies besides the weights, for the results file."""
        chat = {"chat": digest(self.as_sent("", decoding))} if decoding.chat else {}
        return {"max_tokens": str(decoding.max_tokens), **chat}

    def as_sent(self, prompt: str, decoding: Decoding) -> str:
        """Return a prompt as the model reads it, with any edits and its chat template."""
        text = self.context(prompt)
        return self.as_turn(text) if decoding.chat and self.as_turn else text

    def fits(self, prompt: str, decoding: Decoding) -> bool:
        return not self.window or self._room_needed(prompt, decoding) <= self.window

    def require_plain_text(self, prompt: str) -> None:
        for token in self.special_tokens:
            if token in prompt:
                raise UnscorableTextError(
                    prompt, f"the model would read {token!r} as a special token. Remove it."
                )

    def _room_needed(self, prompt: str, decoding: Decoding) -> int:
        length = self.count_tokens(self.as_sent(prompt, decoding)) if self.count_tokens else 0
        return length + decoding.max_tokens * self.reply_shares_window


def _with_thinking_mark(text: str, reply: Reply) -> Reply:
    """Mark a cut-off reply as thinking, if the chat template began the thinking for the model."""
    if reply.cut_off and text.rstrip().endswith(THINKING_STARTS):
        return Reply(THINKING_STARTS + reply.text, cut_off=True)
    return reply
