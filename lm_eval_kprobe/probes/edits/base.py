"""What the probes of editing share: the choice of an editor, and the form of a question."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, create_model

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.text import space_after
from lm_eval_kprobe.editors.base import EDITORS, Edit, Editor
from lm_eval_kprobe.editors.cases import Cases
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.models.queries import Floats, Gap, Scores
from lm_eval_kprobe.options import Options
from lm_eval_kprobe.probes.base import Probe, RecordT
from lm_eval_kprobe.probes.candidates import readable

DEFAULT_EDITOR = "ike"


def editor_name(editor: object) -> str:
    """Return an editor's name as a string. A class is added to the registry of editors first."""
    if isinstance(editor, type):
        return EDITORS.add(editor)
    if not isinstance(editor, str):
        raise KprobeError(
            f"The option `editor` is {editor!r}, which is not a name. Give an editor's name, such "
            "as 'rome'."
        )
    return editor


class EditorChoice(Options):
    """The option that names the editor."""

    editor: Annotated[str, BeforeValidator(editor_name)] = DEFAULT_EDITOR


@cache
def joined(*parts: type[Options]) -> type[Options]:
    """Return one options class that has the fields of all `parts`."""
    # A class may not stand before its own subclass.
    bases = [p for p in parts if not any(p is not q and issubclass(q, p) for q in parts)]
    return create_model("Options", __base__=tuple(dict.fromkeys(bases)))


@dataclass(frozen=True)
class Findings:
    """What is recorded of a case: metric values, counts and details."""

    values: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)

    def __or__(self, other: "Findings") -> "Findings":
        """Merge two sets of metric values, counts and details. On a shared key, `other` wins."""
        return Findings(
            self.values | other.values, self.counts | other.counts, self.details | other.details
        )


@dataclass(frozen=True)
class Quiz:
    """What one case asks of an edited model: gaps to score, and any other measurements."""

    gaps: Sequence[Gap]
    examine: Callable[[EditedModel], Findings] = lambda _: Findings()
    """Measures whatever is no gap, such as what the model writes."""


@dataclass(frozen=True)
class EditedAnswers:
    """An edited model's answers to one quiz."""

    scored: list[tuple[Gap, Floats]]
    """Each gap, with each of its answers' mean token log-probability."""
    can_read: dict[str, bool]
    """For each answer, whether the tokenizer spells it without an unknown token."""
    findings: Findings
    """With what the editor had to report."""


class EditingProbe(Probe[RecordT]):
    """A probe that tests a model under an editor, whose options it takes besides its own."""

    fixed_editor: ClassVar[str | None] = None
    """Set where the probe's name says which editor it has."""

    @classmethod
    def under(cls, editor: str) -> type[Self]:
        """Return a subclass of the probe that always uses this editor."""
        return type(cls.__name__, (cls,), {"fixed_editor": editor, "__module__": cls.__module__})

    @classmethod
    def editor_type(cls, given: Mapping[str, Any]) -> type[Editor]:
        """Return the probe's fixed editor, or else the one that the given options name."""
        return EDITORS[cls.fixed_editor or editor_name(given.get("editor", DEFAULT_EDITOR))]

    @classmethod
    def options_for(cls, given: Mapping[str, Any]) -> type[Options]:
        """Return a class with both the probe's options and those of the editor named in `given`."""
        choice = Options if cls.fixed_editor else EditorChoice
        return joined(choice, cls.options_type, cls.editor_type(given).options_type)

    def __init__(self, options: Options, cases: Cases, inputs: Inputs) -> None:
        self.editor = self.editor_type(dict(options))(options, cases, inputs)
        self.needs = ("scores", "tokenizer", *self.editor.needs)
        self.batch_size = 32 if self.editor.only_adds_context else 1
        self.tokens_per_item = 128 if self.editor.only_adds_context else None

    def check(self, model: Model) -> None:
        if not model.is_dry_run:
            self.editor.check(model)

    def plugins(self) -> list[type]:
        return [type(self), type(self.editor)]

    def ask_under_edits(
        self, model: Model, asked: Sequence[tuple[Edit, Sequence[Quiz]]]
    ) -> list[EditedAnswers]:
        """Apply each edit in turn, and return the edited model's answers, one entry per quiz."""
        found: list[tuple[Sequence[Gap], Findings]] = []
        scored: list[Scores] = []
        in_context: list[Gap] = []
        for edit, quizzes in asked:
            with self.editor.applied(model, edit) as edited:
                for place, quiz in enumerate(quizzes):
                    reported = Findings({}, {} if place else edited.counts, edited.details)
                    found.append((quiz.gaps, quiz.examine(edited) | reported))
                    if self.editor.only_adds_context:
                        in_context += map(edited.in_context, quiz.gaps)
                    else:
                        scored += edited.score_answers(quiz.gaps)
        # One large call keeps an engine full, and reads the text that edits share once.
        means = (scores.means for scores in scored or model.score_answers(in_context))
        return [
            EditedAnswers([(gap, next(means)) for gap in gaps], _can_read(model, gaps), findings)
            for gaps, findings in found
        ]


def _can_read(model: Model, gaps: Sequence[Gap]) -> dict[str, bool]:
    """Tell for each answer of the gaps whether the model's tokenizer can spell it."""
    answers = list({answer for gap in gaps for answer in gap.answers})
    return dict(zip(answers, readable(model, answers), strict=True))


def question(prompt: str, *answers: str) -> Gap:
    """Build a cloze `Gap`: the prompt, a gap with these candidate answers, and a full stop."""
    # Without a full stop behind the gap, a masked model would spend it on one.
    space = space_after(prompt)
    return Gap(prompt + space, answers, "." if space else "\N{IDEOGRAPHIC FULL STOP}")
