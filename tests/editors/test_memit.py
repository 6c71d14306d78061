import pytest
import tiny
import torch
from editing import FACT, OTHER_FACT, build, edit, logprob

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.editors import rome_memit
from lm_eval_kprobe.editors.weights import find_projection
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.harness.catalog import find_task


def test_the_update_is_the_paper_s_formula():
    torch.manual_seed(0)
    keys, gains, ordinary = (torch.randn(*shape).double() for shape in [(4, 9), (4, 6), (50, 9)])
    moment = ordinary.T @ ordinary / 50
    expected = gains.T @ keys @ torch.linalg.inv(3 * moment + keys.T @ keys)
    found = rome_memit.least_change(keys, gains, torch.linalg.cholesky(moment), 3)
    torch.testing.assert_close(found, expected.float())


@torch.no_grad()
def output_at_subject(lm, layer, fact):
    tokens = lm.tok_encode(fact.prompt[: fact.subject[1]])
    return lm.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[layer + 1][
        0, -1
    ]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(("layers", "facts"), [([0], [FACT]), ([0, 2], [FACT, OTHER_FACT])])
def test_with_a_small_lambda_it_writes_the_values_asked_for(family, layers, facts, monkeypatch):
    lm, shifts, find = tiny.lm(family, config={"num_hidden_layers": 4}), [], rome_memit.Memit.shift
    # With an empty prefix, the key that is written to is the bare prompt's.
    monkeypatch.setattr(rome_memit.Memit, "_prefixes", lambda *_: ["", ""])
    monkeypatch.setattr(rome_memit.Memit, "shift", lambda *a: shifts.append(find(*a)) or shifts[-1])
    editor = build("memit", layers=layers, moment_weight=1e-6, corpus_tokens=500)
    before = [output_at_subject(lm, layers[-1], fact) for fact in facts]
    originals = [find_projection(lm.model, n).weight for n in range(4)]
    with editor.applied(open_model(lm), edit(*facts, at_once=2)):
        after = [output_at_subject(lm, layers[-1], fact) for fact in facts]
        changed = [
            n for n in range(4) if not find_projection(lm.model, n).weight.equal(originals[n])
        ]
    assert changed == list(range(layers[-1] + 1))
    for old, shift, new in zip(before, shifts, after, strict=True):
        assert 0.1 * old.norm() < shift.norm() <= 0.7501 * old.norm()
        torch.testing.assert_close(new, old + shift, rtol=0, atol=2e-3)


def test_a_large_lambda_holds_the_edit_back_and_reuses_the_targets(monkeypatch):
    scorer, found = tiny.scorer("gpt2"), {}
    before = logprob(scorer, FACT)
    for weight in (0.1, 1e6):
        editor = build("memit", layers=[0], moment_weight=weight, corpus_tokens=500)
        with editor.applied(scorer, edit(FACT)) as edited:
            found[weight] = logprob(edited, FACT) - before
        monkeypatch.setattr(rome_memit.Memit, "shift", None)
    assert abs(found[1e6]) < 0.01 < 0.5 < found[0.1]


def test_layers_are_consecutive_however_they_are_written():
    def signed(layers):
        return find_task("kprobex_counterfact_memit", {"layers": layers}).scoring_options()

    assert signed([2, 3, 4]) == signed([2, 4])
    for layers in ([2, 4, 6], [], 3):
        with pytest.raises(KprobeError, match="the first and the last of consecutive layers"):
            signed(layers)
