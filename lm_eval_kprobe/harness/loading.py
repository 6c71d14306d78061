"""Loads a model on any backend of the harness, from one argument of a command."""

import re
from contextlib import nullcontext
from dataclasses import dataclass, field
from os.path import lexists
from typing import Any, Self

import torch
from lm_eval.api.model import LM
from lm_eval.api.registry import get_model, model_registry
from lm_eval.utils import simple_parse_args_string

from lm_eval_kprobe.common import KprobeError, first_line, suggestion
from lm_eval_kprobe.harness.backend import KprobeLM
from lm_eval_kprobe.harness.registration import register_backend
from lm_eval_kprobe.models.local.network import evaluating

_BACKEND = re.compile(r"([\w-]{2,}):(.*)", re.DOTALL)


@dataclass(frozen=True)
class NamedModel:
    backend: str
    arguments: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, text: str, shared_arguments: str) -> Self:
        """Read [BACKEND:]NAME[,KEY=VALUE...]. A path that exists is a name, whatever it holds."""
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
        arguments = simple_parse_args_string(shared_arguments) | simple_parse_args_string(own)
        named = {"pretrained": name} if name else {}
        if not backend and "pretrained" not in arguments | named:
            raise KprobeError("A model has no name. Write [BACKEND:]NAME[,KEY=VALUE...].")
        return cls(backend or "kprobe", arguments | named)

    @property
    def is_local(self) -> bool:
        """Whether transformers runs it in this process, where its weights can be hashed."""
        return self.backend in ("kprobe", "hf")

    def load(self) -> LM:
        is_spread = self.backend == "hf" and self.arguments.get("parallelize")
        if is_spread and not torch.accelerator.is_available():  # hf would put it all on the disk
            raise KprobeError("parallelize=True needs a GPU, and there is none. Remove it.")
        device = "cuda" if torch.cuda.is_available() else "cpu"
        defaults = {"device": device} if self.is_local else {}
        try:
            return get_model(self.backend).create_from_arg_obj(defaults | self.arguments)
        # Backends report a bad name, argument or device, or a missing package, with any of these.
        except (
            AssertionError,
            AttributeError,
            ImportError,
            OSError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise KprobeError(
                f"Could not load {self.arguments.get('pretrained', 'the model')} on the backend "
                f"{self.backend} ({first_line(error)}). Check its name and its arguments."
            ) from error


def load_model(pretrained: Any, *, device: str | None = None, **model_args: Any) -> LM:
    """Load a causal or a masked model, as `--model kprobe` does.

    `pretrained` is a name, a folder or a transformers model. The device is a GPU if there is one.
    `model_args` are those of the harness's `hf` backend, such as `dtype` or `batch_size`.
    """
    # The harness would take a model that is being trained out of that mode for good.
    is_module = isinstance(pretrained, torch.nn.Module)
    try:
        with evaluating(pretrained) if is_module else nullcontext():
            return KprobeLM(pretrained, device=device or "auto", **model_args)
    # transformers reports a bad name, argument or device, or a missing package, with any of these.
    except (AssertionError, AttributeError, ImportError, OSError, TypeError, ValueError) as error:
        name = getattr(pretrained, "name_or_path", pretrained)
        raise KprobeError(
            f"Could not load {name} ({first_line(error)}). "
            "Check the name or the folder, the model's arguments, and the network."
        ) from error


def as_lm(model: Any) -> LM:
    return model if isinstance(model, LM) else load_model(model)
