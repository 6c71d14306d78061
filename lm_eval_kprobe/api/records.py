"""Hands records from Python to the readers of files, so that both are read by the same rules."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pandas import DataFrame, isna

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.cache import write_atomically
from lm_eval_kprobe.editors.base import EDITORS
from lm_eval_kprobe.probes.registry import PROBES

RunOptions = Mapping[str, Any] | None


@contextmanager
def records_as_files(options: Mapping[str, Any]) -> Iterator[tuple[Any, dict[str, str]]]:
    """Write records that stand for a file to a temporary one. Yield the options and file labels."""
    labels: dict[str, str] = {}

    def with_files(name: str, value: Any) -> Any:
        if name and isinstance(value, DataFrame | Mapping | list | tuple) and _takes_a_file(name):
            file = Path(folder) / f"{len(labels)}" / f"{name}.jsonl"
            labels[str(file)] = f"the given {name}"
            write_atomically(file, "".join(_json_lines(name, value)).encode())
            return file
        if isinstance(value, Mapping):
            return {key: with_files(key, inner) for key, inner in value.items()}
        return value

    with TemporaryDirectory() as folder:
        try:
            yield with_files("", options), labels
        except KprobeError as error:
            message = str(error)
            for file, label in labels.items():
                message = message.replace(f"{file}, line", f"{label}, record").replace(file, label)
            error.args = (message,)
            raise


def _takes_a_file(option: str) -> bool:
    types = [probe.options_for({}) for probe in PROBES.known()]
    types += [editor.options_type for editor in EDITORS.known()]
    return any(option in options_type.file_names() for options_type in types)


def _json_lines(option: str, value: Any) -> Iterator[str]:
    if isinstance(value, DataFrame):
        named = value.reset_index() if any(value.index.names) else value
        if not named.columns.is_unique:
            raise KprobeError(f"Two columns of the given {option} have one name. Rename one.")
        value = named.to_dict("records")
    for record in [value] if isinstance(value, Mapping) else value:
        row = {"prompt": record} if option == "prompts" and isinstance(record, str) else record
        yield f"{json.dumps(_as_json_data(option, row))}\n"


def _as_json_data(option: str, value: Any) -> Any:
    """Return JSON data, without the fields that pandas marks as missing."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(k): _as_json_data(option, v) for k, v in value.items() if isna(v) is not True}
    if isinstance(value, list | tuple):
        return [_as_json_data(option, entry) for entry in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)  # one missing value makes pandas turn a column of years into 1867.0
    if not isinstance(value, str | int | float | None):
        raise KprobeError(f"The given {option} hold {value!r:.80}. Turn it into text.")
    return value
