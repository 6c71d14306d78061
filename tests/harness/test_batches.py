"""The device and the batch that a local model gets when its user names neither."""

import pytest
import tiny
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from lm_eval_kprobe import Gap, KprobeError, load_model
from lm_eval_kprobe.harness import batches
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.harness.loading import NamedModel

PROMPTS = ["Peru is in", "The old river that we crossed by boat is in", "It", "Kenya lies in"] * 2


def watch(lm, most_rows=99):
    """Record the shape of each pass, and run out of memory on more than so many rows."""
    shapes = []

    def before(_, inputs):
        if len(inputs[0]) > most_rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        assert inputs[0].numel() <= 1024
        shapes.append(tuple(inputs[0].shape))

    lm.model.get_input_embeddings().register_forward_pre_hook(before)
    return shapes


@pytest.fixture(scope="module")
def one_by_one():
    return tiny.lm("gpt2", batch_size=1).generate(PROMPTS, max_tokens=4)


@pytest.mark.parametrize("load", [load_model, HFLM])
def test_an_automatic_batch_generates_in_passes_of_the_prompts_size(load, one_by_one):
    network, words = tiny.model("gpt2")
    shapes = watch(lm := load(network, tokenizer=words, batch_size="auto"))
    assert open_model(lm).generate(PROMPTS, max_tokens=4) == one_by_one
    assert shapes[0] == (8, len(words.encode(PROMPTS[1])))
    assert (len(shapes), lm.batch_size) == (4, "auto")


def test_long_replies_make_smaller_batches():
    shapes = watch(lm := tiny.lm("gpt2"))
    lm.generate(PROMPTS[:4], max_tokens=400, stop=list("aeiou "))
    assert max(rows for rows, _ in shapes) == 2


@pytest.mark.parametrize("batch_size", ["auto", 8])
def test_generating_goes_on_in_smaller_batches_when_memory_runs_out(batch_size, one_by_one, logged):
    watch(lm := tiny.lm("gpt2", batch_size=batch_size), most_rows=3)
    assert lm.generate(PROMPTS, max_tokens=4) == one_by_one
    assert "Out of memory. Going on" in logged.text


def test_a_prompt_that_does_not_fit_alone_gets_one_message():
    watch(lm := tiny.lm("gpt2"), most_rows=0)
    with pytest.raises(KprobeError, match="Out of memory on a single row"):
        lm.generate(PROMPTS)


def test_the_harness_s_own_tasks_do_not_search_for_a_batch_on_a_cpu(tiny_checkpoints):
    shapes = watch(lm := load_model(tiny_checkpoints["causal"], device="cpu"))
    lm.generate_until([Instance("generate_until", {}, ("Peru is", {"max_gen_toks": 2}), 0)])
    assert len(shapes) == 2


@pytest.mark.parametrize(("gigabytes", "tokens"), [(60, 16384), (8, 5120), (0.1, 1024)])
def test_a_gpu_gets_the_tokens_whose_logits_fit_its_free_memory(monkeypatch, gigabytes, tokens):
    lm = tiny.lm("gpt2")
    lm._device, lm.tokenizer = torch.device("cuda"), range(128_000)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(gigabytes * 1e9), 0))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 10**9)
    assert batches.tokens_per_pass(lm) == tokens


@pytest.mark.parametrize("backend", ["kprobe", "hf"])
@pytest.mark.parametrize(("given", "device"), [("", "mps"), ("device=cpu", "cpu")])
def test_a_mac_s_gpu_is_chosen(tiny_checkpoints, monkeypatch, backend, given, device):
    def stop(lm, pretrained, **arguments):
        raise KprobeError(arguments["device"])

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(HFLM, "__init__", stop)
    with pytest.raises(KprobeError, match=device):
        NamedModel.parse(f"{backend}:{tiny_checkpoints['causal']}", given).load()


def test_a_device_map_spreads_the_layers_without_parallelize(tmp_path):
    folder, gaps = tiny.save("llama", tmp_path / "model"), [Gap("Peru is in ", ("Asia", "Peru"))]
    parts = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    lm = load_model(folder, device_map=places, offload_folder=str(tmp_path / "offload"))
    assert [next(layer.parameters()).is_meta for layer in lm.model.model.layers] == [False, True]
    expected = load_model(folder).score_answers(gaps)[0].totals
    assert lm.score_answers(gaps)[0].totals == pytest.approx(expected, abs=1e-4)


def test_with_gpus_a_device_map_keeps_the_harness_from_moving_the_model_to_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert batches.placed({"device_map": "auto"})["parallelize"]
