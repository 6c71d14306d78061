"""Lets another model give the verdicts, in place of the rule."""

import json
import re
from collections.abc import Callable, Sequence

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.questions import PlainQuestion
from lm_eval_kprobe.grading.grader import Verdict
from lm_eval_kprobe.models.generation import Generator, Reply
from lm_eval_kprobe.probes.generation.base import load_template

_VERDICT = re.compile(
    r"\b(?:(?P<declined>not[ _]attempted|declined)|(?P<wrong>incorrect|not correct|wrong)"
    r"|(?P<right>correct(?! answer)|right(?! answer)))\b",
    re.IGNORECASE,
)
# Markup, a label, and quotations, which may be of the reply.
_NOT_THE_VERDICT = re.compile(r'[*`#]|verdict\**:|"[^"]* [^"]*"', re.IGNORECASE)
_VERDICTS: dict[str | None, Verdict] = {"right": "right", "wrong": "wrong", "declined": "declined"}
# Only these arguments say which model a judge is. The others say where and how fast it runs.
_NAMING_ARGUMENTS = ("model", "pretrained", "revision", "peft", "dtype")


def signed_name(judge: str) -> str:
    """Return a judge's name without its keys, and without its address unless that is all."""
    backend, _, rest = judge.partition(":") if re.match(r"[\w-]{2,}:", judge) else ("", "", judge)
    first, *others = rest.split(",")
    naming = [part for part in (first, *others) if part.partition("=")[0] in _NAMING_ARGUMENTS]
    address = [part for part in (first, *others) if part.startswith("base_url=")]
    parts = naming if "=" in first else [first, *naming]
    where = [re.sub(r"//[^/]*@", "//", part).partition("?")[0] for part in address]
    return f"{backend}{':' if backend else ''}{','.join(parts or where)}"


class Judge:
    """Asks a model whether replies are right, wrong or declined."""

    def __init__(self, max_tokens: int, inputs: Inputs) -> None:
        self._max_tokens = max_tokens
        self._template = load_template(
            inputs, None, "judge.jinja", question="90001", answers="90002", reply="90003"
        )
        self._generator: Generator | None = None

    def open(self, load: Callable[[], Generator]) -> None:
        """Load the judge, once for all the models that it is to judge."""
        self._generator = self._generator or load()

    def rule(
        self, cases: Sequence[tuple[PlainQuestion, Reply]]
    ) -> list[tuple[Verdict | None, str]]:
        """Return the verdict on each reply, or None if it is unreadable, and the judge's words."""
        if not cases:
            return []
        if not (generator := self._generator):
            raise KprobeError("The judge was not loaded. Run the task with lm_eval or `evaluate`.")
        decoding = generator.for_answers(self._max_tokens, None)
        prompts = [self._prompt(*case) for case in cases]
        fitting = [prompt for prompt in prompts if generator.fits(prompt, decoding)]
        said = dict(zip(fitting, generator.write(fitting, decoding), strict=True))
        too_long = Reply("", fault="failed", error="The reply does not fit the judge's window.")
        rulings = []
        for prompt in prompts:
            reply = said.get(prompt, too_long)
            if (verdict := read_verdict(reply)) is None:
                generator.forget(prompt, decoding)
            rulings.append((verdict, reply.text or reply.error))
        return rulings

    def _prompt(self, question: PlainQuestion, reply: Reply) -> str:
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
    """Return the verdict that a judge begins with, or else the only one that it names."""
    text = _NOT_THE_VERDICT.sub("", reply.without_thinking).strip()
    found = list(_VERDICT.finditer(text))
    verdicts = [_VERDICTS[match.lastgroup] for match in found]
    stands_alone = found and found[0].start() == 0 and text[found[0].end() :][:1] in ".:\n"
    return verdicts[0] if stands_alone or len(set(verdicts)) == 1 else None
