"""Plain questions with short answers: the user's own, or SimpleQA (Wei et al. 2024).

The replies are graded by rule, or by another model, the judge.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from more_itertools import map_reduce
from pydantic import Field, field_serializer

from lm_eval_kprobe.common import KprobeError, log, shipped_folder
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import hash_order, in_proportion
from lm_eval_kprobe.data.questions import PlainQuestion, read_plain_questions
from lm_eval_kprobe.data.templates import Template
from lm_eval_kprobe.grading.grader import Grade, ReplyVerdict, grade
from lm_eval_kprobe.grading.outcomes import question_outcome
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.generation import Generator, Reply
from lm_eval_kprobe.models.source import public_name
from lm_eval_kprobe.options import FileOptions, Positive
from lm_eval_kprobe.probes.base import Fit, Item, Setup
from lm_eval_kprobe.probes.generation.base import Prompts, ReplyOptions, ReplyProbe, load_template
from lm_eval_kprobe.stats.metrics import Outcome
from lm_eval_kprobe.stats.standard import QUESTIONS

# A verdict counts only where it is a whole sentence, since "not quite correct" holds one too.
_VERDICT = re.compile(
    r"(?:^|(?<=[.!:] ))(?:(?:the reply|it|this) is )?"
    r"(correct|incorrect|not[ _]attempted|right|wrong|declined)(?=[.!:]|$| [-—(])",
    re.IGNORECASE | re.MULTILINE,
)
_VERDICTS: dict[str, ReplyVerdict] = {
    "correct": "right",
    "right": "right",
    "incorrect": "wrong",
    "wrong": "wrong",
    "not attempted": "declined",
    "declined": "declined",
}
# Markup, and quotations, which may be of the reply.
_NOT_THE_VERDICT = re.compile(r'[*`#]|"[^"]* [^"]*"')


class SimpleQaOptions(ReplyOptions):
    """The options of `kprobex_simpleqa`."""

    # Asked plainly, a chat model answers in sentences.
    max_tokens: Positive = Field(256, exclude=True)
    judge: str | None = Field(None, repr=False)
    judge_max_tokens: Positive = Field(256, exclude=True)

    @field_serializer("judge")
    def _judge_name_without_credentials(self, judge: str | None) -> str | None:
        return judge and public_name(judge)


class QuestionOptions(SimpleQaOptions, FileOptions):
    """The options of `kprobex_qa`."""

    questions: Path | None = None


class SimpleQa(ReplyProbe[PlainQuestion]):
    """Asks SimpleQA's questions as they are, and grades each reply by rule or by a judge."""

    options_type = SimpleQaOptions
    options: SimpleQaOptions
    metrics = QUESTIONS

    def __init__(self, setup: Setup, options: Any, inputs: Inputs) -> None:
        self.options = options
        self._template = load_template(
            inputs, options.template, "question.jinja", question="90001", chat=True
        )
        self._judge = Judge(options.judge_max_tokens, inputs) if options.judge else None
        items = (Item(q.text, q.topic, q.text, q.answers[0], q) for q in self._read(inputs))
        # In proportion, so that a limit's mean is that of the whole file.
        topics = map_reduce(hash_order(items, lambda item: item.id), lambda item: item.group)
        self.items = in_proportion(topics[name] for name in sorted(topics))
        self.counts = inputs.counts()

    def _read(self, inputs: Inputs) -> Iterable[PlainQuestion]:
        """Read the task's questions."""
        return read_plain_questions(inputs.published("simpleqa/simple_qa_test_set.csv"))

    def open_helpers(self, open_generator: Callable[[str], Generator]) -> None:
        if self._judge and self.options.judge:
            self._judge.open(lambda: open_generator(str(self.options.judge)))

    def describe_cost(self, model: Model, items: Sequence[Item[PlainQuestion]]) -> str:
        to_judge = f", and up to {len(items):,} requests to the judge" if self._judge else ""
        return super().describe_cost(model, items) + to_judge

    def prompts(self, model: Model, item: Item[PlainQuestion]) -> Prompts:
        chat = self._decoding(model).chat
        return Prompts([self._template.render(question=item.question, chat=chat).strip()])

    def grade(self, item: Item[PlainQuestion], replies: Sequence[Reply]) -> Outcome:
        return self._outcome(item, replies[0], _by_rule(item, replies[0]))

    def grade_all(
        self, items: Sequence[Item[PlainQuestion]], replies: Sequence[Sequence[Reply]]
    ) -> list[Outcome]:
        """Grade by rule, and then let the judge, if there is one, replace the verdicts."""
        if not self._judge:
            return super().grade_all(items, replies)
        firsts = [reply for (reply,) in replies]
        by_rule = list(map(_by_rule, items, firsts))
        # A missing reply needs no judge, and neither does a refusal that the API reported.
        places = [
            n for n, g in enumerate(by_rule) if g.verdict != "no_reply" and not firsts[n].fault
        ]
        outcomes = list(map(self._outcome, items, firsts, by_rule))
        rulings = self._judge.verdicts([(items[n].record, firsts[n]) for n in places])
        for n, (verdict, said) in zip(places, rulings, strict=True):
            if said.fault == "failed":
                outcomes[n] = self._outcome(items[n], firsts[n], Grade("no_reply", ""))
                outcomes[n] = replace(outcomes[n], counts={"no_reply": 1, "judge_failed": 1})
            elif verdict:
                outcomes[n] = self._outcome(items[n], firsts[n], Grade(verdict, by_rule[n].answer))
            else:
                outcomes[n].counts["unreadable_verdict"] = 1
            outcomes[n].details["judge"] = said.text or said.error
        return outcomes

    def finish(self, outcomes: list[Outcome]) -> tuple[list[Outcome], Fit]:
        """Warn if the judge model gave unreadable verdicts, and raise if all replies were empty."""
        if unread := [o.details["judge"] for o in outcomes if "unreadable_verdict" in o.counts]:
            log.warning(
                "The judge gave no readable verdict on %d of %d replies, so the rule graded "
                "those. It said, for example: %.200r. A judge that thinks needs a larger "
                "judge_max_tokens.",
                len(unread),
                len(outcomes),
                unread[0],
            )
        return super().finish(outcomes)

    def _outcome(self, item: Item[PlainQuestion], reply: Reply, verdict: Grade) -> Outcome:
        """Build a question's outcome from the reply and the verdict on it."""
        blank = item.outcome(details={"true_answers": list(item.record.answers)})
        return question_outcome(blank, reply, verdict)


class OwnQuestions(SimpleQa):
    """Asks the questions of the user's file."""

    options_type = QuestionOptions
    options: QuestionOptions

    def _read(self, inputs: Inputs) -> Iterable[PlainQuestion]:
        if not self.options.questions:
            raise KprobeError(
                "kprobex_qa asks your own questions. Name a file with the columns question and "
                """answer, as in --metadata '{"kprobe": {"questions": "FILE.csv"}}'."""
            )
        file = inputs.open("questions", self.options.questions)
        return read_plain_questions(file, self.options.layout())


def _by_rule(item: Item[PlainQuestion], reply: Reply) -> Grade:
    """Grade a reply against the question's true answers, without a judge."""
    return grade(item.question, item.record.answers, reply)


class Judge:
    """Asks a model whether replies are right, wrong or declined."""

    def __init__(self, max_tokens: int, inputs: Inputs) -> None:
        self._max_tokens = max_tokens
        file = inputs.open("judge_template", shipped_folder("templates") / "generation/judge.jinja")
        self._template = Template(file.text, file.name)
        self._generator: Generator | None = None

    def open(self, load: Callable[[], Generator]) -> None:
        """Load the judge model by calling `load`, unless it is loaded already."""
        self._generator = self._generator or load()

    def verdicts(
        self, cases: Sequence[tuple[PlainQuestion, Reply]]
    ) -> list[tuple[ReplyVerdict | None, Reply]]:
        """Ask the judge model to grade replies. Return each verdict, or None, and what it wrote."""
        if not cases:
            return []
        if not (generator := self._generator):
            raise KprobeError("The judge was not loaded. Run the task with lm_eval or `evaluate`.")
        decoding = generator.for_answers(self._max_tokens, None)
        prompts = [self._prompt(*case) for case in cases]
        fitting = [prompt for prompt in prompts if generator.fits(prompt, decoding)]
        said = dict(zip(fitting, generator.write(fitting, decoding), strict=True))
        too_long = Reply("", error="The reply does not fit the judge's window.")
        rulings = []
        for prompt in prompts:
            reply = said.get(prompt, too_long)
            if (verdict := read_verdict(reply)) is None:
                generator.forget(prompt, decoding)
            rulings.append((verdict, reply))
        return rulings

    def _prompt(self, question: PlainQuestion, reply: Reply) -> str:
        """Write the prompt that asks the judge for its verdict on one reply."""
        return self._template.render(
            question=_quoted(question.text),
            answers=_quoted(question.answers),
            reply=_quoted(reply.without_thinking.strip()),
        ).strip()


def _quoted(value: str | Sequence[str]) -> str:
    """Return a text as a JSON string with "<" and "[" escaped, or several joined by commas."""

    def escaped(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("<", r"\u003c").replace("[", r"\u005b")

    return escaped(value) if isinstance(value, str) else ", ".join(map(escaped, value))


def read_verdict(reply: Reply) -> ReplyVerdict | None:
    """Return the verdict that a judge states, or None if it states none or several."""
    text = _NOT_THE_VERDICT.sub("", reply.without_thinking).strip()
    stated = {_VERDICTS[word.lower().replace("_", " ")] for word in _VERDICT.findall(text)}
    return stated.pop() if len(stated) == 1 else None
