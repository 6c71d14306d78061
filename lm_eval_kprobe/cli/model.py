"""The options with which a command names a model, and the scorer that they give."""

from typing import Annotated

import typer

from lm_eval_kprobe.scoring.base import Scorer

MODEL_HELP = "A causal or masked model: its name on the Hub, or its folder."

Model = Annotated[str, typer.Option(help=MODEL_HELP)]
ModelArgs = Annotated[
    str, typer.Option(help="More arguments, as for lm_eval: dtype=float32,device=cpu.")
]


def load_scorer(model: str, model_args: str) -> Scorer:
    from lm_eval_kprobe.api import load_model
    from lm_eval_kprobe.harness.models import choose_scorer, parse_model_args

    return choose_scorer(load_model(model, **parse_model_args(model_args)))
