import json

import naive
import pandas as pd
import pytest
import tiny
import torch
from probing import values
from results.stored_runs import kprobe as command
from support import ROOT

import lm_eval_kprobe as kprobe
from lm_eval_kprobe import Gap, KprobeError, Sentence
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.harness.catalog import find_tasks
from lm_eval_kprobe.models.queries import HiddenSpan

DUAL, LAMA = "kprobex_mini_dual", "kprobex_mini_lama"
MINI = ROOT / "lm_eval_kprobe" / "data" / "mini"
EDIT = {"prompt": "Far from Peru", "subject": "Peru", "old": "Europe", "new": "Asia"}
QUESTION = Gap("Far from Peru ", ("Asia",))


@pytest.fixture(scope="module")
def lm():
    return tiny.lm("gpt2")


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        ([DUAL, LAMA], {"dual", "lama"}),
        ([DUAL], {"dual"}),
        ("kprobex_mini", {"dual", "ike", "lama", "pmi"}),
        (["kprobex_mini_[dl]*", DUAL], {"dual", "lama"}),
    ],
)
def test_a_list_a_tag_or_a_glob_gives_a_result_for_each_task(lm, tasks, expected):
    results = kprobe.evaluate(lm, tasks, limit=2)
    assert set(results) == {f"kprobex_mini_{name}" for name in expected}
    assert results[DUAL].outcomes == kprobe.evaluate(lm, DUAL, limit=2).outcomes


def test_the_group_stands_for_the_tasks_of_the_glob():
    group, glob = ({task.name for task in find_tasks([n], {})} for n in ("kprobe", "kprobe_*"))
    assert group == glob
    assert len(group) == 24


@pytest.mark.parametrize(("tasks", "message"), [([], "No task"), ("x*", "no task"), (3, "no task")])
def test_what_names_no_task_is_refused(lm, tasks, message):
    with pytest.raises(KprobeError, match=message):
        kprobe.evaluate(lm, tasks)


@pytest.mark.parametrize("form", [list, pd.DataFrame])
@pytest.mark.parametrize(
    ("task", "option", "records", "more"),
    [
        (
            "kprobe_lama_manual",
            "facts",
            [{"subject": "NA", "object": 1867}, {"subject": "Peru", "object": 1903}],
            {"prompts": ["[X] dates from [Y]."]},
        ),
        (
            "kprobe_commonsense_pmi",
            "triples",
            [
                {"relation": "IsA", "head": "cat", "tail": t, "label": t == "pet"}
                for t in ("pet", "x")
            ],
            {"sentences": "concat"},
        ),
        (
            "kprobe_cats_ca",
            "choices",
            [
                {"right": "Ice is cold.", "wrong": "Ice is hot."},
                {"right": "Fire is hot.", "wrong": "Fire is cold.", "wrong2": "Fire is wet."},
            ],
            {},
        ),
        ("kprobe_counterfact_base", "edits", [EDIT | {"paraphrases": ["Not near Peru"]}, EDIT], {}),
    ],
)
def test_records_from_python_give_what_their_file_gives(
    lm, form, task, option, records, more, tmp_path
):
    (file := tmp_path / "own.json").write_text(json.dumps(records))
    from_file = kprobe.evaluate(lm, task, options={option: file, **more})
    result = kprobe.evaluate(lm, task, options={option: form(records), **more})
    assert len(result.outcomes) == 2
    assert result.outcomes == from_file.outcomes
    assert result.record.own_files[option] == f"the given {option}"


def test_records_that_are_bad_or_unused_are_named(lm):
    with pytest.raises(KprobeError, match=r"^the given choices, record 2"):
        kprobe.evaluate(
            lm,
            "kprobe_cats_ca",
            options={"choices": [{"right": "a", "wrong": "b"}, {"right": "a"}]},
        )
    with pytest.raises(KprobeError, match="None of these tasks takes the given facts"):
        kprobe.evaluate(lm, LAMA, options={"facts": [{"subject": "a", "object": "b"}]})


def test_results_become_a_frame_a_text_and_a_run(lm, tmp_path):
    results = kprobe.evaluate(lm, [DUAL, LAMA], limit=16)
    frame = results.to_pandas()
    assert list(frame.columns[:6]) == ["task", "id", "group", "question", "gold", "prediction"]
    assert frame[frame.task == DUAL].acc.mean() == results[DUAL].metrics["acc"].value
    for text in (repr(results), results._repr_html_(), repr(results[DUAL])):
        assert f"{results[DUAL].metrics['acc_both'].value:.3f}" in text
        assert "Outcome" not in text

    other = kprobe.evaluate(tiny.lm("gpt2", seed=1), [DUAL, LAMA], limit=16)
    results.save(tmp_path / "old"), other.save(tmp_path / "new")
    arguments = ("compare", tmp_path / "old", tmp_path / "new", "--tolerance", 0.1)
    by_command = command(*arguments, "--format", "json").json
    for baseline in (results, tmp_path / "old"):
        comparison = kprobe.compare(baseline, other, tolerance=0.1)
        assert comparison.verdict == by_command["verdict"]
        assert comparison.tasks[0].metrics[0].p == by_command["tasks"][0]["metrics"][0]["p"]
    assert comparison.verdict.upper() in repr(comparison)
    named = {"title": "Our models", "labels": {str(tmp_path / "new"): "Newer"}}
    page = kprobe.report([results, tmp_path / "new"], tmp_path / "page.html", **named).read_text()
    assert "<h1>Our models</h1>" in page
    assert "Newer" in page
    assert results[LAMA].outcomes[0].group in page


@pytest.mark.parametrize(
    ("editor", "options"), [("prompt", {}), ("ft", {"layer": 0, "learning_rate": 0.01})]
)
def test_an_edited_model_can_be_asked_and_evaluated_inside_its_block_only(lm, editor, options):
    before, unedited = kprobe.evaluate(lm, DUAL, limit=2), open_model(lm)
    (usual,) = unedited.score_answers([QUESTION])
    with kprobe.edit(lm, [EDIT], editor=editor, options=options) as edited:
        context = "New Fact: Far from Peru Asia\nPrompt: " * (editor == "prompt")
        expected = naive.causal_answer(lm, f"{context}Far from Peru ", "Asia")
        naive.assert_matches(*edited.score_answers([QUESTION]), [expected])
        whole, given = naive.causal_sentence(lm, f"{context}Peru is far."), context.rstrip()
        (sentence,) = edited.score_sentences([Sentence(("Peru is far.",))])
        naive.assert_matches(sentence, [whole[len(lm.tok_encode(given)) :]])
        assert abs(expected.sum() - usual.totals[0]) > 0.1
        start = torch.tensor([lm.tok_encode(f"{context}Far from Peru")])
        greedy = lm.model.generate(start, max_new_tokens=3, do_sample=False)[0, start.shape[1] :]
        assert edited.generate("Far from Peru", max_tokens=3) == [lm.tok_decode(greedy.tolist())]
        during = kprobe.evaluate(edited, DUAL, limit=2)
    assert during.outcomes != before.outcomes
    assert during.record.signature == before.record.signature
    assert during.record.model.fingerprint != before.record.model.fingerprint
    assert during.record.model.name.endswith(f"after 1 edit by {editor}")
    after = kprobe.evaluate(lm, DUAL, limit=2)
    assert (after.outcomes, after.record.model) == (before.outcomes, before.record.model)
    with pytest.raises(KprobeError, match="inside its `with` block"):
        kprobe.evaluate(edited, DUAL)


def test_a_masked_model_is_edited_in_context_for_every_kind_of_question():
    bert = tiny.lm("bert")
    with kprobe.edit(bert, [EDIT]) as edited:
        (score,) = edited.unmask([HiddenSpan("Peru is far.", (8, 11), also_hidden=(0, 4))])
    start = len(context := "New Fact: Far from Peru Asia\nPrompt: ")
    spans = (start + 8, start + 11), (start, start + 4)
    assert score == pytest.approx(naive.greedy_unmasking(bert, f"{context}Peru is far.", *spans))


def test_an_edit_refuses_what_would_have_no_effect(lm):
    with (
        pytest.raises(KprobeError, match="'layer' is not known"),
        kprobe.edit(lm, [EDIT], options={"layer": 1}),
    ):
        pass
    with kprobe.edit(lm, [EDIT]) as edited, pytest.raises(KprobeError, match="were fixed"):
        kprobe.evaluate(edited, DUAL, options={"chat": True})


def test_the_open_task_gives_what_the_editor_s_own_task_gives(lm, published):
    options = {"edits": MINI / "edits.jsonl"}
    for editor, task in [
        ("prompt", "kprobe_counterfact_prompt"),
        ("none", "kprobe_counterfact_base"),
    ]:
        named = kprobe.evaluate(lm, task, limit=3, options=options)
        chosen = kprobe.evaluate(
            lm, "kprobex_counterfact", limit=3, options=options | {"editor": editor}
        )
        assert (chosen.outcomes, values(chosen)) == (named.outcomes, values(named))


@pytest.mark.parametrize("scorer", ["auto", "harness"])
def test_dropout_is_off_while_scoring_and_each_part_keeps_its_mode(scorer):
    network, words = tiny.model("gpt2", resid_pdrop=0.5)
    expected = kprobe.evaluate(lm := kprobe.load_model(network, tokenizer=words), DUAL, limit=3)
    network.train().transformer.h[0].eval()
    modes = [part.training for part in network.modules()]
    for model in (lm, lm, kprobe.load_model(network, tokenizer=words)):
        result = kprobe.evaluate(model, DUAL, limit=3, options={"scorer": scorer})
        for found, usual in zip(result.outcomes, expected.outcomes, strict=True):
            scores = usual.details["dual"]["scores"]
            assert found.details["dual"]["scores"] == pytest.approx(scores, abs=2e-4)
        assert [part.training for part in network.modules()] == modes


@pytest.mark.parametrize("scope", [None, "kprobe_counterfact"])
def test_a_task_s_own_editor_cannot_be_overridden(lm, scope):
    options = {scope: {"editor": "rome"}} if scope else {"editor": "rome"}
    with pytest.raises(KprobeError, match=r"always has the editor 'prompt'.*kprobex_counterfact"):
        kprobe.evaluate(lm, "kprobe_counterfact_prompt", options=options)


def test_an_unused_option_is_pointed_out_in_every_call(lm, logged):
    for _ in range(2):
        kprobe.evaluate(lm, DUAL, limit=1, options={"k": 4})
    assert logged.text.count("apply to no task of this run: k.") == 2


@pytest.mark.parametrize(
    ("task", "option", "value"),
    [
        ("kprobex_mini_ike", "encoder", ""),
        ("kprobex_mini_ike", "template", ""),
        ("kprobex_mini_pmi", "coherency_model", ""),
        ("kprobex_mini_pmi", "lambda", 1e308),
        ("kprobe_lama_manual", "facts", ""),
        ("kprobex_counterfact_ft", "learning_rate", 1e308),
    ],
)
def test_an_empty_or_absurd_value_gets_one_message(lm, task, option, value):
    with pytest.raises(KprobeError, match=f"option '{option}' should"):
        kprobe.evaluate(lm, task, options={option: value})


def test_every_record_is_applied_whatever_its_case_id(lm, logged):
    records = [json.loads(line) for line in (MINI / "edits.jsonl").read_text().splitlines()[:3]]
    records[0]["case_id"] = 21000
    with kprobe.edit(lm, records) as edited:
        assert "after 3 edits" in edited.name
    with kprobe.edit(lm, [EDIT | {"split": split} for split in ("test", "train")]) as edited:
        assert "after 1 edit " in edited.name
    assert "1 records are the pool" in logged.text
