"""Loads a model on any backend of the harness, for commands and for Python."""

import os
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from os.path import lexists
from typing import Any, Self

import torch
from lm_eval.api.model import LM
from lm_eval.api.registry import get_model, model_registry
from lm_eval.models.api_models import TemplateAPI
from lm_eval.models.gguf import GGUFLM
from lm_eval.utils import simple_parse_args_string

from lm_eval_kprobe.common import CHECK_THE_NAME, KprobeError, explaining_errors, suggestion
from lm_eval_kprobe.harness.adapters import makeup_of, open_model
from lm_eval_kprobe.harness.backend import KprobeLM
from lm_eval_kprobe.harness.batches import placed
from lm_eval_kprobe.harness.model_files import ModelFiles
from lm_eval_kprobe.harness.registration import register_backend
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Makeup
from lm_eval_kprobe.models.source import storable_arguments

_BACKEND = re.compile(r"([\w-]{2,}):(.*)", re.DOTALL)
_NAMING_ARGUMENTS = ("peft", "lora_local_path", "delta", "pretrained", "model")
_USE_OUR_BACKEND = "Try the backend kprobe, which also loads adapters that hold an output layer."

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

    @property
    def name(self) -> str:
        """The model's name as the user gave it. A model with an adapter goes by the adapter's."""
        names = (self.arguments.get(key) for key in _NAMING_ARGUMENTS)
        return str(next(filter(None, names), "the model"))

    def describe(self) -> Makeup:
        """Check the model's files, and return its config, tokenizer and chat template settings.

        No weights are loaded. The result is empty for a chat API, or for an engine in this process.
        """
        with self._explaining_errors():
            if self.is_local:
                return ModelFiles.find(self.arguments).describe()
            is_served = issubclass(get_model(self.backend), TemplateAPI | GGUFLM)
        return makeup_of(self.load()) if is_served else {}

    def load(self) -> LM:
        """Build the harness's model. Whatever is wrong with it raises one `KprobeError`."""
        if self.backend == "kprobe":
            return KprobeLM(**{"batch_size": "auto"} | self.arguments)
        # This process may have threads by now, after which vLLM's default, a fork, can hang.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        with self._explaining_errors():
            arguments = self._hf_arguments() if self.backend == "hf" else self.arguments
        with self._explaining_errors(_USE_OUR_BACKEND if "peft" in arguments else CHECK_THE_NAME):
            lm = get_model(self.backend)(**arguments)
        lm.stored_arguments = storable_arguments(arguments)
        return lm

    def _hf_arguments(self) -> dict[str, Any]:
        """Return the `hf` backend's arguments, with device, batch size and adapter filled in."""
        if self.arguments.get("parallelize") and not torch.accelerator.is_available():
            # hf would put it all on the disk.
            raise KprobeError("parallelize=True needs a GPU, and there is none. Remove it.")
        files = ModelFiles.find(placed(self.arguments))
        batch = {} if files.arguments["device"] == "cpu" else {"batch_size": "auto"}
        return batch | files.arguments | ({"peft": files.adapter} if files.adapter else {})

    def _explaining_errors(self, advice: str = CHECK_THE_NAME) -> AbstractContextManager[None]:
        return explaining_errors(f"{self.name} on the backend {self.backend}", advice)


def load_model(pretrained: Any, *, device: str | None = None, **model_args: Any) -> KprobeLM:
    """Load a model as `--model kprobe` does. It serves the harness, and answers like a `Model`.

    `pretrained` is the name or the folder of a model or a PEFT adapter, or a transformers model.
    By default, the device is a GPU if there is one, and the batch is chosen to suit it.
    `model_args` are those of the harness's `hf` backend, such as `dtype` or `batch_size`.
    """
    arguments = {"pretrained": pretrained, "device": device or "auto", **model_args}
    lm: KprobeLM = NamedModel("kprobe", arguments).load()
    return lm


def as_lm(model: Any) -> LM:
    """Return a model of the harness as it is, and load anything else with `load_model`."""
    return model if isinstance(model, LM) else load_model(model)


def load_to_generate(name: str) -> Model:
    """Load a model that only generates, such as a judge, from [BACKEND:]NAME[,KEY=VALUE...]."""
    return open_model(NamedModel.parse(name, "").load(), only_generates=True)
