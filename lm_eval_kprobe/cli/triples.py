"""`kprobe triples`: commonsense mining, by ranking unlabelled triples."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from more_itertools import chunked
from tqdm import tqdm

from lm_eval_kprobe.cli import arguments
from lm_eval_kprobe.cli.output import console, table
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.rows import as_csv
from lm_eval_kprobe.data.triples import read_own_triples
from lm_eval_kprobe.models.auxiliary import DEFAULT_COHERENCY_MODEL
from lm_eval_kprobe.probes.commonsense.triples import DEFAULT_LAMBDA, Pmi, pmi_terms
from lm_eval_kprobe.wording import Method, SentenceMaker, known_relations

_FORMAT_VERSION = 1
_HEADERS = ("score", "relation", "head", "tail", "sentence")


def triples(
    file: Annotated[Path, typer.Argument(help="A table with the columns relation, head and tail.")],
    model: arguments.ModelName,
    sentences: Annotated[
        Method, typer.Option(help="How to turn a triple into a sentence.")
    ] = "coherency",
    coherency_model: Annotated[
        str, typer.Option(help="The model that picks the sentence under --sentences coherency.")
    ] = DEFAULT_COHERENCY_MODEL,
    weight: Annotated[
        float,
        typer.Option(
            "--lambda",
            min=0,
            max=100,
            help="The weight of log P(tail given head) against log P(tail).",
        ),
    ] = DEFAULT_LAMBDA,
    output_format: Annotated[
        Literal["table", "csv", "json"], typer.Option("--format", help="How to print the ranking.")
    ] = "table",
    model_args: arguments.ModelArgs = "",
    columns: arguments.ColumnsFlag = None,
    max_bad_records: arguments.MaxBadRecords = None,
) -> None:
    """Rank commonsense triples by how plausible a model finds them (their PMI)."""
    inputs, layout = Inputs(), arguments.file_options(columns, None, max_bad_records).layout()
    relations = known_relations(sentences, inputs)
    found = read_own_triples(inputs.open("triples", file), relations, layout=layout)
    maker = SentenceMaker(sentences, coherency_model, inputs)
    asked = arguments.open_named_model(model, model_args)

    rows = []
    with tqdm(total=len(found), unit="triple", leave=False) as progress:
        for batch in chunked(found, Pmi.batch_size):
            wordings = maker.word(batch)
            conditional, marginal, _ = pmi_terms(asked, wordings)
            scores = (weight * conditional - marginal).round(3).tolist()
            rows += [
                (score, triple.relation, triple.head, triple.tail, wording.text)
                for score, triple, wording in zip(scores, batch, wordings, strict=True)
            ]
            progress.update(len(batch))
    rows.sort(key=lambda row: -row[0])

    if output_format == "csv":
        sys.stdout.write(as_csv([_HEADERS, *rows]))
    elif output_format == "json":
        ranked = [dict(zip(_HEADERS, row, strict=True)) for row in rows]
        print(json.dumps({"format_version": _FORMAT_VERSION, "triples": ranked}, indent=2))
    else:
        console.print(table(_HEADERS, [(f"{score:.2f}", *texts) for score, *texts in rows]))
