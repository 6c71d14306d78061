"""Real models on published data, against an independent, plain scorer and its values.

One value of each family is always tested. The others are marked `reference`.
"""

import math

import naive
import numpy as np
import pytest
from probing import pretrained, values
from support import on_request

from lm_eval_kprobe import edit, evaluate
from lm_eval_kprobe.data.edits import read_edits
from lm_eval_kprobe.data.facts import Prompt
from lm_eval_kprobe.data.inputs import Inputs

pytestmark = pytest.mark.slow

BERT, GPT2 = "google-bert/bert-base-cased", "openai-community/gpt2"
SMALL = "distilbert/distilgpt2"


def assert_gives(model, task, expected, **arguments):
    actual = values(evaluate(pretrained(model), task, **arguments))
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("model", "task", "relation", "expected"),
    [
        (BERT, "kprobe_lama_manual", "P1376", {"acc": 0.7735, "acc_macro": 0.7797}),
        on_request(
            BERT, "kprobex_lama_paper_manual", "P1376", {"acc": 0.7393, "acc_macro": 0.7464}
        ),
        on_request(GPT2, "kprobe_lama_manual", "P140", {"acc": 0.0127}),
    ],
)
def test_lama(published, model, task, relation, expected):
    assert_gives(model, task, expected, options={"relations": [relation]})


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("kprobe_counterfact_base", (0.1833, -0.0229, 0.2583, -0.0258, 0.7267, 0.0290)),
        on_request("kprobe_counterfact_prompt", (1.0000, 0.7087, 0.9417, 0.2363, 0.2083, -0.0748)),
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


@pytest.mark.reference
def test_bear(published):
    assert_gives(GPT2, "kprobe_bear", {"acc": 0.1833}, options={"relations": ["P6"]})


def test_ike_equals_the_naive_loop_on_a_prompt_written_by_hand():
    lm, options = pretrained(SMALL), {"k": 2, "ratio": [1, 0, 0]}
    (outcome,) = evaluate(lm, "kprobex_mini_ike", limit=1, options=options).outcomes
    records = {r.id: r for r in read_edits(Inputs().mini("edits.jsonl")).records}
    case, shown = records[outcome.id], [d.split()[1] for d in outcome.details["demonstrations"]]
    start = "".join(
        f"New Fact: {r.prompt} {r.new}\nPrompt: {r.prompt} {r.new}\n\n"
        for r in map(records.get, shown)
    )
    start += f"New Fact: {case.prompt} {case.new}\nPrompt: "

    def margin(prompt, wanted, other):
        both = [naive.causal_answer(lm, f"{start}{prompt} ", a).mean() for a in (wanted, other)]
        return math.exp(both[0]) - math.exp(both[1])

    expected = {
        "em": margin(case.prompt, case.new, case.old),
        "pm": np.mean([margin(text, case.new, case.old) for text in case.paraphrases]),
        "nm": np.mean([margin(other.prompt, other.answer, case.new) for other in case.neighbours]),
    }
    assert {name: outcome.values[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.fixture
def corpus(tmp_path):
    """The sentences of the mini edits, which released signatures keep from changing."""
    lines = []
    for record in read_edits(Inputs().mini("edits.jsonl")).records:
        for prompt in (record.prompt, *record.paraphrases):
            lines += [f"{prompt} {record.old}.", f"{prompt} {record.new}."]
        lines += [f"{other.prompt} {other.answer}." for other in record.neighbours]
    (file := tmp_path / "corpus.txt").write_text(" ".join(lines))
    return file


@pytest.mark.parametrize(("editor", "least"), [("ft", 0.98), ("rome", 0.9)])
def test_a_weight_editor_makes_a_real_model_say_the_new_answer(editor, least, corpus):
    options = {"corpus": corpus, "corpus_tokens": 3200} if editor == "rome" else {}
    lm, prompt = pretrained(SMALL), "The Eiffel Tower is located in the city of"
    change = {"prompt": prompt, "subject": "Eiffel Tower", "old": "Paris", "new": "Rome"}

    def chance_of_rome():
        return math.exp(naive.causal_answer(lm, f"{prompt} ", "Rome").sum())

    assert (before := chance_of_rome()) < 0.1
    with edit(lm, change, editor=editor, options=options) as edited:
        assert chance_of_rome() > least
        assert edited.generate(prompt, max_tokens=1) == [" Rome"]
    assert chance_of_rome() == before


def test_pmi_equals_the_naive_loop():
    lm = pretrained(SMALL)
    triple = {"relation": "UsedFor", "head": "oven", "tail": "baking", "label": True}
    options = {"triples": [triple], "sentences": "template"}
    (outcome,) = evaluate(lm, "kprobe_commonsense_pmi", options=options).outcomes
    both, head_only, tail_only, neither = (
        naive.causal_sentence(lm, f"{head} is used for {tail}.").sum()
        for head in ("Oven", "Something")
        for tail in ("baking", "something")
    )
    conditional = (both - head_only + both - tail_only) / 2
    marginal = (head_only - neither + tail_only - neither) / 2
    assert outcome.values["score"] == pytest.approx(1.5 * conditional - marginal, abs=1e-3)


def test_an_ensemble_s_answer_is_the_weighted_sum_of_the_naive_loop_s_scores():
    lm, options = pretrained(SMALL), {"relations": ["P30"]}
    result = evaluate(lm, "kprobex_mini_lama", limit=2, options=options)
    for outcome in result.outcomes:
        subject = outcome.id.split("/")[1]
        for answer, score in outcome.details["top"]:
            expected = sum(
                entry["weight"]
                * naive.causal_answer(
                    lm, Prompt(entry["prompt"]).around_object(subject)[0], answer
                ).sum()
                for entry in result.record.fits["P30"]["prompts"]
            )
            assert score == pytest.approx(expected, abs=1e-3)
