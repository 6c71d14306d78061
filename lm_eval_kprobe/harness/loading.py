"""Loads a model on any backend of the harness, for commands and for Python."""

import re
from dataclasses import dataclass, field
from os.path import lexists
from typing import Any, Self

import torch
from lm_eval.api.model import LM
from lm_eval.api.registry import get_model, model_registry
from lm_eval.utils import simple_parse_args_string

from lm_eval_kprobe.common import KprobeError, first_line, suggestion
from lm_eval_kprobe.harness.backend import KprobeLM, default_device
from lm_eval_kprobe.harness.registration import register_backend

_BACKEND = re.compile(r"([\w-]{2,}):(.*)", re.DOTALL)
# Backends report a bad name, argument or device, or a missing package, with any of these.
_LOADING_ERRORS = (
    AssertionError,
    AttributeError,
    ImportError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)

parse_model_args = simple_parse_args_string


@dataclass(frozen=True)
class NamedModel:
    """A model that is not loaded yet: a backend of the harness, and its arguments."""

    backend: str
    arguments: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, text: str, shared_arguments: str) -> Self:
        """Parse [BACKEND:]NAME[,KEY=VALUE...]. An existing path is always taken as the name."""
        prefixed = None if lexists(text) else _BACKEND.fullmatch(text)
        backend, rest = prefixed.groups() if prefixed else (None, text)
        name, _, own = (rest, "", "") if lexists(rest) else rest.partition(",")
        if "=" in name and not lexists(name):
            name, own = "", rest
        register_backend()
        if backend and backend not in model_registry:
            raise KprobeError(
                f"There is no backend {backend!r}. {suggestion(backend, model_registry)}"
            )
        arguments = parse_model_args(shared_arguments) | parse_model_args(own)
        named = {"pretrained": name} if name else {}
        if not backend and "pretrained" not in arguments | named:
            raise KprobeError("A model has no name. Write [BACKEND:]NAME[,KEY=VALUE...].")
        return cls(backend or "kprobe", arguments | named)

    @property
    def is_local(self) -> bool:
        """Whether transformers runs it in this process, where its weights can be hashed."""
        return self.backend in ("kprobe", "hf")

    def load(self) -> LM:
        """Build the harness's model. Whatever is wrong with it raises one `KprobeError`."""
        is_spread = self.backend == "hf" and self.arguments.get("parallelize")
        if is_spread and not torch.accelerator.is_available():  # hf would put it all on the disk
            raise KprobeError("parallelize=True needs a GPU, and there is none. Remove it.")
        defaults = {"device": default_device()} if self.is_local else {}
        pretrained = self.arguments.get("pretrained", "the model")
        try:
            kind = KprobeLM if self.backend == "kprobe" else get_model(self.backend)
            return kind(**defaults | self.arguments)
        except _LOADING_ERRORS as error:
            raise KprobeError(
                f"Could not load {getattr(pretrained, 'name_or_path', pretrained)} on the backend "
                f"{self.backend} ({first_line(error)}). "
                "Check the name or the folder, the model's arguments, and the network."
            ) from error


def load_model(pretrained: Any, *, device: str | None = None, **model_args: Any) -> KprobeLM:
    """Load a model as `--model kprobe` does. It serves the harness, and answers like a `Model`.

    `pretrained` is a name, a folder or a transformers model. The device is a GPU if there is one.
    `model_args` are those of the harness's `hf` backend, such as `dtype` or `batch_size`.
    """
    arguments = {"pretrained": pretrained, "device": device or "auto", **model_args}
    lm: KprobeLM = NamedModel("kprobe", arguments).load()
    return lm


def as_lm(model: Any) -> LM:
    """Return a model of the harness as it is, and load anything else with `load_model`."""
    return model if isinstance(model, LM) else load_model(model)
