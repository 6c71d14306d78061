"""`kprobe tune`: trains a model with commonsense triples."""

import json
import math
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

import typer

from lm_eval_kprobe.cli import arguments
from lm_eval_kprobe.cli.output import console
from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.cache import new_folder
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.squad import open_questions, read_questions
from lm_eval_kprobe.data.triples import read_knowledge
from lm_eval_kprobe.models.auxiliary import DEFAULT_COHERENCY_MODEL
from lm_eval_kprobe.wording import Method, SentenceMaker

RECORD_FILE = "kprobe_tuning.json"
FORMAT_VERSION = 1
_LEARNING_RATES = {"margin": 5e-5, "c2t": 1e-3}
_MARGIN = 0.5
_margin_flag = partial(typer.Option, rich_help_panel="For --method margin")
_c2t_flag = partial(typer.Option, rich_help_panel="For --method c2t")


def tune(
    model: Annotated[
        str, typer.Option(help="The model to train: its name on the Hub, or its folder.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A new folder for the trained model.")
    ],
    method: Annotated[
        Literal["margin", "c2t"],
        typer.Option(
            help="margin teaches a causal model to prefer true triples to false ones. c2t "
            "adds layers that let a question-answering model use triples."
        ),
    ] = "margin",
    triples: Annotated[
        Path | None, typer.Option(help="A file of triples to train with. Default: ConceptNet's.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="How many steps to train. Default: 200, or for c2t one pass over the questions.",
        ),
    ] = None,
    batch_size: Annotated[
        int,
        typer.Option(
            min=1, help="How many true triples, or for c2t pieces of passages, a step has."
        ),
    ] = 16,
    learning_rate: Annotated[
        float | None,
        typer.Option(help="The highest learning rate. Default: 5e-5, or for c2t 1e-3."),
    ] = None,
    margin: Annotated[
        float | None,
        _margin_flag(
            help="How much likelier a true triple should be, in nats per token. Default: 0.5."
        ),
    ] = None,
    lm_only: Annotated[
        bool, _margin_flag("--lm-only", help="Train on the true triples alone, as a control.")
    ] = False,
    sentences: Annotated[
        Method | None, _margin_flag(help="How to turn a triple into a sentence. Default: grammar.")
    ] = None,
    questions: Annotated[
        Path | None,
        _c2t_flag(
            help="Questions to train on, in SQuAD's format. Default: SQuAD 1.1's training set."
        ),
    ] = None,
    no_knowledge: Annotated[
        bool, _c2t_flag("--no-knowledge", help="Train the layers without triples, as a control.")
    ] = False,
    seed: Annotated[int, typer.Option(help="Decides every random choice in training.")] = 0,
    model_args: arguments.ModelArgs = "",
    columns: arguments.ColumnsFlag = None,
    max_bad_records: arguments.MaxBadRecords = None,
) -> None:
    """Train a model with commonsense triples, and save it."""
    rate = _LEARNING_RATES[method] if learning_rate is None else learning_rate
    if not (0 < rate < math.inf and 0 <= (margin or 0) < math.inf):
        raise KprobeError("--learning-rate must be above 0, and --margin 0 or more.")
    if method == "margin" and (questions or no_knowledge):
        raise KprobeError("--questions and --no-knowledge belong to --method c2t. Add that.")
    if method == "c2t" and (margin is not None or lm_only or sentences):
        raise KprobeError("--method c2t takes no --margin, --lm-only or --sentences. Remove them.")
    if no_knowledge and triples:
        raise KprobeError("--no-knowledge uses no --triples. Remove one of the two.")

    from lm_eval_kprobe.harness.adapters import open_model
    from lm_eval_kprobe.training import c2t, loop
    from lm_eval_kprobe.training.margin import draw_pairs, train, true_triples, tunable

    settings = loop.Settings(steps, batch_size, rate, seed)
    with new_folder(output) as folder:
        inputs, layout = Inputs(), arguments.file_options(columns, None, max_bad_records).layout()
        if method == "c2t":
            own: dict[str, object] = {"method": method, "knowledge": not no_knowledge}
            asked = read_questions(open_questions(questions, "train-v1.1", inputs))
            known = None if no_knowledge else read_knowledge(triples, layout, inputs)
            reader = open_model(arguments.load_lm(model, model_args))
            losses = c2t.train(reader, asked, known, settings, folder)
        else:
            sentences = sentences or "grammar"
            margin = None if lm_only else _MARGIN if margin is None else margin
            own = {"sentences": sentences, "margin": margin}
            pairs = draw_pairs(*true_triples(triples, sentences, inputs, layout), settings)
            lm = arguments.load_lm(model, model_args, dtype="float32")
            weights = tunable(open_model(lm))
            maker = SentenceMaker(sentences, DEFAULT_COHERENCY_MODEL, inputs)
            losses = train(weights, pairs, maker, margin, settings)
            lm.model.save_pretrained(folder)
            lm.tokenizer.save_pretrained(folder)
        record = {
            "format_version": FORMAT_VERSION,
            "model": model,
            "inputs": inputs.hashes(),
            **own,
            "batch_size": batch_size,
            "learning_rate": rate,
            "seed": seed,
            "losses": [round(loss, 4) for loss in losses],
        }
        (folder / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")
    # One batch's loss says little.
    tenth = math.ceil(len(losses) / 10)
    first, last = fmean(losses[:tenth]), fmean(losses[-tenth:])
    console.print(
        f"The loss went from {first:.2f} to {last:.2f}, as means of the first and the last tenth "
        f"of the steps. Wrote {output}.",
        soft_wrap=True,
    )
