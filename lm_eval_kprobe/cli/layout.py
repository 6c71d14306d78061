"""The flags that say how a user's file is laid out."""

import json
from typing import Annotated

import typer
from pydantic import ValidationError

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.parsing import explain
from lm_eval_kprobe.options import FileOptions

Columns = Annotated[
    str | None, typer.Option(help='Which column is which, as JSON: {"subject": "Drug"}.')
]
Separator = Annotated[
    str | None, typer.Option(help=r"What divides several values in one cell; \n is a line break.")
]
MaxBadRecords = Annotated[
    int | None, typer.Option(min=0, help="How many bad records may be left out.")
]


def file_options(
    columns: str | None, separator: str | None, max_bad_records: int | None
) -> FileOptions:
    separator = separator and separator.replace(r"\n", "\n")
    try:
        mapping = json.loads(columns) if columns else None
        return FileOptions(columns=mapping, separator=separator, max_bad_records=max_bad_records)
    except json.JSONDecodeError as error:
        example = '{"subject": "Drug"}'
        raise KprobeError(f"--columns is not JSON ({error}). Try '{example}'.") from error
    except ValidationError as error:
        raise KprobeError(f"The option {explain(error)}") from error
