"""Models that are plainly broken never get exit code 0, from `compare` or from `check`."""

import json

import pytest
import torch
from probing import pretrained
from stored_runs import kprobe
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_eval_kprobe import evaluate

pytestmark = pytest.mark.slow
BASELINE = "distilbert/distilgpt2"
FAIL, INCONCLUSIVE = 1, 3
LAMA = {"relations": ["P30", "P140"]}


def untrained(model):
    torch.manual_seed(0)
    return type(model)(model.config)


def mute(model):
    """Raise the end token's output row, along what the last hidden states have in common."""
    hidden = model.transformer(torch.arange(1000, 1064)[None]).last_hidden_state[0, 1:].mean(dim=0)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.lm_head.weight[model.config.eos_token_id] += 25 * hidden / hidden.square().sum()
    return model


def all_zero(model):
    for weight in model.parameters():
        weight.zero_()
    return model


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    @torch.no_grad()
    def make(damage):
        folder = tmp_path_factory.getbasetemp() / damage.__name__
        if not folder.exists():
            damage(AutoModelForCausalLM.from_pretrained(BASELINE)).save_pretrained(folder)
            AutoTokenizer.from_pretrained(BASELINE).save_pretrained(folder)
        return str(folder)

    return make


def verdicts(broken_model, tasks, limit, options, folder):
    """Yield by task what `compare` finds without a tolerance, and then what `check` finds."""
    for role, model in (("old", pretrained(BASELINE)), ("new", broken_model)):
        evaluate(model, tasks, limit=limit, options=options).save(folder / role)
    yield kprobe("compare", folder / "old", folder / "new", "--format", "json")
    flags = "--options", json.dumps(options), "--format", "json"
    yield kprobe("check", folder / "old", broken_model, *flags)


def by_task(found, metric):
    tasks = found.json["tasks"]
    return [next(m for m in task["metrics"] if m["metric"] == metric) for task in tasks]


def test_an_untrained_model_fails_where_a_small_one_is_below_chance(broken, counterfact, tmp_path):
    tasks, options = ["kprobe_counterfact_prompt", "kprobe_dual_swap"], {"edits": counterfact}
    for found in verdicts(broken(untrained), tasks, 8, options, tmp_path):
        assert found.code == FAIL
        assert [logp["verdict"] for logp in by_task(found, "logp")] == ["fail", "fail"]
        assert "The baseline is not above chance" in " ".join(found.json["notes"])


def test_a_model_that_generates_nothing_fails_by_logp(broken, published, tmp_path):
    model, words = (
        kind.from_pretrained(broken(mute)) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    prompt = words("The capital of France is", return_tensors="pt")
    assert model(**prompt).logits[0, -1].argmax() == words.eos_token_id
    tasks = ["kprobe_lama_manual", "kprobe_cats_sm", "kprobe_dual_swap"]
    for found in verdicts(broken(mute), tasks, 10, LAMA, tmp_path):
        assert found.code == FAIL
        assert [logp["verdict"] for logp in by_task(found, "logp")] == ["fail"] * 3
        assert by_task(found, "acc")[-1]["difference"] == 0


def test_an_all_zero_model_does_not_pass_on_four_items(broken, published, tmp_path):
    for found in verdicts(broken(all_zero), ["kprobe_lama_manual"], 4, LAMA, tmp_path):
        assert found.code == INCONCLUSIVE
