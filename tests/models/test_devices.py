"""What an accelerator needs, as far as a CPU can show it."""

from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lm_eval_kprobe import edit, load_model
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.local import cpu_kernels, logits
from lm_eval_kprobe.models.queries import Gap

aten = torch.ops.aten
ANSWERS = ("Asia", "South Africa", "Ouagadougou", "Xanadu")
GAPS = [Gap(f"{n} men of Peru, Lyon and Kenya were last seen in ", ANSWERS) for n in range(100)]


class Watching(TorchDispatchMode):
    def __init__(self, see):
        super().__init__()
        self._see = see

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self._see(func.overloadpacket, *args)
        return func(*args, **(kwargs or {}))


def checked_model(family, dtype=torch.float32):
    """Return a model that is past its self-checks, and a list that grows with each pass."""
    network, words = tiny.model(family)
    model, passes = open_model(load_model(network.to(dtype), tokenizer=words)), []
    model.score_answers(GAPS[:1])
    network.register_forward_hook(lambda *_: passes.append(1))
    return model, passes


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3_next"])
def test_nothing_is_read_back_from_the_device_until_every_pass_is_queued(family):
    model, passes = checked_model(family)
    model.network.module.to("meta")  # whose tensors have no values to wait for
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta tensor") as caught:
        model.score_answers(GAPS)
    assert caught.traceback[-1].name == "read"
    assert len(passes) > 1


def test_the_output_layer_is_converted_once_for_all_passes_and_follows_its_weights():
    (model, passes), conversions = checked_model("llama", torch.bfloat16), Counter()
    weight = model.network.module.lm_head.weight
    with Watching(lambda func, first=None, *_: conversions.update([(func, first is weight)])):
        before = model.score_answers(GAPS)[0].totals
    assert conversions[aten._to_copy, True] <= 1 < len(passes)
    weight.data *= 2
    assert np.abs(model.score_answers(GAPS[:1])[0].totals - before).min() > 0.1


def test_a_device_that_keeps_float32_sums_needs_no_converted_copy(monkeypatch):
    model, _ = checked_model("llama", torch.bfloat16)
    expected, multiply = model.score_answers(GAPS[:2]), torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype: multiply(a.float(), b.float()))
    monkeypatch.setattr(logits, "_gives_float32", lambda *_: True)
    monkeypatch.delattr(logits.OutputLayer, "_float32_weight")
    for scores, other in zip(model.score_answers(GAPS[:2]), expected, strict=True):
        np.testing.assert_allclose(scores.totals, other.totals, atol=1e-5)


@pytest.mark.parametrize(("family", "widen"), [("gpt2", "1"), ("llama", "1"), ("llama", "0")])
def test_rome_warns_of_emulated_float16_and_avoids_its_products(family, widen, monkeypatch, logged):
    monkeypatch.setattr(cpu_kernels, "_is_emulated", lambda _: True)
    # It finds that out with one trial product, in whichever test comes first.
    monkeypatch.setattr(logits, "_gives_float32", lambda *_: False)
    monkeypatch.setenv("KPROBE_CPU_KERNELS", widen)
    network, words = tiny.model(family)
    lm, seen = load_model(network.half().cpu(), tokenizer=words), set()

    def see(func, *args):
        is_product = func in (aten.mm, aten.addmm, aten.bmm) or "attention" in func.__name__
        if is_product and args[0].numel():
            seen.add(args[0].dtype)

    case = {"prompt": "Peru is in", "subject": "Peru", "new": "Asia", "old": "America"}
    options = {"layer": 0, "steps": 2, "corpus_tokens": 200}
    with Watching(see), edit(lm, [case], editor="rome", options=options):
        assert (torch.float16 in seen) == (widen == "0")
    assert "ROME is faster with dtype=float32" in logged.text
