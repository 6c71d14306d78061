"""Hands records from Python to the readers of files, so that both are read by the same rules."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pandas import DataFrame, Series, isna

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.cache import write_atomically
from lm_eval_kprobe.data.parsing import PYTHON_OBJECT
from lm_eval_kprobe.running.definition import all_options_types

RunOptions = Mapping[str, Any] | None


@contextmanager
def records_as_files(options: Mapping[str, Any]) -> Iterator[tuple[Any, dict[str, str]]]:
    """Save lists or DataFrames that options give in place of paths as temporary JSONL files.

    Yield the new options, and the label by which messages name each temporary file.
    """
    labels: dict[str, str] = {}

    def with_files(name: str, value: Any) -> Any:
        """Return an option's value with in-memory records, at any depth, replaced by a path."""
        if name and isinstance(value, DataFrame | Mapping | list | tuple) and _is_file_option(name):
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


def _is_file_option(option: str) -> bool:
    return any(option in options_type.file_names() for options_type in all_options_types())


def _json_lines(option: str, value: Any) -> Iterator[str]:
    """Yield a line of JSON for each record of the option's DataFrame, list or single dict."""
    if isinstance(value, DataFrame):
        named = value.reset_index() if any(value.index.names) else value
        if not named.columns.is_unique:
            raise KprobeError(f"Two columns of the given {option} have one name. Rename one.")
        rows = zip(*(_column_values(column) for _, column in named.items()), strict=True)
        value = (dict(zip(named.columns, row, strict=True)) for row in rows)
    for record in [value] if isinstance(value, Mapping) else value:
        row = {"prompt": record} if option == "prompts" and isinstance(record, str) else record
        yield f"{json.dumps(_as_json_data(row))}\n"


def _column_values(column: Series) -> Iterable[Any]:
    """Return a column's values as Python objects, but float16 and float32 as NumPy scalars."""
    array = column.to_numpy()
    return list(array if array.dtype in (np.float16, np.float32) else column.tolist())


def _as_json_data(value: Any) -> Any:
    """Convert NumPy and pandas values to JSON data, and leave out missing fields."""
    if isinstance(value, np.ndarray):
        return _as_json_data(list(value) if value.ndim else value[()])
    if isinstance(value, np.floating):
        value = float(str(value))  # widened as a number, a float32 1.1 would be 1.100000023841858
    elif isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if isinstance(value, Mapping):
        return {str(k): _as_json_data(v) for k, v in value.items() if isna(v) is not True}
    if isinstance(value, list | tuple):
        return [_as_json_data(entry) for entry in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)  # one missing value makes pandas turn a column of years into 1867.0
    if isinstance(value, str | int | float | None):
        return value
    # Only the reader knows whether the column is used. Only the type is named, since the text is
    # hashed, and a repr may hold an address.
    return {PYTHON_OBJECT: f"a value of the type {type(value).__name__}"}
