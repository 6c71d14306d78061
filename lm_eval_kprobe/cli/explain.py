"""`kprobe explain`: the words that decided between two sentences."""

from typing import Annotated

import typer
from rich.text import Text

from lm_eval_kprobe.cli.arguments import ModelArgs, ModelName, open_named_model
from lm_eval_kprobe.cli.output import console, table
from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.queries import Pll

_BAR_WIDTH = 20


def explain(
    right: Annotated[str, typer.Argument(help="The sentence that the model should prefer.")],
    wrong: Annotated[str, typer.Argument(help="The sentence to compare it with.")],
    model: ModelName,
    pll: Annotated[
        Pll,
        typer.Option(
            help="For a masked model: hide one token at a time (original), or also the rest of "
            "its word (word_l2r)."
        ),
    ] = "original",
    model_args: ModelArgs = "",
) -> None:
    """Show which words made a model prefer one sentence: green for RIGHT, red for WRONG."""
    from lm_eval_kprobe.probes.sentences import by_word, choose, contributions, shared_total

    if not (right.strip() and wrong.strip()):
        raise KprobeError("A sentence is empty. Give the right sentence and then the wrong one.")
    sentences = [by_word(right), by_word(wrong)]
    scores = open_named_model(model, model_args).score_sentences(sentences, pll)
    parts = contributions(sentences, scores)
    largest = max(abs(part.q) for part in parts) or 1.0

    rows = []
    for part in parts:
        length = round(_BAR_WIDTH * abs(part.q) / largest)
        colour = "dim" if not length else "green" if part.q > 0 else "red"
        differing = "" if part.wrong == part.right else part.wrong or "(nothing)"
        bar = ("+" if part.q > 0 else "-") * length
        cells = (part.right or "(nothing)", differing, f"{part.q:+.2f}", bar)
        rows.append([Text(cell, colour) for cell in cells])
    console.print(table(["Right", "Wrong", "q", ""], rows))

    best, means = choose(scores)
    choice = "neither sentence" if best is None else ("the right one", "the wrong one")[best]
    console.print(
        f"\nThe model prefers {choice}: {means[0]:.3f} against {means[1]:.3f} per token.\n"
        f"Q over the shared words: {shared_total(parts):+.2f}"
    )
    right_tokens, wrong_tokens = (int(sentence.lengths.sum()) for sentence in scores)
    if right_tokens != wrong_tokens:
        console.print(
            f"The sentences have {right_tokens} and {wrong_tokens} tokens. Each q is a sum, which "
            "counts against more tokens, while the choice goes by the mean."
        )
