"""What the probes of answers in words share: their options, asking, and counting replies."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from more_itertools import split_into
from pydantic import Field, StrictBool

from lm_eval_kprobe.common import KprobeError, shipped_folder
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.templates import Template
from lm_eval_kprobe.models.base import Capability, Model
from lm_eval_kprobe.models.generation import DEFAULT_MAX_TOKENS, Decoding, Reply
from lm_eval_kprobe.options import Options, Positive
from lm_eval_kprobe.probes.base import Fit, Item, Probe, RecordT
from lm_eval_kprobe.probes.generation.matching import abstains, answer_line
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Metric, Outcome

_CHARACTERS_PER_TOKEN = 4
# Fewer replies may all be empty by chance.
_TELLING_REPLIES = 4


class ReplyOptions(Options):
    """The options of the tasks that are answered in words."""

    # These two suit the asking to a model, so they are stored with it and not in the signature.
    # A reasoning model that needs more tokens is then still compared with the others.
    chat: StrictBool | None = Field(None, exclude=True)
    max_tokens: Positive = Field(DEFAULT_MAX_TOKENS, exclude=True)
    template: Path | None = None


@dataclass(frozen=True)
class Questions:
    """One item's prompts, and what is logged of how they were made."""

    prompts: Sequence[str]
    counts: Mapping[str, int] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)


class ReplyProbe(Probe[RecordT]):
    """A probe that lets the model answer in words, and judges the first line of each reply."""

    needs: tuple[Capability, ...] = ("generation",)
    batch_size = 128
    options: ReplyOptions

    @abstractmethod
    def questions(self, model: Model, item: Item[RecordT]) -> Questions:
        """Build the prompts of one item."""

    @abstractmethod
    def judge(self, item: Item[RecordT], lines: Sequence[str]) -> Outcome:
        """Score one item from the answer line of each of its replies."""

    def decoding(self, model: Model) -> Decoding | None:
        return self._decoding(model)

    def _decoding(self, model: Model) -> Decoding:
        return model.generator.for_answers(self.options.max_tokens, self.options.chat)

    def check(self, model: Model) -> None:
        self.decoding(model)

    def describe_cost(self, model: Model, items: Sequence[Item[RecordT]]) -> str:
        if not (decoding := self.decoding(model)):
            return super().describe_cost(model, items)
        generator = model.generator
        count = generator.count_tokens or (lambda text: len(text) // _CHARACTERS_PER_TOKEN)
        lengths = [
            count(generator.as_sent(prompt, decoding))
            for item in items
            for prompt in self.questions(model, item).prompts
        ]
        return (
            f"{len(lengths):,} requests, with {'' if generator.count_tokens else 'roughly '}"
            f"{sum(lengths):,} tokens to read and up to {len(lengths) * decoding.max_tokens:,} "
            "to write"
        )

    def score(self, model: Model, items: Sequence[Item[RecordT]], fit: Fit) -> list[Outcome]:
        asked = [self.questions(model, item) for item in items]
        prompts = [prompt for questions in asked for prompt in questions.prompts]
        for prompt in prompts:
            model.generator.require_plain_text(prompt)
        replies = model.generator.write(prompts, self._decoding(model))
        by_item = split_into(replies, [len(questions.prompts) for questions in asked])
        return list(map(self._outcome, items, asked, by_item))

    def finish(self, outcomes: list[Outcome]) -> tuple[list[Outcome], Fit]:
        counts = sum((Counter(outcome.counts) for outcome in outcomes), Counter[str]())
        replies = sum(len(outcome.details.get("replies", ())) for outcome in outcomes)
        if counts["empty"] == replies >= _TELLING_REPLIES:
            raise self._no_answers_error(replies, were_cut=bool(counts["cut_off"]))
        return outcomes, Fit()

    def require_answers(self, replies: Sequence[Reply]) -> None:
        if not any(answer_line(reply)[0] for reply in replies):
            raise self._no_answers_error(len(replies), were_cut=any(r.cut_off for r in replies))

    def _no_answers_error(self, replies: int, *, were_cut: bool) -> KprobeError:
        likely = "The model spent" if were_cut else "A reasoning model may spend"
        other = "" if were_cut else " Or the option chat does not suit this model."
        return KprobeError(
            f"None of {replies:,} replies holds an answer. {likely} all its "
            f"{self.options.max_tokens} tokens on thinking: raise the option max_tokens, as in "
            f"""--metadata '{{"kprobe": {{"max_tokens": 4096}}}}'.{other}"""
        )

    def _outcome(self, item: Item[RecordT], asked: Questions, replies: list[Reply]) -> Outcome:
        read = list(map(answer_line, replies))
        lines, cut_off = [line for line, _ in read], [is_cut for _, is_cut in read]
        outcome = self.judge(item, lines)
        counts = Counter(outcome.counts) + Counter(asked.counts)
        counts += Counter(
            empty=lines.count(""), cut_off=sum(cut_off), abstained=sum(map(abstains, lines))
        )
        details = {"replies": [reply.text for reply in replies], **outcome.details, **asked.details}
        return replace(outcome, counts=dict(counts), details=details)


def load_template(inputs: Inputs, own: Path | None, shipped: str, **marks: object) -> Template:
    """Load the user's template or the shipped one, and check that it prints the text `marks`."""
    file = inputs.open("template", own or shipped_folder("templates") / "generation" / shipped)
    text = (template := Template(file.text, file.name)).render(**marks)
    for variable, mark in marks.items():
        if isinstance(mark, str) and mark not in text:
            raise KprobeError(f"{file.name} must print {variable}, and does not.")
    return template


def _variant(ranked: Sequence[Metric], name: str, **changes: Any) -> Metric:
    return replace(next(metric for metric in ranked if metric.name == name), **changes)


FACTS = (
    *standard.fact_accuracy(
        _variant(standard.LAMA, "acc", description="How often the reply is the right answer.")
    ),
    _variant(standard.LAMA, "acc_macro"),
    _variant(standard.LAMA, "acc_filtered"),
)

# Among all that a model could write, guessing never finds the new answer.
_edit = partial(_variant, standard.EDITED, chance=0.0)
EDITS = (
    _edit("es", description="How often the reply is the new answer."),
    _edit("ps", description="How often the reply to a reworded question is the new answer."),
    _edit("ns", description="How often similar subjects do not get the new answer.", chance=None),
    _edit("score"),
)

# A question is right only if both of its orders are.
DUAL = (
    _variant(standard.DUAL, "acc", chance=1 / 4),
    _variant(standard.DUAL, "acc_dual", chance=1 / 4),
    _variant(standard.DUAL, "acc_both", chance=1 / 16),
)
