"""What a model is made of besides its weights, and the faults in its files."""

import json

import pytest
import tiny
from harness_run import docs, harness
from transformers import AutoTokenizer

from lm_eval_kprobe import KprobeError, edit, evaluate, load_model
from lm_eval_kprobe.harness.loading import NamedModel
from lm_eval_kprobe.models.source import without_secrets

DUAL = "kprobex_mini_dual"
TEMPLATE = "{% for turn in messages %}{{ turn.content }}</s>{% endfor %}"


def described(folder, arguments=""):
    return NamedModel.parse(str(folder), arguments).describe()


def change(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def add_a_token(folder):
    words = AutoTokenizer.from_pretrained(folder)
    words.add_tokens(["drink sand"])
    words.save_pretrained(folder)


CHANGES = {
    "tokenizer": add_a_token,
    "config": lambda folder: change(folder / "config.json", sliding_window=12),
    "chat template": lambda folder: (folder / "chat_template.jinja").write_text(TEMPLATE),
    "end tokens": lambda folder: change(folder / "generation_config.json", eos_token_id=[1, 9999]),
    "generation settings": lambda folder: change(folder / "generation_config.json", min_length=9),
}


@pytest.fixture
def folder(tmp_path):
    for part in tiny.model("mistral", vocab_size=1520):
        part.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("part", CHANGES)
def test_a_change_in_place_shows_in_its_own_part_with_and_without_the_weights(folder, part):
    before = described(folder)
    CHANGES[part](folder)
    after = described(folder)
    assert [name for name in after if after[name] != before[name]] == [part]
    assert load_model(folder).origin.describe() == after


@pytest.mark.parametrize("part", ["tokenizer", "config"])
def test_a_change_in_place_is_not_answered_from_the_cache(folder, tmp_path, part, monkeypatch):
    # As where the few texts of a fingerprint are too short or too plain to show the change.
    monkeypatch.setattr("lm_eval_kprobe.running.identity.fingerprint", lambda *_: "same")
    if part == "config":
        monkeypatch.setitem(CHANGES, part, lambda f: change(f / "config.json", sliding_window=2))

    def values(**cache):
        found = docs(harness(load_model(folder), [DUAL], limit=1, **cache), DUAL)
        return found[0]["values"]

    before = values(use_cache=str(tmp_path / "cache"))
    CHANGES[part](folder)
    assert values(use_cache=str(tmp_path / "cache")) == values() != before


def test_a_copy_in_another_precision_has_the_same_makeup(folder, tmp_path):
    lm = load_model(folder, dtype="bfloat16")
    for part in (lm.model, lm.tokenizer):
        part.save_pretrained(tmp_path / "copy")
    assert described(tmp_path / "copy") == described(folder)


@pytest.mark.parametrize(("kind", "dtype"), [("causal", "auto"), ("masked", "bfloat16")])
def test_the_files_give_the_makeup_that_a_run_records(tiny_checkpoints, kind, dtype):
    named = NamedModel.parse(tiny_checkpoints[kind], f"dtype={dtype},max_length=99")
    assert named.describe() == named.load().origin.describe()


def test_an_argument_that_changes_the_config_shows(folder):
    assert described(folder, "sliding_window=5")["config"]["sliding_window"] == 5


@pytest.mark.parametrize(("template", "end"), [(TEMPLATE, "</s>"), ("{% for", None), ("Hi", None)])
def test_a_broken_chat_template_is_described_and_not_refused(folder, template, end):
    (folder / "chat_template.jinja").write_text(template)
    assert described(folder)["chat template"] == {"text": template, "after_reply": end}


def test_a_server_shows_its_tokenizer_and_a_chat_api_nothing(folder):
    address = "base_url=http://127.0.0.1:9/v1"  # nothing is sent
    served = NamedModel.parse(f"local-completions:{folder},{address}/completions", "")
    assert served.describe()["tokenizer"] == described(folder)["tokenizer"]
    assert "config" not in served.describe()
    assert NamedModel.parse(f"local-chat-completions:model=any,{address}", "").describe() == {}


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
@pytest.mark.parametrize("step", [NamedModel.describe, NamedModel.load])
def test_a_folder_without_a_tokenizer_gets_one_message(tmp_path, family, step):
    tiny.model(family)[0].save_pretrained(tmp_path)
    with pytest.raises(KprobeError, match="Save the tokenizer in the model's folder"):
        step(NamedModel.parse(str(tmp_path), ""))


@pytest.mark.parametrize("backend", ["kprobe", "hf"])
@pytest.mark.parametrize("step", [NamedModel.describe, NamedModel.load])
def test_weights_that_are_cut_short_get_one_message(folder, backend, step):
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-10])
    with pytest.raises(KprobeError, match=r"model.safetensors .* cut short"):
        step(NamedModel.parse(f"{backend}:{folder}", ""))


def test_no_command_is_stored_for_an_edited_model(folder):
    with edit(folder, [{"prompt": "Peru is in", "new": "Asia"}]) as edited:
        assert evaluate(edited, DUAL, limit=1).record.model.source is None


def test_secrets_are_hidden_at_any_depth_and_settings_are_not():
    plain = {"tokenizer": "gpt2", "add_bos_token": True, "think_end_token": "</think>"}
    plain |= {"num_key_value_heads": 2, "max_tokens": 9}
    secret = {"client": [{"api_key": "a"}], "hf_token": "b", "api_base": "https://me:c@host"}
    hidden = {"client": [{"api_key": "..."}], "hf_token": "...", "api_base": "..."}
    assert without_secrets(plain | secret) == plain | hidden
