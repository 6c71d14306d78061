import pytest
import tiny
import torch
from lm_eval.models.huggingface import HFLM

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.harness.loading import NamedModel


def test_hf_gets_a_device_that_it_takes_together_with_parallelize(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(HFLM, "create_from_arg_obj", lambda given: torch.device(given["device"]))
    assert NamedModel.parse("hf:name,parallelize=True", "").load().type == "cuda"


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
