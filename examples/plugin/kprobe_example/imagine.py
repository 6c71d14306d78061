from contextlib import contextmanager

from lm_eval_kprobe import EditedModel, Editor, Options


class ImagineOptions(Options):
    opening: str = "Imagine this:"


class Imagine(Editor):
    """Asks the model to imagine the new facts."""

    options_type = ImagineOptions

    @contextmanager
    def apply(self, model, edit):
        facts = " ".join(f"{fact.prompt} {fact.answer}." for fact in edit.facts)
        yield EditedModel(model, context=lambda text: f"{self.options.opening} {facts} {text}")
