import pytest
import tiny
import torch
from lm_eval.models.huggingface import HFLM

from lm_eval_kprobe import Gap, KprobeError
from lm_eval_kprobe.harness import model_files
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.harness.loading import NamedModel


def test_hf_gets_a_device_that_it_takes_together_with_parallelize(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(model_files, "_is_adapter", lambda *_: False)
    monkeypatch.setattr(HFLM, "__init__", lambda lm, **given: vars(lm).update(given=given))
    assert NamedModel.parse("hf:name,parallelize=True", "").load().given["device"] == "cuda"


def test_hf_is_not_spread_over_no_gpus(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(KprobeError, match="needs a GPU"):
        NamedModel.parse("hf:name,parallelize=True", "").load()


def test_memory_that_runs_out_while_loading_gets_one_message(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(HFLM, "_create_model", fail)
    with pytest.raises(KprobeError, match=r"Could not load.*out of memory"):
        NamedModel.parse(tiny.save("gpt2", tmp_path), "").load()


def test_a_loaded_model_answers_like_any_model_and_still_serves_the_harness():
    lm, gaps = tiny.lm("gpt2"), [Gap("Peru is in ", ("Asia", "South America"))]
    model = open_model(lm)
    assert lm.score_answers(gaps)[0].totals.tolist() == model.score_answers(gaps)[0].totals.tolist()
    assert lm.generate("Peru is", max_tokens=3) == model.generate("Peru is", max_tokens=3)
    assert (lm.kind, lm.rank, lm.weights.module) == ("causal", 0, lm.model)
    assert {"generate", "score_answers", "generate_until"} <= set(dir(lm))
    assert not hasattr(lm, "accelerator")


def test_an_error_without_a_message_is_named_by_its_type(monkeypatch):
    def backend(**_):
        raise AssertionError

    monkeypatch.setattr("lm_eval_kprobe.harness.loading.get_model", lambda _: backend)
    with pytest.raises(KprobeError, match=r"Could not load .* \(AssertionError\)"):
        NamedModel.parse("vllm:any", "").load()
