"""`kprobe data` and `kprobe path`: where things are, and getting them there."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal
from rich.padding import Padding
from rich.progress import track

from lm_eval_kprobe.cli.output import console
from lm_eval_kprobe.common import KprobeError, shipped_folder, suggestion
from lm_eval_kprobe.data.cache import write_atomically
from lm_eval_kprobe.data.sources import Source, download_folder, fetch, is_intact, locate, sources
from lm_eval_kprobe.models import auxiliary

_MODELS = "models"
_COMMERCIAL_USE = {
    True: "It allows commercial use.",
    False: "It does NOT allow commercial use.",
    None: "Whether commercial use is allowed is unknown.",
}

app = typer.Typer()


@app.callback(invoke_without_command=True)
def list_sources(context: typer.Context) -> None:
    """List the data sources, with their licences and the tasks that use them."""
    if context.invoked_subcommand:
        return
    for name, source in sources().items():
        console.print(f"{name}: {source.content} ({source.credit})", style="bold", soft_wrap=True)
        size = decimal(sum(file.size for file in source.files.values()))
        lines = (
            f"Licence: {source.licence}. {_COMMERCIAL_USE[source.commercial]}",
            f"Used by: {', '.join(source.tasks)}",
            f"Files: {size}, {_download_state(source)}\n",
        )
        console.print(Padding.indent("\n".join(lines), 2))
    console.print(f"Downloads go to {download_folder()}", soft_wrap=True)


@app.command("fetch")
def fetch_sources(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"Sources that `kprobe data` lists, or '{_MODELS}' for the helper models. "
            "Default: all."
        ),
    ] = None,
    to: Annotated[
        Path | None,
        typer.Option(help="Also copy the data to this folder, for KPROBE_DATA to name."),
    ] = None,
) -> None:
    """Download the data and the helper models, so that tasks can run without a network."""
    known = [*sources(), _MODELS]
    wanted = names or known
    for name in wanted:
        if name not in known:
            raise KprobeError(f"There is no source {name!r}. {suggestion(name, known)}")
    files = [file for name in wanted if name != _MODELS for file in sources()[name].files.values()]
    for file in track(files, "Fetching", console=console, transient=True):
        copy = fetch(file)
        if to:
            write_atomically(to / file.path, copy.read_bytes())
    if files:
        console.print(f"{len(files)} files are at hand, with the right checksums.")
    if _MODELS in wanted:
        auxiliary.load_encoder(auxiliary.DEFAULT_ENCODER)
        auxiliary.load_coherency_model(auxiliary.DEFAULT_COHERENCY_MODEL)
        console.print("The helper models are in the Hugging Face cache (HF_HOME).")


def path() -> None:
    """Print the folder of the task YAMLs, for lm_eval's --include_path."""
    print(shipped_folder("tasks"))


def _download_state(source: Source) -> str:
    """Say in a few words whether the files of a source are here and intact, such as "ready"."""
    found = [(file, copy) for file in source.files.values() if (copy := locate(file))]
    if damaged := sum(not is_intact(file, copy) for file, copy in found):
        return f"{damaged} damaged"
    if len(found) == len(source.files):
        return "ready"
    return f"{len(found)} of {len(source.files)} files" if found else "not fetched"
