"""`kprobe mine`, `kprobe paraphrase` and `kprobe fit`: from one prompt to a weighted set."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, cast

import typer
from more_itertools import map_reduce
from tqdm import tqdm

from lm_eval_kprobe.cli import arguments
from lm_eval_kprobe.cli.output import console, table
from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.cache import require_new, write_atomically
from lm_eval_kprobe.data.corpus import corpus_files, passages
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.own_facts import ONLY_RELATION, read_facts
from lm_eval_kprobe.data.prompt_sets import PromptRow, PromptSet, read_prompts, write_prompts
from lm_eval_kprobe.mining.paraphrasing import DEFAULT_TRANSLATOR, beam_search, paraphrases

Top = Annotated[int, typer.Option(min=1, help="How many prompts to keep per relation.")]

_DEFAULT_PIPELINE = "en_core_web_sm"
_SHOWN = 3


def mine(
    corpus: Annotated[
        Path,
        typer.Argument(
            help="The text to search: a file of text or JSON Lines, or a folder of them."
        ),
    ],
    facts: Annotated[
        Path, typer.Option(help="Your facts. Those that the task will test are not used.")
    ],
    output: arguments.Output,
    prompts: Annotated[
        Path | None, typer.Option(help="Your own prompts, to copy to the start of the output.")
    ] = None,
    method: Annotated[
        Literal["both", "middle"],
        typer.Option(
            help="middle takes the words between subject and object. both also takes their "
            "dependency path, which needs a spaCy pipeline."
        ),
    ] = "both",
    pipeline: Annotated[
        str | None,
        typer.Option(
            help=f"The name or folder of the spaCy pipeline. Default: {_DEFAULT_PIPELINE}."
        ),
    ] = None,
    top: Top = 40,
    seed: Annotated[
        int, typer.Option(help="The task's seed, which decides the facts that it tests.")
    ] = 0,
    processes: Annotated[int, typer.Option(min=1, help="How many processes share the work.")] = 1,
    columns: arguments.ColumnsFlag = None,
    separator: arguments.Separator = None,
    max_bad_records: arguments.MaxBadRecords = None,
) -> None:
    """Find prompts in a text, from sentences that name the subject and object of a fact."""
    from lm_eval_kprobe.mining import mining

    _require_new_jsonl(output)
    inputs, files = Inputs(), corpus_files(corpus)
    layout = arguments.file_options(columns, separator, max_bad_records).layout()
    given = read_prompts(prompts, inputs, layout.for_prompts()) if prompts else PromptSet()
    relations = read_facts(facts, inputs, seed, layout.for_facts())
    if not (training := [fact for divided in relations.values() for fact in divided.train]):
        raise KprobeError(f"{facts} has no training facts. Add some, with the split 'train'.")
    parser = (pipeline or _DEFAULT_PIPELINE) if method == "both" else None
    try:
        if parser:
            mining.load_pipeline(parser)
    except KprobeError as error:
        if pipeline:
            raise
        log.warning("%s Going on with middle words only.", error)
        parser = None

    lines = tqdm((line for file in files for line in passages(file)), unit=" lines", leave=False)
    best = mining.commonest(mining.mine(lines, training, parser, processes), top)
    if not best:
        raise KprobeError(
            "No prompt was found. A sentence must spell a training fact's subject and object "
            "exactly, on one line, with a few words that are not all stop words between them."
        )
    if barren := [name for name in relations if name not in best]:
        log.warning("No prompt was found for these relations: %s.", ", ".join(barren))
    # With no full stop, a masked model would fill a final gap with one.
    made = [
        PromptRow(
            relation="" if name == ONLY_RELATION else name,
            prompt=f"{text}.",
            origin="mined",
            mentions=count,
        )
        for name, found in best.items()
        for text, count in found
    ]
    _write_and_show(output, given, made)


def paraphrase(
    prompts: Annotated[
        Path, typer.Argument(help="A file of prompts. They are copied to the output.")
    ],
    output: arguments.Output,
    pivot: Annotated[
        list[str] | None,
        typer.Option(
            help="A language to translate into, by its code. May be repeated. Default: de."
        ),
    ] = None,
    translator: Annotated[
        str,
        typer.Option(
            help="The translation model. A name with {source} and {target} stands for one model "
            "in each direction. Any other must be a T5, such as google/flan-t5-base."
        ),
    ] = DEFAULT_TRANSLATOR,
    seeds: Annotated[
        int, typer.Option(min=1, help="How many prompts of each relation to paraphrase.")
    ] = 1,
    beams: Annotated[
        int, typer.Option(min=2, help="How many translations to make in each direction.")
    ] = 7,
    top: Top = 40,
    device: Annotated[
        str | None, typer.Option(help="The translator's device. Default: a GPU if there is one.")
    ] = None,
    columns: arguments.ColumnsFlag = None,
    max_bad_records: arguments.MaxBadRecords = None,
) -> None:
    """Make more prompts by translating yours into another language and back."""
    _require_new_jsonl(output)
    layout = arguments.file_options(columns, None, max_bad_records).layout()
    given = read_prompts(prompts, Inputs(), layout)
    translate = partial(beam_search, translator, beams, device)
    made = []
    for relation in tqdm(given.relations(), unit="relation", leave=False):
        originals = [entry.prompt for entry in given.entries if entry.relation == relation][:seeds]
        best = paraphrases(originals, translate, pivot or ["de"])[:top]
        if not best:
            log.warning("No paraphrase of %r kept both [X] and [Y].", originals[0])
        made += [
            PromptRow(relation=relation, prompt=text, origin="paraphrased", logprob=round(score, 3))
            for text, score in best
        ]
    _write_and_show(output, given, made)


def _require_new_jsonl(output: Path) -> None:
    """Raise an error unless the output path ends in .jsonl and does not exist yet."""
    if output.suffix != ".jsonl":
        raise KprobeError(f"Prompts are written as JSON Lines. End the name {output} in .jsonl.")
    require_new(output)


def _write_and_show(output: Path, given: PromptSet, made: Sequence[PromptRow]) -> None:
    """Write the given and the new prompts to `output`, and print the first new ones."""
    new = write_prompts(output, given, made)
    by_relation = map_reduce(made, lambda row: row.relation or "(all)")
    rows = [(name, row.prompt) for name, found in by_relation.items() for row in found[:_SHOWN]]
    console.print(table(["Relation", "First prompts"], rows))
    console.print(
        f"\nWrote {len(given.entries)} given and {new} new prompts to {output}.", soft_wrap=True
    )


def fit(
    task: arguments.Task,
    model: arguments.ModelName,
    output: arguments.Output,
    options: arguments.TaskOptions = "{}",
    model_args: arguments.ModelArgs = "",
) -> None:
    """Weight an ensemble's prompts for a model, and save the weights for the option `fit`."""
    from lm_eval_kprobe.harness.adapters import runner_for
    from lm_eval_kprobe.probes.facts.ensemble import Ensemble, LamaEnsemble
    from lm_eval_kprobe.probes.facts.fitting import FORMAT_VERSION, SavedFit, fact_hash

    require_new(output)
    plan = arguments.load_task(task, options).plan()
    if not isinstance(probe := plan.task.probe, LamaEnsemble) or probe.saved_fit:
        raise KprobeError(f"{task} has no prompts to fit. Name an ensemble without a saved fit.")
    run = runner_for(arguments.load_lm(model, model_args)).start(plan)
    fits = cast(dict[str, Ensemble], run.fit())
    saved = SavedFit(
        format_version=FORMAT_VERSION,
        model=run.model_record.name,
        fingerprint=run.model_record.fingerprint,
        relations={name: chosen.prompts for name, chosen in fits.items()},
        training_facts=[
            fact_hash(item.record) for items in plan.training.values() for item in items
        ],
    )
    write_atomically(output, saved.model_dump_json(indent=2).encode() + b"\n")
    rows = [
        (name, entry.prompt, _three_decimals(entry.train_acc), _three_decimals(entry.weight))
        for name, ranked in saved.relations.items()
        for entry in ranked[:_SHOWN]
    ]
    console.print(table(["Relation", "Best prompts", "Training accuracy", "Weight"], rows))
    if unfitted := [name for name, chosen in fits.items() if not chosen.train_facts]:
        log.warning(
            "These relations have no usable prompt or training fact, so they were not fitted: %s.",
            ", ".join(unfitted),
        )
    console.print(f"\nWrote {output}.", soft_wrap=True)


def _three_decimals(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
