"""Finds and checks the files of a transformers model or a PEFT adapter, before weights load."""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.utils import cached_file, find_adapter_config_file

from lm_eval_kprobe.common import KprobeError, explaining_errors
from lm_eval_kprobe.models.local.masked import is_masked
from lm_eval_kprobe.models.makeup import network_makeup, text_makeup
from lm_eval_kprobe.models.queries import Makeup
from lm_eval_kprobe.models.reading.reader import is_reader
from lm_eval_kprobe.models.tokens import SAVE_THE_TOKENIZER, require_vocabulary

_WHOLE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_TRAINING_LEFTOVERS = ["checkpoint-*/*", "runs/*", "*.gguf", "*.pt", "*.pth"]


@dataclass(frozen=True)
class ModelFiles:
    """The files of a model that `pretrained` and perhaps `peft` name: its base, and any adapter."""

    arguments: dict[str, Any]
    """The arguments of the `hf` backend for the base model and the tokenizer."""
    adapter: str | None = None
    """The adapter's name, as the user gave it."""
    adapter_folder: Path | None = None

    @classmethod
    def find(cls, given: Mapping[str, Any]) -> Self:
        """Find the base model and any adapter that arguments name, and refuse damaged weights."""
        arguments, name = dict(given), str(given["pretrained"])
        hub = _hub_arguments(given)
        adapter, folder = arguments.pop("peft", None), None
        if adapter:
            adapter = str(adapter)
            folder = _adapter_folder(adapter, hub | {"subfolder": ""})
        elif _is_adapter(name, hub):
            adapter, folder = name, _adapter_folder(name, hub)
            arguments |= _base_of(folder)
        if folder:
            _require_whole_weights(folder)
            has_tokenizer = (folder / "tokenizer_config.json").is_file()
            if has_tokenizer and not (arguments.get("tokenizer") or arguments.get("subfolder")):
                arguments["tokenizer"] = str(folder)
        _require_whole_weights(Path(arguments["pretrained"]))
        return cls(arguments, adapter, folder)

    def describe(self) -> Makeup:
        """Return the makeup (configs, tokenizer, chat template) without loading weights."""
        arguments, name = self.arguments, self.arguments["pretrained"]
        hub = _hub_arguments(arguments)
        reading = hub | {"trust_remote_code": arguments.get("trust_remote_code", False)}
        reading["gguf_file"] = arguments.get("gguf_file")
        config = AutoConfig.from_pretrained(name, **reading)
        config.update({key: value for key, value in arguments.items() if hasattr(config, key)})
        if (adds_bos := arguments.get("add_bos_token")) is not None:
            reading["add_bos_token"] = adds_bos
        with explaining_tokenizer_errors(source := arguments.get("tokenizer") or name):
            tokenizer = AutoTokenizer.from_pretrained(source, **reading)
        require_vocabulary(tokenizer)
        adapters = {"default": _adapter_config(self.adapter_folder)} if self.adapter_folder else {}
        generation = _generation_config(name, config, hub)
        return network_makeup(config, adapters) | text_makeup(tokenizer, generation)

    def with_adapter(self, model: PreTrainedModel) -> Any:
        """Return the base model with the adapter on it.

        The harness's own way cuts the vocabulary to the tokenizer's size, and ties the output
        layer to the embeddings again. Either breaks an adapter that has saved those layers.
        """
        from peft import PeftModel, load_peft_weights

        folder = str(self.adapter_folder)
        advice = f"Check that it was trained on {self.arguments['pretrained']}."
        with explaining_errors(f"the adapter {self.adapter}", advice), warnings.catch_warnings():
            if size := _saved_vocabulary_size(model, load_peft_weights(folder, device="cpu")):
                model.resize_token_embeddings(size, mean_resizing=False)
            # PEFT would go on, and the base model's scores would pass for the adapter's.
            warnings.filterwarnings("error", message=".*missing adapter keys")
            return PeftModel.from_pretrained(model, folder)


def explaining_tokenizer_errors(name: object) -> AbstractContextManager[None]:
    """Return a context manager that re-raises tokenizer loading errors as `KprobeError`."""
    return explaining_errors(f"the tokenizer of {name}", SAVE_THE_TOKENIZER)


def _hub_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the Hub's `revision`, `subfolder` and `token` out of a model's arguments."""
    places = {key: str(arguments[key]) for key in ("revision", "subfolder") if arguments.get(key)}
    return places | {"token": arguments.get("token")}


def _generation_config(
    name: str, config: PretrainedConfig, hub: Mapping[str, Any]
) -> GenerationConfig | None:
    """Return the generation settings that transformers would give the model, if it generates."""
    if is_masked(config) or is_reader(config):
        return None
    try:
        return GenerationConfig.from_pretrained(name, **hub)
    except OSError:  # it has no such file, and transformers then does the same
        return GenerationConfig.from_model_config(config)


def _is_adapter(name: str, hub: Mapping[str, Any]) -> bool:
    """Tell whether a folder or a name on the Hub holds an adapter, and no whole model."""
    is_whole = any(any(Path(name).glob(pattern)) for pattern in _WHOLE_WEIGHTS)
    return not is_whole and find_adapter_config_file(name, **hub) is not None


def _adapter_folder(name: str, hub: Mapping[str, Any]) -> Path:
    """Return the folder of an adapter, after downloading it if it is on the Hub."""
    with explaining_errors(f"the adapter {name}"):
        folder = Path(name)
        if not folder.is_dir():
            wanted = f"{hub['subfolder']}/*" if hub.get("subfolder") else None
            folder = Path(
                snapshot_download(
                    name,
                    revision=hub.get("revision"),
                    token=hub.get("token"),
                    allow_patterns=wanted,
                    ignore_patterns=None if wanted else _TRAINING_LEFTOVERS,
                )
            )
    folder /= str(hub.get("subfolder", ""))
    for pattern in ("adapter_config.json", "adapter_model.*"):
        if not any(folder.glob(pattern)):
            raise KprobeError(f"{name} has no {pattern}. Name the folder that PEFT saved.")
    return folder


def _adapter_config(folder: Path) -> Any:
    from peft import PeftConfig

    with explaining_errors(str(folder / "adapter_config.json"), "Save the adapter again."):
        return PeftConfig.from_pretrained(str(folder))


def _base_of(folder: Path) -> dict[str, Any]:
    """Return the arguments that name the model on which an adapter was trained."""
    config = _adapter_config(folder)
    name, revision = config.base_model_name_or_path or "", config.revision or "main"
    advice = f"Name the base model yourself: BASE,peft={folder}."
    with explaining_errors(f"{name!r}, the base model that the adapter names", advice):
        cached_file(name, "config.json", revision=revision)
    return {"pretrained": name, "revision": revision, "subfolder": ""}


def _require_whole_weights(folder: Path) -> None:
    """Refuse a folder with a safetensors file that is cut short, as after a broken copy."""
    for file in sorted(folder.glob("*model*.safetensors")):
        advice = "The file is cut short or damaged. Copy or save it again."
        with explaining_errors(str(file), advice), safe_open(file, "pt"):
            pass


def _saved_vocabulary_size(model: PreTrainedModel, saved: Mapping[str, Any]) -> int | None:
    """Return the number of tokens in the embeddings or the output layer that an adapter holds."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    endings = tuple(
        f".{name}.{weight}"
        for name, module in model.named_modules()
        if module in layers
        for weight in ("weight", "base_layer.weight", "lora_B.weight")
    )
    return next((len(tensor) for key, tensor in saved.items() if key.endswith(endings)), None)
