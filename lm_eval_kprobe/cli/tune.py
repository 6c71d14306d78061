"""`kprobe tune`: margin fine-tuning on triples."""

import json
import math
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from tqdm import tqdm

from lm_eval_kprobe.cli.layout import Columns, MaxBadRecords, file_options
from lm_eval_kprobe.cli.loading import ModelArgs, load_lm
from lm_eval_kprobe.cli.output import console
from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.cache import new_folder
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.models.auxiliary import DEFAULT_COHERENCY_MODEL
from lm_eval_kprobe.training.examples import true_triples, with_corruptions
from lm_eval_kprobe.wording.sentences import Method, SentenceMaker

RECORD_FILE = "kprobe_tuning.json"
FORMAT_VERSION = 1


def tune(
    model: Annotated[str, typer.Option(help="A causal model: its name on the Hub, or its folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder to write.")],
    triples: Annotated[
        Path | None, typer.Option(help="Your triples. Default: ConceptNet's training set.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1)] = 200,
    batch_size: Annotated[int, typer.Option(min=1, help="True triples per step.")] = 16,
    learning_rate: Annotated[float, typer.Option(help="The peak of the schedule.")] = 5e-5,
    margin: Annotated[float, typer.Option(help="In nats per token.")] = 0.5,
    lm_only: Annotated[
        bool, typer.Option("--lm-only", help="The control: the same steps without the margin loss.")
    ] = False,
    sentences: Annotated[Method, typer.Option(help="How a triple is worded.")] = "grammar",
    seed: int = 0,
    model_args: ModelArgs = "",
    columns: Columns = None,
    max_bad_records: MaxBadRecords = None,
) -> None:
    """Fine-tune a model to find true triples likelier than corrupted ones, and save it."""
    if not (0 < learning_rate < math.inf and 0 <= margin < math.inf):
        raise KprobeError("--learning-rate must be above 0, and --margin 0 or more.")
    with new_folder(output) as folder:
        inputs, layout = Inputs(), file_options(columns, None, max_bad_records).layout()
        pairs = with_corruptions(*true_triples(triples, sentences, inputs, layout), seed)
        drawn = [triple for pair in islice(pairs, steps * batch_size) for triple in pair]

        from lm_eval_kprobe.harness.adapters import open_model
        from lm_eval_kprobe.training import margin as method

        lm = load_lm(model, model_args, dtype="float32")
        weights = method.tunable(open_model(lm))
        maker = SentenceMaker(sentences, DEFAULT_COHERENCY_MODEL, inputs)
        texts = [wording.text for wording in maker.word(drawn)]
        batches = method.into_batches(
            list(zip(texts[::2], texts[1::2], strict=True)), batch_size, seed
        )
        used_margin = None if lm_only else margin
        run = method.tune(
            weights, batches, margin=used_margin, learning_rate=learning_rate, seed=seed
        )
        losses = list(tqdm(run, total=steps, unit="step", leave=False))

        lm.model.save_pretrained(folder)
        lm.tokenizer.save_pretrained(folder)
        record = {
            "format_version": FORMAT_VERSION,
            "model": model,
            "inputs": inputs.hashes(),
            "sentences": sentences,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "margin": used_margin,
            "seed": seed,
            "losses": [round(loss, 4) for loss in losses],
        }
        (folder / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")
    console.print(
        f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}. Wrote {output}.", soft_wrap=True
    )
