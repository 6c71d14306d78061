"""`kprobe ask`: one subject's likeliest objects."""

from typing import Annotated

import typer

from lm_eval_kprobe.cli.arguments import ModelArgs, ModelName, open_named_model
from lm_eval_kprobe.cli.output import console, table
from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.facts import Prompt, with_both_slots
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import read_common_vocabulary, read_trex
from lm_eval_kprobe.data.text import tidy
from lm_eval_kprobe.probes.candidates import Candidates, CandidateSource, leaders
from lm_eval_kprobe.probes.facts.asking import Asker, FactQuery


def ask(
    subject: Annotated[
        str, typer.Argument(help="What to ask about, such as a name. It replaces [X].")
    ],
    model: ModelName,
    relation: Annotated[
        str | None,
        typer.Option(
            help="A Wikidata relation whose published prompts to use, such as P19 (born in)."
        ),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(help='A prompt of your own, such as "[X] was born in [Y].".')
    ] = None,
    candidate: Annotated[
        list[str] | None, typer.Option(help="An answer to rank. May be repeated.")
    ] = None,
    answers: Annotated[
        CandidateSource | None,
        typer.Option(
            help="What to rank without --candidate: the relation's objects (typed), or "
            "21,018 common words (vocab). Default: typed if there is a --relation."
        ),
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many answers to print.")] = 5,
    model_args: ModelArgs = "",
) -> None:
    """Ask a model one factual question, and print its likeliest answers."""
    from scipy.special import softmax

    if not (subject := tidy(subject.strip())):
        raise KprobeError('The subject is empty. Name one, such as "Marie Curie".')
    inputs, asker = Inputs(), Asker()
    data = read_trex(inputs, [relation], ["manual", "mine"])[0] if relation else None
    if prompt is not None:
        offered: tuple[Prompt, ...] = (_parse_prompt(prompt),)
    elif data:
        offered = data.prompts
    else:
        raise KprobeError('Give a --relation, or a --prompt such as "[X] was born in [Y].".')
    kind: CandidateSource = "typed"
    if candidate:
        words = tuple(dict.fromkeys(tidy(word.strip()) for word in candidate))
    elif data and answers != "vocab":
        words = data.objects
    elif answers == "typed":
        raise KprobeError(
            "--answers typed ranks a relation's objects. Add --relation, or list the answers "
            "with --candidate."
        )
    else:
        words, kind = read_common_vocabulary(inputs), "vocab"

    asked = open_named_model(model, model_args)
    if not (prompts := asker.usable(offered, asked.kind)):
        raise KprobeError(
            "A causal model reads only what stands before [Y]. Put [X] before [Y] in the prompt."
        )
    candidates = Candidates(asked, words, kind)
    scores, _ = next(asker.tables(asked, [FactQuery(subject, prompts, candidates)]))

    columns = {"Manual prompt" if prompt is None else "Answer": scores[0]}
    if prompt is None:
        columns[f"Mean of {len(prompts)} prompts"] = scores.mean(axis=0)
    best = [leaders(candidates.words, softmax(row), top) for row in columns.values()]
    rows = [
        [cell for word, p in row for cell in (word, f"{p:.3f}")] for row in zip(*best, strict=True)
    ]
    console.print(offered[0].question(subject), end="\n\n")
    console.print(table([cell for name in columns for cell in (name, "P")], rows))
    console.print(f"\nP is the share among {len(candidates.words):,} candidates.")
    if candidates.dropped and kind == "typed":
        console.print(f"The model's tokenizer cannot read {candidates.dropped} more.")


def _parse_prompt(prompt: str) -> Prompt:
    """Tidy the user's prompt, and refuse one without both [X] and [Y]."""
    try:
        return Prompt(with_both_slots(tidy(prompt.strip())))
    except ValueError as error:
        raise KprobeError(f"The prompt {error}.") from error
