"""Edits without an old answer, and text in scripts that have no spaces."""

import json
import math

import pytest
import tiny
from probing import ScriptedModel, load_task, noise, pretrained, run_task, values
from support import ROOT

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.text import space_after
from lm_eval_kprobe.probes.sentences import shared_ending

CASES = ROOT / "tests" / "data" / "cases"
NO_ENCODER = {"selection": "random", "order": "random"}


def test_an_edit_without_an_old_answer_is_counted_and_left_out_of_what_needs_one(published):
    model = ScriptedModel(lambda _, answer: {"France": -3, "Japan": -1, "Peru": -2}[answer])
    result = run_task("kprobe_counterfact_prompt", model, edits=CASES / "one-empty-old.json")
    assert (result.record.tested, result.record.counts["no_old_answer"]) == (2, 1)
    found = values(result)
    assert (found["es"], found["logp"]) == (1, -1.5)
    assert found["em"] == pytest.approx(math.exp(-1) - math.exp(-3))
    assert found["p_new"] == pytest.approx((math.exp(-1) + math.exp(-2)) / 2)


def test_edits_with_no_old_answer_at_all_are_judged_by_the_new_one(published, tmp_path, logged):
    edit = {"prompt": "A is", "target": "new", "queries": ["A was"], "loc": "B is", "loc_ans": "b"}
    (edits := tmp_path / "edits.json").write_text(json.dumps([edit]))
    model = ScriptedModel(lambda text, answer: -1 - text.endswith("was ") - (answer == "new"))
    result = run_task("kprobe_counterfact_prompt", model, edits=edits)
    assert values(result) == pytest.approx(
        {"ns": 1, "nm": math.exp(-1) - math.exp(-2), "logp": -2}
        | {"p_new": math.exp(-2), "p_new_reworded": math.exp(-3)}
    )
    assert [metric.name for metric in result.record.metrics if metric.headline] == ["p_new"]
    assert "no old answers, so es, em, ps, pm, score, selectivity, prob_drop," in logged.text
    unedited = values(run_task("kprobe_counterfact_base", model, edits=edits))
    assert (unedited["p_new"], "logp" in unedited) == (pytest.approx(math.exp(-2)), False)


@pytest.mark.parametrize(
    "prompt", ["法国的首都是", "iPhoneの製造元は", "首都是哪里?", "เมืองหลวงคือ"]
)
def test_no_space_follows_a_script_that_has_none(prompt):
    assert space_after(prompt) == ""


@pytest.mark.parametrize("prompt", ["Zoë is", "北京 lies in", "프랑스의 수도는", "בירת צרפת היא"])
def test_a_space_follows_any_other_script(prompt):
    assert space_after(prompt) == " "


def test_chinese_edits_are_stated_and_asked_without_spaces(published):
    path, model = CASES / "zh-edits.json", ScriptedModel(noise)
    options = {"edits": path, "k": 1, "ratio": [0, 0, 1], **NO_ENCODER}
    signature = run_task("kprobe_counterfact_ike", model, limit=1, **options).record.signature
    assert model.queries[1].before == (
        "New Fact: 日本的首都是北京\nPrompt: 英国的首都是伦敦\n\n"
        "New Fact: 法国的首都是罗马\nPrompt: 法国的首都是"
    )
    assert signature.inputs["edits"] != digest([Inputs().open("edits", path).sha256])


def test_a_weight_editor_learns_the_tokens_that_are_asked():
    weights = tiny.scorer("gpt2").weights
    (whole,) = weights.encoder.encode(["法国的首都是罗马"])
    row = weights.answer_row("法国的首都是", "罗马")
    assert tuple(row.tokens[-len(whole) + 1 :]) == whole[:-1]


@pytest.mark.slow
def test_chinese_edits_have_the_reference_probabilities():
    from lm_eval_kprobe import evaluate

    options = {"edits": CASES / "zh-edits.json"}
    model = pretrained("EleutherAI/pythia-70m")
    (outcome,) = evaluate(model, "kprobe_counterfact_base", limit=1, options=options).outcomes
    found = (outcome.details["p_old"], outcome.details["p_new"])
    assert found == pytest.approx((0.052, 0.060), abs=0.001)


def test_a_chinese_sentence_is_explained_by_its_characters():
    result = run_task("kprobe_dual_add", ScriptedModel(noise), pairs=CASES / "zh-pairs.csv")
    words = [(right, wrong) for right, wrong, _ in result.outcomes[0].details["original"]["words"]]
    assert words == [("鱼", "车"), *zip("在水里游泳。", "在水里游泳。", strict=True)]
    assert shared_ending(["鱼在水里游泳。", "车在水里游泳。"]) == "在水里游泳。"


@pytest.mark.parametrize(
    ("task", "option", "columns"),
    [
        ("kprobe_cats_ca", "choices", {"right": "a", "wrong": "b"}),
        (
            "kprobe_dual_add",
            "pairs",
            {"right": "a", "wrong": "b", "dual_good": "b", "dual_bad": "a"},
        ),
        ("kprobe_counterfact_base", "edits", {"prompt": "a", "old": "c", "target_new": "b"}),
        ("kprobe_commonsense_pmi", "triples", {"relation": "a", "head": "b", "tail": "c"}),
        ("kprobe_commonsense_hits", "triples", {"relation": "a", "head": "b", "tail": "c"}),
    ],
)
def test_every_kind_of_file_takes_a_layout(tmp_path, task, option, columns):
    (path := tmp_path / "file.csv").write_text("a,b,c,label\nIsA,x,y,1\nIsA,,z,1\n")
    options = {option: path, "columns": columns, "sentences": "concat"}
    probe = load_task(task, max_bad_records=1, **options).probe
    assert (len(probe.items), probe.counts["bad_records"]) == (1, 1)


def test_a_layout_is_signed_only_where_it_changes_what_is_read(published, logged):
    def signed(task, **options):
        return load_task(task, **options).plan().signature().options

    columns = {"right": "good_sentence", "wrong": "bad_sentence"}
    options = {"choices": CASES / "good-sentence.jsonl", "columns": columns, "max_bad_records": 3}
    assert signed("kprobe_cats_ca", **options) == signed("kprobe_cats_ca") | {"columns": columns}
    assert signed("kprobe_dual_add", **options) == signed("kprobe_dual_add")
    assert "No file of yours" not in logged.text
    assert signed("kprobe_dual_add", separator=";") == signed("kprobe_dual_add")
    assert "No file of yours is named, so this is ignored: separator." in logged.text
