"""`kprobe ask`: one subject's likeliest objects."""

from typing import Annotated

import typer

from lm_eval_kprobe.cli.loading import ModelArgs, ModelName, open_named_model
from lm_eval_kprobe.cli.output import console, table
from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import read_common_vocabulary, read_trex
from lm_eval_kprobe.probes.candidates import Answers, Candidates, leaders
from lm_eval_kprobe.probes.facts.asking import Asker


def ask(
    subject: str,
    model: ModelName,
    relation: Annotated[str, typer.Option(help="A T-REx relation, such as P19 (born in).")],
    answers: Annotated[
        Answers, typer.Option(help="The relation's objects, or LAMA's common vocabulary.")
    ] = "typed",
    top: Annotated[int, typer.Option(min=1, help="How many answers to print.")] = 5,
    model_args: ModelArgs = "",
) -> None:
    """Print the top answers under the manual prompt, and under all prompts averaged."""
    from scipy.special import softmax

    if not subject.strip():
        raise KprobeError('The subject is empty. Name one, such as "Marie Curie".')
    inputs, asker = Inputs(), Asker()
    (data,) = read_trex(inputs, [relation], prompt_sets=["manual", "mine"])
    words = read_common_vocabulary(inputs) if answers == "vocab" else data.objects
    asked = open_named_model(model, model_args)
    candidates = Candidates(asked, words, answers).words
    prompts = asker.usable(data.prompts, asked.kind).prompts
    (scores,) = asker.table(asked, [subject.strip()], prompts, candidates)

    columns = [leaders(candidates, softmax(row), top) for row in (scores[0], scores.mean(axis=0))]
    rows = [
        (manual, f"{p:.3f}", averaged, f"{q:.3f}")
        for (manual, p), (averaged, q) in zip(*columns, strict=True)
    ]
    console.print(data.manual.question(subject.strip()), end="\n\n")
    console.print(table(["Manual prompt", "P", f"Mean of {len(prompts)} prompts", "P"], rows))
    console.print(f"\nP is the share among {len(candidates):,} candidates.")
