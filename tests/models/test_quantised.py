import runpy

import naive
import pytest
import tiny
from support import ROOT

from lm_eval_kprobe import KprobeError, evaluate, load_model
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.queries import Gap

save_copy = runpy.run_path(str(ROOT / "benchmarks" / "four_bit_copy.py"))["save_copy"]
GAP = Gap("The city of Lyon lies in France. Kenya is in ", ("Asia", "South Africa"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    for part in tiny.model("llama", hidden_size=64, head_dim=32, intermediate_size=128):
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module", params=["w4a16", "nf4"])
def quantised(request, original, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp(request.param))
    save_copy(request.param, original, folder)
    return folder


def test_a_four_bit_checkpoint_packs_and_equals_the_naive_loop(quantised):
    lm = load_model(quantised, device=tiny.DEVICE)
    (scores,) = open_model(lm).score_answers([GAP])
    expected = [naive.causal_answer(lm, GAP.before, answer) for answer in GAP.answers]
    naive.assert_matches(scores, expected, 1e-4 if "w4a16" in quantised else 0.05)
    assert not open_model(lm).take_notes()
    with pytest.raises(KprobeError, match="quantised"):
        open_model(lm).require(["weights"], "ROME")


def test_its_record_is_the_same_before_and_after_the_first_pass(quantised, original):
    lm = load_model(quantised, device=tiny.DEVICE)
    first, second, whole = (
        evaluate(model, "kprobex_mini_dual", limit=1).record.model for model in (lm, lm, original)
    )
    assert first == second
    assert first.parameters == whole.parameters
    assert first.fingerprint != whole.fingerprint
    assert first.settings["quantisation"] in ("compressed-tensors", "bitsandbytes")
