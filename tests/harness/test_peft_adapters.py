"""A PEFT adapter is a model like any other."""

import json
import shutil
from copy import deepcopy

import pytest
import tiny
import torch
from harness_run import harness, record
from lm_eval.models.huggingface import HFLM
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from lm_eval_kprobe import Gap, KprobeError, evaluate, load_model
from lm_eval_kprobe.harness.loading import NamedModel
from lm_eval_kprobe.results.store import read_run

DUAL = "kprobex_mini_dual"
GAPS = [Gap("Peru is in ", ("Asia", "South America"))]
WORDS = len(tiny.tokenizer("bytes"))


def save_adapter(folder, family="gpt2", *, config=None, added_tokens=(), **lora):
    """Save a base model and a random adapter. Return their folders, and the tuned model."""
    base, adapter = str(folder / "base"), str(folder / "adapter")
    network, words = tiny.model(family, **config or {})
    for part in (network, words):
        part.save_pretrained(base)
    network, words = AutoModelForCausalLM.from_pretrained(base), deepcopy(words)
    if added_tokens:
        words.add_tokens(list(added_tokens))
        network.resize_token_embeddings(len(words), mean_resizing=False)
        words.save_pretrained(adapter)
    tuned = get_peft_model(network, LoraConfig(task_type="CAUSAL_LM", r=2, **lora)).eval()
    for weight in tuned.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.2)
    tuned.save_pretrained(adapter)
    return base, adapter, load_model(tuned, tokenizer=words)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("lora"))


def scores(model):
    return pytest.approx(model.score_answers(GAPS)[0].totals.tolist(), abs=1e-5)


def test_every_way_to_name_an_adapter_loads_it_under_its_own_name(saved):
    base, adapter, tuned = saved
    expected = evaluate(tuned, DUAL, limit=1)
    assert (expected.record.model.name, expected.record.model.source) == (f"{base} + adapter", None)
    assert scores(load_model(base)) != tuned.score_answers(GAPS)[0].totals.tolist()
    for text in (adapter, f"{base},peft={adapter}", f"hf:{adapter}", f"hf:{base},peft={adapter}"):
        named = NamedModel.parse(text, "device=cpu")
        found = evaluate(named.load(), DUAL, limit=1)
        assert found.metrics["logp"].value == pytest.approx(expected.metrics["logp"].value)
        assert found.record.model.name == named.name == adapter
        assert found.record.model.makeup == named.describe()
        assert named.describe()["adapter"]["r"] == 2


def test_lm_eval_records_an_adapter_under_both_backends(saved):
    base, adapter, _ = saved
    ours, theirs = (
        record(harness(backend, [DUAL], model_args=arguments, device="cpu", limit=1), DUAL)["model"]
        for backend, arguments in [
            ("kprobe", f"pretrained={adapter}"),
            (HFLM(base, peft=adapter, device="cpu"), None),
        ]
    )
    assert ours["name"] == theirs["name"] == adapter
    assert ours["fingerprint"] == theirs["fingerprint"]
    assert ours["source"] == {"backend": "kprobe", "arguments": {"pretrained": adapter}}


def test_a_stored_run_says_how_to_load_the_same_model_and_holds_no_secret(saved, tmp_path):
    base, adapter, _ = saved
    lm = load_model(base, peft=adapter, dtype=torch.bfloat16, token="hunter2", batch_size=2)
    file = evaluate(lm, DUAL, limit=1).save(tmp_path)
    stored = read_run(file).model
    assert "hunter2" not in file.read_text()
    arguments = {"pretrained": base, "peft": adapter, "dtype": "bfloat16", "token": "..."}
    assert (stored.source.backend, stored.source.arguments) == ("kprobe", arguments)
    again = NamedModel(stored.source.backend, stored.source.arguments).load()
    assert evaluate(again, DUAL, limit=1).record.model == stored


@pytest.mark.parametrize(
    "layout",
    [
        {
            "family": "gpt_neox",
            "config": {"vocab_size": WORDS + 20},
            "modules_to_save": ["lm_head", "embed_out"],
        },
        {"config": {"vocab_size": WORDS + 20}, "modules_to_save": ["lm_head"]},
        {"config": {"vocab_size": WORDS + 20}},
        {"added_tokens": ["Peru is"], "modules_to_save": ["wte", "lm_head"]},
        {"added_tokens": ["Peru is"]},
    ],
    ids=["padded", "padded and tied", "padded and left alone", "new token", "untrained new token"],
)
def test_an_adapter_scores_as_it_did_in_training_whatever_its_vocabulary(tmp_path, layout):
    _, adapter, tuned = save_adapter(tmp_path, **layout)
    assert load_model(adapter).score_answers(GAPS)[0].totals.tolist() == scores(tuned)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_adapter_of_another_model_is_refused(saved, tmp_path, family):
    for part in tiny.model(family, num_hidden_layers=3):
        part.save_pretrained(tmp_path)
    with pytest.raises(KprobeError, match=r"the adapter .* Check that it was trained on"):
        load_model(tmp_path, peft=saved[1])


def test_an_adapter_whose_base_has_moved_asks_for_it(saved, tmp_path):
    adapter = shutil.copytree(saved[1], tmp_path / "adapter")
    config = json.loads((file := adapter / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"base_model_name_or_path": str(tmp_path / "gone")}))
    with pytest.raises(KprobeError, match="Name the base model yourself: BASE,peft="):
        NamedModel.parse(str(adapter), "").describe()
    assert load_model(saved[0], peft=adapter).name == str(adapter)


def test_an_adapter_that_is_cut_short_is_named(saved, tmp_path):
    file = shutil.copytree(saved[1], tmp_path / "adapter") / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(KprobeError, match=r"adapter_model.safetensors .* cut short"):
        NamedModel.parse(str(file.parent), "").describe()


def test_an_adapter_that_is_scaled_in_place_is_another_model_to_every_cache(saved, tmp_path):
    adapter = shutil.copytree(saved[1], tmp_path / "adapter")
    before = load_model(adapter)
    config = json.loads((file := adapter / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"lora_alpha": 1}))
    after = load_model(adapter)
    assert after.weights_hash() == before.weights_hash()
    assert after.weights.identity() != before.weights.identity()
    assert after.origin.describe() != before.origin.describe()
