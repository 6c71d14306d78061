"""Prepares a model's arguments to be stored with a run, which others may get to read."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

_SECRET_NAME = re.compile(
    r"key(?!_value)|auth|bearer|jwt|secret|passw|credential|cookie|header|url|proxy"
    r"|(?<!bos_)(?<!end_)(?<!pad_)token$",
    re.IGNORECASE,
)
_HIDDEN = "..."
# These suit one machine, and `lm_eval` takes them as flags of its own.
_MACHINE_ARGUMENTS = ("device", "batch_size", "max_batch_size")
# Only these arguments say which model is meant. The others say where and how fast it runs.
_NAMING_ARGUMENTS = ("model", "pretrained", "revision", "peft", "dtype")


def public_name(model: str) -> str:
    """Return a model spec with only the arguments that name the model, and no credentials."""
    backend, _, rest = model.partition(":") if re.match(r"[\w-]{2,}:", model) else ("", "", model)
    first, *others = re.sub(r"(?<=//)[^/,]*@|\?[^,]*", "", rest).split(",")
    naming = [part for part in (first, *others) if part.partition("=")[0] in _NAMING_ARGUMENTS]
    address = [part for part in (first, *others) if part.startswith("base_url=")]
    parts = naming if "=" in first else [first, *naming]
    return f"{backend}{':' if backend else ''}{','.join(parts or address)}"


def without_secrets(value: Any) -> Any:
    """Replace keys, passwords and servers' addresses by "...", at any depth of the arguments."""
    if isinstance(value, Mapping):
        return {
            name: _HIDDEN if _SECRET_NAME.search(str(name)) else without_secrets(inner)
            for name, inner in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(without_secrets, value))
    return _HIDDEN if isinstance(value, str) and "://" in value else value


def storable_arguments(arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return arguments as JSON, without secrets, device or batch size. None if impossible."""
    kept = {name: value for name, value in arguments.items() if name not in _MACHINE_ARGUMENTS}
    try:
        storable: dict[str, Any] = json.loads(json.dumps(without_secrets(kept), default=_as_text))
    except TypeError:
        return None
    return storable


def _as_text(value: object) -> str:
    """Return a path or a torch dtype as a string, and raise TypeError for anything else."""
    if isinstance(value, os.PathLike) or type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    raise TypeError
