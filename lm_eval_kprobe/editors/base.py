"""The interface between a way of editing and the tasks that test it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, final

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.edits import EditRecord
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.cases import Cases
from lm_eval_kprobe.models.base import Capability, Model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.models.queries import Gap
from lm_eval_kprobe.options import Options
from lm_eval_kprobe.plugins import Registry


@dataclass(frozen=True)
class NewFact:
    """A prompt, and the answer that an edit teaches for it."""

    prompt: str
    answer: str
    subject: tuple[int, int] | None = None
    """The characters of the prompt that name the subject, for an editor that needs them."""

    @staticmethod
    def of(record: EditRecord) -> "NewFact":
        """Return the fact that a record's edit teaches."""
        return NewFact(record.prompt, record.new, record.subject_span)


@dataclass(frozen=True)
class Edit:
    """One or more facts to be learnt together."""

    record: EditRecord
    """The case that they come from, or one of the cases."""
    facts: Sequence[NewFact]
    """What the model is to take as true, in the order in which it learns them."""
    questions: Sequence[Gap]
    """What will be asked. An editor may use these only to leave room for them."""
    later_facts: Sequence[NewFact] = ()
    """What a later edit will add. Room is left for it, so that both get the same context."""
    at_once: int = 1
    """How many facts make a batch. Each batch is learnt on top of those before it."""
    of_several_cases: bool = False
    """If so, a question needs only some of the facts."""


class Editor(ABC):
    """A way to make a model take new facts as true. One is built for each task."""

    options_type: ClassVar[type[Options]] = Options
    needs: ClassVar[tuple[Capability, ...]] = ()
    """What it uses of a model besides its scores. Other models are refused before any work."""
    only_adds_context: ClassVar[bool] = False
    """If so, the questions of many edits go to the model in one call."""

    _leaves_no_trace = False  # seen on the first edit

    def __init_subclass__(cls) -> None:
        """Turn `only_adds_context` off for any subclass that changes the model's weights."""
        if "weights" in cls.needs:  # whatever it inherits
            cls.only_adds_context = False

    def __init__(self, options: Any, cases: Cases, inputs: Inputs) -> None:
        """Store the options. A subclass may also learn from `cases`, or open files by `inputs`."""
        self.options = options

    @abstractmethod
    def apply(self, model: Model, edit: Edit) -> AbstractContextManager[EditedModel]:
        """Return a context manager that yields the edited model, and undoes the edit on exit."""

    def check(self, model: Model) -> None:  # noqa: B027
        """Raise an error if this editor cannot edit the model. By default, accept any model."""

    @final
    @contextmanager
    def applied(self, model: Model, edit: Edit) -> Iterator[EditedModel]:
        """Yield the edited model from `apply`. On first use, verify that weights are restored."""
        if model.is_dry_run and "weights" in self.needs:
            yield EditedModel(model)  # it only lists the questions, which such an edit leaves alone
            return
        name = type(self).__name__
        before = None if self._leaves_no_trace or self.only_adds_context else model.weights_hash()
        with model.remembering(None), ExitStack() as stack:
            with _with_gradients(model) if "weights" in self.needs else nullcontext():
                applying = self.apply(model, edit)
                is_context = isinstance(applying, AbstractContextManager)
                edited = stack.enter_context(applying) if is_context else None
            if not isinstance(edited, EditedModel):
                raise KprobeError(
                    f"{name}.apply must be a @contextmanager that yields EditedModel."
                )
            yield stack.enter_context(closing(edited))
        if before and model.weights_hash() != before:
            raise KprobeError(f"{name}.apply left the weights changed. It must put them back.")
        self._leaves_no_trace = True


@contextmanager
def _with_gradients(model: Model) -> Iterator[None]:
    """Turn gradients on and dropout off for a `with` block, whatever the caller had set."""
    import torch

    from lm_eval_kprobe.models.local.network import evaluating

    with torch.inference_mode(False), torch.enable_grad(), evaluating(model.weights.module):
        yield


class NoEdit(Editor):
    """Changes nothing, so that a task measures the model before any edit."""

    only_adds_context = True

    @contextmanager
    def apply(self, model: Model, edit: Edit) -> Iterator[EditedModel]:
        """Yield the model unchanged, wrapped as an `EditedModel`."""
        yield EditedModel(model)


# By name, since most of them import torch.
_BUILT_IN = {
    "none": "base:NoEdit",
    "prompt": "context:PromptEditor",
    "ike": "ike:Ike",
    "ike_paper": "ike:AuthorsIke",
    "ft": "finetuning:FineTuning",
    "ft_l": "finetuning:ConstrainedFineTuning",
    "rome": "rome_memit:Rome",
    "memit": "rome_memit:Memit",
    "mend": "mend.editor:Mend",
}
EDITORS: Registry[Editor] = Registry(
    "editor", Editor, {name: f"{__package__}.{place}" for name, place in _BUILT_IN.items()}
)
