"""Lets another model give the verdicts, in place of the rule."""

import json
import re
from collections.abc import Callable, Sequence

from lm_eval_kprobe.common import KprobeError, shipped_folder
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.questions import PlainQuestion
from lm_eval_kprobe.data.templates import Template
from lm_eval_kprobe.grading.grader import Verdict
from lm_eval_kprobe.models.generation import Generator, Reply

# A verdict counts only where it is a whole sentence, since "not quite correct" holds one too.
_VERDICT = re.compile(
    r"(?:^|(?<=[.!:] ))(?:(?:the reply|it|this) is )?"
    r"(correct|incorrect|not[ _]attempted|right|wrong|declined)(?=[.!:]|$| [-—(])",
    re.IGNORECASE | re.MULTILINE,
)
_VERDICTS: dict[str, Verdict] = {
    "correct": "right",
    "right": "right",
    "incorrect": "wrong",
    "wrong": "wrong",
    "not attempted": "declined",
    "declined": "declined",
}
# Markup, and quotations, which may be of the reply.
_NOT_THE_VERDICT = re.compile(r'[*`#]|"[^"]* [^"]*"')


class Judge:
    """Asks a model whether replies are right, wrong or declined."""

    def __init__(self, max_tokens: int, inputs: Inputs) -> None:
        self._max_tokens = max_tokens
        file = inputs.open("judge_template", shipped_folder("templates") / "generation/judge.jinja")
        self._template = Template(file.text, file.name)
        self._generator: Generator | None = None

    def open(self, load: Callable[[], Generator]) -> None:
        """Load the judge, once for all the models that it is to judge."""
        self._generator = self._generator or load()

    def rule(
        self, cases: Sequence[tuple[PlainQuestion, Reply]]
    ) -> list[tuple[Verdict | None, Reply]]:
        """Ask the judge about each reply. Return its verdict, or None, and what it wrote."""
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
    """Write text as one line of JSON, which cannot close its quotes or hold a special token."""

    def escaped(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("<", r"\u003c").replace("[", r"\u005b")

    return escaped(value) if isinstance(value, str) else ", ".join(map(escaped, value))


def read_verdict(reply: Reply) -> Verdict | None:
    """Return the verdict that a judge states, or None if it states none or several."""
    text = _NOT_THE_VERDICT.sub("", reply.without_thinking).strip()
    stated = {_VERDICTS[word.lower().replace("_", " ")] for word in _VERDICT.findall(text)}
    return stated.pop() if len(stated) == 1 else None
