"""What the tests of editors share."""

from pathlib import Path

import torch

from lm_eval_kprobe import data
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.base import EDITORS as ALL_EDITORS
from lm_eval_kprobe.editors.base import Edit, NewFact
from lm_eval_kprobe.editors.cases import CaseOptions, load_cases
from lm_eval_kprobe.models.queries import Gap

# A random model barely looks back at a subject, so here it stands last, where ROME can act.
FACT = NewFact("The continent of the city of Lyon", "Africa", subject=(29, 33))
OTHER_FACT = NewFact("Far from Peru", "Asia", subject=(9, 13))
FAMILIES = ["gpt2", "gpt_neox", "llama"]


def mini_cases():
    return load_cases(CaseOptions(test_cases=12), Inputs(), mini=True)


def build(name, **options):
    return ALL_EDITORS[name](ALL_EDITORS[name].options_type(**options), mini_cases(), Inputs())


EDITORS = {
    "ft": lambda: build("ft", layer=0, learning_rate=0.01),
    "ft_l": lambda: build("ft_l", learning_rate=0.01, radius=0.03),
    "rome": lambda: build("rome", layer=0, corpus_tokens=500),
    "memit": lambda: build("memit", layers=[0, 1], corpus_tokens=500, moment_weight=0.1),
    "mend": lambda: build(
        "mend", training_steps=20, learning_rate=1e-3, kl_weight=0.01, rank=8, corpus_tokens=500
    ),
}
TASKS = [f"kprobex_counterfact_{name}" for name in EDITORS]
OPTIONS = {
    "edits": str(Path(data.__file__).parent / "mini" / "edits.jsonl"),
    "corpus_tokens": 500,
    "steps": 3,
    "layers": [0],
    "moment_weight": 1,
    "test_cases": 12,
    "training_steps": 2,
}


def edit(*facts, at_once=1):
    return Edit(record=None, facts=facts, questions=[], at_once=at_once)


def logprob(scorer, fact):
    return scorer.score_answers([Gap(f"{fact.prompt} ", (fact.answer,))])[0].means[0]


def state(model):
    """Everything about the weights that an edit could leave behind."""
    weights = {
        name: (id(w), w.requires_grad, w.grad, w.detach().view(torch.uint8).numpy().tobytes())
        for name, w in model.named_parameters()
    }
    patches = [(len(m._forward_hooks), "forward" in vars(m)) for m in model.modules()]
    return weights, patches
