"""How a model generates text, whatever runs it."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, Protocol, Self

from lm_eval_kprobe.common import KprobeError, digest
from lm_eval_kprobe.models.queries import UnscorableTextError, require_fit

DEFAULT_MAX_TOKENS = 32
THINKING_STARTS = re.compile(
    r"<(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[THINK\]|◁think▷"
    r"|<\|(?:START_THINKING|begin_of_thought)\|>|<\|channel\|>",
    re.IGNORECASE,
)
THINKING_ENDS = re.compile(
    r"</(?:\w+:)?(?:think|thinking|thought|reasoning)>|\[/THINK\]|◁/think▷"
    r"|<\|(?:END_THINKING|end_of_thought)\|>|<\|channel\|> ?final ?<\|message\|>",
    re.IGNORECASE,
)

Turns = list[dict[str, str]]
"""A chat, as the role and the content of each message."""


@dataclass(frozen=True)
class Decoding:
    """Generation settings: token limit, stop strings, chat template and system prompt.

    Decoding is greedy unless `gen_kwargs` says otherwise.
    """

    max_tokens: int = DEFAULT_MAX_TOKENS
    stop: tuple[str, ...] = ()
    chat: bool = False
    """Whether a prompt is a user's turn in the model's chat template, or raw text to continue."""
    system: str | None = None
    gen_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The user's own settings, which replace ours. A value of None removes a setting."""

    def turns(self, prompt: str) -> Turns:
        """Return the chat messages for a prompt: any system message, then the user's."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": prompt}]

    def with_user_settings(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return `defaults` updated by the user's `gen_kwargs`, without settings that are None."""
        merged = {**defaults, **self.gen_kwargs}
        return {name: value for name, value in merged.items() if value is not None}


@dataclass(frozen=True)
class Reply:
    """The text that a model generated for one prompt."""

    text: str
    cut_off: bool = False
    """Whether it ended only because `max_tokens` were written."""
    fault: Literal["refused", "filtered", "failed"] | None = None
    """Set if an API reported a refusal, a filter stopped the reply, or the request failed."""
    error: str = ""
    """What the server said about a fault."""

    @property
    def without_thinking(self) -> str:
        """The text after the model's thinking. It is empty if the thinking never ended."""
        return THINKING_STARTS.split(THINKING_ENDS.split(self.text)[-1], maxsplit=1)[0]

    @property
    def is_missing(self) -> bool:
        """Whether there is nothing to grade, not even a refusal."""
        return self.fault != "refused" and bool(self.fault or not self.without_thinking.strip())

    @property
    def cut_off_thinking(self) -> bool:
        """Whether the model used all its tokens before it began to answer."""
        return self.cut_off and not self.without_thinking.strip()


class ReplyCache(Protocol):
    """A key-value store that keeps one model's generated replies between runs."""

    def get(self, name: object) -> Reply | None: ...
    def put(self, name: object, value: Reply) -> None: ...
    def discard(self, name: object) -> None: ...


@dataclass(frozen=True)
class Generator:
    """Generates text with one model, on any backend. It never shortens a prompt."""

    send: Callable[[Sequence[str], Decoding], Iterable[Reply]]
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
    render_chat: Callable[[Turns], str] | None = None
    """Puts a chat with a system prompt into the template. None where `send` takes care of that."""
    describe: Callable[[Decoding], dict[str, str]] | None = None
    """Says what a backend sends besides the prompt, for the results file."""
    cache: ReplyCache | None = None

    def write(self, prompts: Sequence[str], decoding: Decoding) -> list[Reply]:
        """Return a reply to each prompt, from the cache or else newly generated and cached."""
        keys = [self._cache_key(prompt, decoding) for prompt in prompts] if self.cache else []
        replies = {n: r for n, key in enumerate(keys) if self.cache and (r := self.cache.get(key))}
        missing = [place for place in range(len(prompts)) if place not in replies]
        texts = [self.as_sent(prompts[place], decoding) for place in missing]
        for place, text in zip(missing, texts, strict=True):
            if self.window:
                require_fit(prompts[place], self._room_needed(text, decoding), self.window)
        sent = self.send(texts, decoding) if texts else ()
        for reply, place, text in zip(sent, missing, texts, strict=True):
            replies[place] = reply = _with_thinking_mark(text, reply)
            if self.cache and not reply.is_missing:
                self.cache.put(keys[place], reply)
        return [replies[place] for place in range(len(prompts))]

    def forget(self, prompt: str, decoding: Decoding) -> None:
        """Remove a reply from the cache, so that the next run asks again."""
        if self.cache:
            self.cache.discard(self._cache_key(prompt, decoding))

    def with_template(self, render_chat: Callable[[Turns], str]) -> Self:
        """Return this generator with a chat template, given as the function that applies it."""
        return replace(
            self, as_turn=lambda text: render_chat(Decoding().turns(text)), render_chat=render_chat
        )

    def for_answers(self, max_tokens: int, chat: bool | None) -> Decoding:
        """Return generation settings: the chat template if usable, else raw text to a newline."""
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
        template = self.as_sent("", replace(decoding, system=None))
        chat = {"chat": digest(template)} if decoding.chat else {}
        own = {"gen_kwargs": json.dumps(decoding.gen_kwargs)} if decoding.gen_kwargs else {}
        sent = self.describe(decoding) if self.describe else {}
        return {"max_tokens": str(decoding.max_tokens), **chat, **own, **sent}

    def as_sent(self, prompt: str, decoding: Decoding) -> str:
        """Return a prompt as the model reads it, with any edits and its chat template."""
        text = self.context(prompt)
        if not (decoding.chat and self.as_turn):
            return f"{decoding.system}\n\n{text}" if decoding.system else text
        if not (decoding.system and self.render_chat):
            return self.as_turn(text)
        if decoding.system.strip() not in (chat := self.render_chat(decoding.turns(text))):
            raise KprobeError("The model's chat template drops the system prompt. Remove it.")
        return chat

    def fits(self, prompt: str, decoding: Decoding) -> bool:
        """Tell whether a prompt and its longest reply fit the model's window."""
        return not self.window or (
            self._room_needed(self.as_sent(prompt, decoding), decoding) <= self.window
        )

    def require_plain_text(self, prompt: str) -> None:
        """Raise an error if a prompt holds one of the model's special tokens."""
        for token in self.special_tokens:
            if token in prompt:
                raise UnscorableTextError(
                    prompt, f"the model would read {token!r} as a special token. Remove it."
                )

    def _cache_key(self, prompt: str, decoding: Decoding) -> object:
        """Return what decides a model's reply: the prompt with any edits, and the settings."""
        return [self.context(prompt), asdict(decoding)]

    def _room_needed(self, text: str, decoding: Decoding) -> int:
        """Count the tokens of the window that a text and its longest reply take."""
        length = self.count_tokens(text) if self.count_tokens else 0
        return length + decoding.max_tokens * self.reply_shares_window


def _with_thinking_mark(text: str, reply: Reply) -> Reply:
    """Prepend <think> to a truncated reply whose prompt ended in it, to mark it as reasoning."""
    if reply.cut_off and THINKING_STARTS.fullmatch(
        opening := "<" + text.rstrip().rpartition("<")[2]
    ):
        return replace(reply, text=opening + reply.text)
    return reply


def thinking_tokens(tokens: Iterable[str]) -> set[str]:
    """Return those of a model's special tokens that must be kept to tell thinking from answer."""
    marks = (THINKING_STARTS, THINKING_ENDS)
    return {t for t in tokens if t == "<|message|>" or any(mark.fullmatch(t) for mark in marks)}
