"""Real models on published data, against values from an independent, plain scorer."""

import pytest
from probing import pretrained, values

from lm_eval_kprobe import evaluate

pytestmark = pytest.mark.slow

BERT, GPT2 = "google-bert/bert-base-cased", "openai-community/gpt2"


def assert_gives(model, task, expected, **arguments):
    actual = values(evaluate(pretrained(model), task, **arguments))
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("model", "task", "relation", "expected"),
    [
        (BERT, "kprobex_lama_paper_manual", "P1376", {"acc": 0.7393, "acc_macro": 0.7464}),
        (BERT, "kprobe_lama_manual", "P1376", {"acc": 0.7735, "acc_macro": 0.7797}),
        (GPT2, "kprobe_lama_manual", "P140", {"acc": 0.0127}),
    ],
)
def test_lama(published, model, task, relation, expected):
    assert_gives(model, task, expected, options={"relations": [relation]})


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("kprobe_counterfact_base", (0.1833, -0.0229, 0.2583, -0.0258, 0.7267, 0.0290)),
        ("kprobe_counterfact_prompt", (1.0000, 0.7087, 0.9417, 0.2363, 0.2083, -0.0748)),
    ],
)
def test_counterfact(counterfact, task, expected):
    named = dict(zip(["es", "em", "ps", "pm", "ns", "nm"], expected, strict=True))
    assert_gives(
        GPT2, task, named, limit=60, options={"edits": counterfact, "clean_paraphrases": False}
    )


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("kprobe_cats_ca", {"acc": 0.8197}),
        ("kprobe_dual_sub", {"acc": 0.6267, "acc_both": 0.2000, "consistency": 0.2267}),
    ],
)
def test_cats(published, task, expected):
    assert_gives(GPT2, task, expected)
