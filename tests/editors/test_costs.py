"""What an edit costs in copies and in memory, and what half precision loses of it."""

import re

import pytest
import tiny
import torch
from editing import FACT, OTHER_FACT, build, edit
from torch.overrides import TorchFunctionMode

from lm_eval_kprobe import Inputs, load_model
from lm_eval_kprobe.data.cache import cache_folder
from lm_eval_kprobe.editors import moment
from lm_eval_kprobe.editors.weights import find_projection
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.local import cpu_kernels
from lm_eval_kprobe.models.local.forward import ANY_ROW


class Conversions(TorchFunctionMode):
    """Counts how often one tensor is converted to float32."""

    def __init__(self, tensor):
        super().__init__()
        self.tensor, self.count = tensor, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func in (torch.Tensor.float, torch.Tensor.to) and args[0] is self.tensor
        return func(*args, **(kwargs or {}))


def llama(dtype):
    network, words = tiny.model("llama")
    return open_model(load_model(network.to(dtype), tokenizer=words))


def test_the_stored_factor_solves_as_the_plain_formula_does_even_after_damage(logged):
    weights = tiny.scorer("gpt2").weights
    text = moment.OrdinaryText(moment.TextOptions(corpus_tokens=256), Inputs())
    projection = find_projection(weights.module, 1)
    plain = moment.second_moment(weights, projection, text.texts(weights)).double()
    plain += 1e-4 * plain.diagonal().mean() * torch.eye(len(plain), dtype=torch.float64)
    keys = torch.randn(len(plain), 3, dtype=torch.float64)

    def assert_solves():
        factor = moment.moment_factor(weights, projection, text)
        torch.testing.assert_close(moment.solve_moment(factor, keys), plain.inverse() @ keys)

    assert_solves()
    (file,) = cache_folder().glob("factors-*/*.npy")
    file.write_bytes(file.read_bytes()[:1000])
    assert_solves()
    assert "is made again" in logged.text


def test_memit_leaves_its_factors_on_disk():
    model, editor = tiny.scorer("gpt2"), build("memit", layers=[0], steps=1, corpus_tokens=256)
    with editor.applied(model, edit(FACT)):
        factor = editor.moment_factors[0]
    (file,) = cache_folder().glob("factors-*/*.npy")
    with file.open("r+b") as stored:
        stored.seek(-8, 2)
        stored.write(bytes(8))
    assert factor[-1, -1] == 0 < factor[0, 0]


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [("ft", {}), ("rome", {"corpus_tokens": 64}), ("memit", {"corpus_tokens": 64})],
)
def test_an_edits_steps_share_one_copy_of_the_output_layer(name, options, emulated, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_is_emulated", lambda _: emulated)
    model, editor = llama(torch.bfloat16), build(name, steps=3, **options)
    if emulated:
        # The first edit samples text, and emulation converts every layer for each of its tokens.
        with editor.applied(model, edit(FACT)):
            pass
    weights = model.weights
    head = weights.module.lm_head.weight
    with Conversions(head) as conversions, editor.applied(model, edit(FACT, OTHER_FACT, at_once=2)):
        assert conversions.count == (2 if editor.learns_one_by_one else 1)
    # No copy outlives the edit, so training sees its own changes.
    before = weights.logits([ANY_ROW])
    head.data *= 2
    torch.testing.assert_close(weights.logits([ANY_ROW]), 2 * before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_mend_says_once_how_much_of_an_edit_rounding_undoes(dtype, logged):
    model = llama(dtype)
    editor = build("mend", layers=[0], training_steps=0, rank=2, corpus_tokens=64)
    projections = editor.projections(model.weights)
    before = torch.cat([projection.weight.flatten() for projection in projections])
    with editor.applied(model, edit(FACT)):
        after = torch.cat([projection.weight.flatten() for projection in projections])
    with editor.applied(model, edit(OTHER_FACT)):
        shares = re.findall(r"bfloat16 undoes MEND's first edit in (\d+)%", logged.text)
    unchanged = pytest.approx(100 * (before == after).float().mean().item(), abs=1)
    assert list(map(int, shares)) == ([unchanged] if dtype == torch.bfloat16 else [])
