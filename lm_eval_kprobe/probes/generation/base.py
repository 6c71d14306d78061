"""What the probes of answers in words share: their options, and how they ask a model."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from more_itertools import always_iterable, split_into
from pydantic import Field, StrictBool, field_validator

from lm_eval_kprobe.common import KprobeError, shipped_folder
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.templates import Template
from lm_eval_kprobe.models.base import Capability, Model
from lm_eval_kprobe.models.generation import DEFAULT_MAX_TOKENS, Decoding, Reply
from lm_eval_kprobe.options import Options, Positive
from lm_eval_kprobe.probes.base import Fit, Item, Probe, RecordT
from lm_eval_kprobe.stats.metrics import Outcome

_CHARACTERS_PER_TOKEN = 4
# Fewer replies may all be empty by chance.
_TELLING_REPLIES = 4
# The names under which users of the harness give these two settings.
_LIMIT_NAMES = ("max_gen_toks", "max_tokens", "max_new_tokens", "max_completion_tokens")
_STOP_NAMES = ("until", "stop")


class ReplyOptions(Options):
    """The options of the tasks that are answered in words."""

    # These three suit the asking to a model, so they are stored with it and not in the signature.
    # A reasoning model that needs more tokens is then still compared with the others.
    chat: StrictBool | None = Field(None, exclude=True)
    max_tokens: Positive = Field(DEFAULT_MAX_TOKENS, exclude=True)
    gen_kwargs: dict[str, Any] = Field({}, exclude=True)
    system: str | None = None
    template: Path | None = None

    @property
    def token_limit(self) -> int:
        """The most tokens of a reply: the limit in `gen_kwargs`, or else `max_tokens`."""
        limits = (v for name, v in self.gen_kwargs.items() if name in _LIMIT_NAMES)
        return int(next(limits, self.max_tokens))

    @field_validator("gen_kwargs")
    @classmethod
    def _check_limit(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Refuse a token limit in `gen_kwargs` that is no positive whole number."""
        for name in settings.keys() & _LIMIT_NAMES:
            if not (type(limit := settings[name]) is int and limit > 0):
                raise ValueError(f"should give {name} as a positive whole number")
        return settings


@dataclass(frozen=True)
class Prompts:
    """One item's prompts, and what is logged of how they were made."""

    texts: Sequence[str]
    counts: Mapping[str, int] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)


class ReplyProbe(Probe[RecordT]):
    """A probe that lets the model answer in words, and grades the replies."""

    needs: tuple[Capability, ...] = ("generation",)
    caches_replies = True
    batch_size = 64
    options: ReplyOptions

    @abstractmethod
    def prompts(self, model: Model, item: Item[RecordT]) -> Prompts:
        """Return the texts to send to the model for one item, for it to generate replies to."""

    @abstractmethod
    def grade(self, item: Item[RecordT], replies: Sequence[Reply]) -> Outcome:
        """Build an item's outcome from the reply to each of its prompts."""

    def grade_all(
        self, items: Sequence[Item[RecordT]], replies: Sequence[Sequence[Reply]]
    ) -> list[Outcome]:
        """Return each item's outcome from its replies. By default, call `grade` on each."""
        return list(map(self.grade, items, replies))

    def decoding(self, model: Model) -> Decoding | None:
        return self._decoding(model)

    def _decoding(self, model: Model) -> Decoding:
        """Build the generation settings from the options."""
        own = {k: v for k, v in self.options.gen_kwargs.items() if k not in _LIMIT_NAMES}
        stops = [str(text) for name in _STOP_NAMES for text in always_iterable(own.pop(name, None))]
        usual = model.generator.for_answers(self.options.token_limit, self.options.chat)
        stop = tuple(stops) or usual.stop
        return replace(usual, stop=stop, system=self.options.system, gen_kwargs=own)

    def check(self, model: Model) -> None:
        if decoding := self.decoding(model):
            model.generator.require_plain_text(decoding.system or "")

    def describe_cost(self, model: Model, items: Sequence[Item[RecordT]]) -> str:
        if not (decoding := self.decoding(model)):
            return super().describe_cost(model, items)
        generator = model.generator
        count = generator.count_tokens or (lambda text: len(text) // _CHARACTERS_PER_TOKEN)
        system = count(decoding.system) if decoding.system and generator.only_chats else 0
        lengths = [
            system + count(generator.as_sent(prompt, decoding))
            for item in items
            for prompt in self.prompts(model, item).texts
        ]
        return (
            f"{len(lengths):,} requests, with {'' if generator.count_tokens else 'roughly '}"
            f"{sum(lengths):,} tokens to read and up to {len(lengths) * decoding.max_tokens:,} "
            "to write"
        )

    def score(self, model: Model, items: Sequence[Item[RecordT]], fit: Fit) -> list[Outcome]:
        generator, decoding = model.generator, self._decoding(model)
        asked = [self.prompts(model, item) for item in items]
        texts = [text for prompts in asked for text in prompts.texts]
        for text in texts:
            generator.require_plain_text(text)
        replies = split_into(generator.write(texts, decoding), [len(own.texts) for own in asked])
        outcomes = []
        for prompts, outcome in zip(asked, self.grade_all(items, list(replies)), strict=True):
            for text, verdict in zip(prompts.texts, outcome.details["verdicts"], strict=True):
                if verdict == "no_reply" and "judge_failed" not in outcome.counts:
                    generator.forget(text, decoding)
            counts = dict(Counter(outcome.counts) + Counter(prompts.counts))
            details = outcome.details | dict(prompts.details)
            outcomes.append(replace(outcome, counts=counts, details=details))
        return outcomes

    def finish(self, outcomes: list[Outcome]) -> tuple[list[Outcome], Fit]:
        """Raise an error if the model gave only empty replies. Else return the outcomes as is."""
        texts = [text for outcome in outcomes for text in outcome.details.get("replies", ())]
        missing = sum(outcome.counts.get("no_reply", 0) for outcome in outcomes)
        if missing == len(texts) >= _TELLING_REPLIES and all(Reply(t).is_missing for t in texts):
            errors = [error for o in outcomes for error in o.details.get("errors", ())]
            were_cut = any("cut_off" in outcome.counts for outcome in outcomes)
            raise self._no_answers_error(len(texts), errors, were_cut=were_cut)
        return outcomes, Fit()

    def require_answers(self, replies: Sequence[Reply]) -> None:
        if all(reply.is_missing for reply in replies):
            errors = [reply.error for reply in replies if reply.error]
            were_cut = any(reply.cut_off for reply in replies)
            raise self._no_answers_error(len(replies), errors, were_cut=were_cut)

    def _no_answers_error(
        self, count: int, errors: Sequence[str], *, were_cut: bool
    ) -> KprobeError:
        """Build the error for a model that gives no answers, with the likely cause."""
        problem = f"None of {count:,} replies holds an answer."
        if errors:
            return KprobeError(f"{problem} The server gave no reply ({errors[0]}).")
        limit = self.options.token_limit
        likely = "The model spent" if were_cut else "A reasoning model may spend"
        other = "" if were_cut else " Or the option chat does not suit this model."
        return KprobeError(
            f"{problem} {likely} all its {limit} tokens on thinking: raise the option max_tokens, "
            f"""as in --metadata '{{"kprobe": {{"max_tokens": 4096}}}}'.{other}"""
        )


def load_template(inputs: Inputs, own: Path | None, shipped: str, **marks: object) -> Template:
    """Load the user's template or the shipped one, and refuse it if it omits a variable.

    `marks` are trial values of the variables. Those that are text must appear in the output.
    """
    file = inputs.open("template", own or shipped_folder("templates") / "generation" / shipped)
    text = (template := Template(file.text, file.name)).render(**marks)
    for variable, mark in marks.items():
        if isinstance(mark, str) and mark not in text:
            raise KprobeError(f"{file.name} must print {variable}, and does not.")
    return template
