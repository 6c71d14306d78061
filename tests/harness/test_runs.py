import copy
import json
import math

import pytest
import tiny
import torch
from harness_run import assert_same_numbers, docs, harness, record
from lm_eval.utils import make_table

import lm_eval_kprobe
from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.probes.facts.ensemble import LamaEnsemble
from lm_eval_kprobe.results.format import FORMAT_VERSION

LAMA = "kprobex_mini_lama"
MINI = [LAMA, "kprobex_mini_ike", "kprobex_mini_pmi", "kprobex_mini_dual"]


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_the_mini_tasks_report_every_metric_with_an_error_and_log_small_samples(family):
    results = harness(tiny.lm(family), ["kprobex_mini"], limit=10)
    for task in MINI:
        stored, row = record(results, task), results["results"][task]
        assert stored["model"]["kind"] == ("masked" if family == "bert" else "causal")
        assert (stored["format_version"], stored["tested"], stored["partial"]) == (
            FORMAT_VERSION,
            10,
            True,
        )
        assert sum(metric["headline"] for metric in stored["metrics"]) == 1
        for metric in stored["metrics"]:
            assert math.isfinite(row[f"{metric['name']},none"])
            if row[f"{metric['name']},none"]:
                assert row[f"{metric['name']}_stderr,none"] >= 0
        assert max(len(json.dumps(sample)) for sample in results["samples"][task]) < 4000
    by_relation = [group["acc"] for group in record(results, LAMA)["groups"].values()]
    assert results["results"][LAMA]["acc,none"] == pytest.approx(sum(by_relation) / 8)


def test_the_harness_scorer_gives_the_same_metrics():
    lm = tiny.lm("llama")
    slow = harness(lm, ["kprobex_mini"], {"scorer": "harness"}, limit=9)
    fast = harness(lm, ["kprobex_mini"], limit=9)
    assert_same_numbers(slow, fast)
    assert record(slow, LAMA)["model"]["settings"]["scorer"] == "harness"
    assert record(slow, LAMA)["signature"] == record(fast, LAMA)["signature"]


def test_the_python_api_gives_what_the_harness_gives():
    lm = tiny.lm("gpt2")
    result = lm_eval_kprobe.evaluate(lm, LAMA, options={"relations": ["P30"]})
    results = harness(lm, [LAMA], {"relations": ["P30"]})
    assert result.metrics["acc"].stderr == results["results"][LAMA]["acc_stderr,none"]
    assert [o.prediction for o in result.outcomes] == [d["prediction"] for d in docs(results, LAMA)]
    assert not result.record.partial


def test_a_limit_of_one_reports_what_is_undefined_as_such():
    results = harness(tiny.lm("gpt2"), ["kprobex_mini"], limit=1)
    assert math.isnan(results["results"]["kprobex_mini_pmi"]["auc,none"])
    assert results["results"][LAMA]["acc_stderr,none"] == "N/A"
    assert "N/A" in make_table(results)


def test_a_fractional_limit_mixes_the_relations():
    results = harness(tiny.lm("gpt2"), [LAMA], limit=0.1)
    assert (record(results, LAMA)["tested"], len(record(results, LAMA)["groups"])) == (14, 8)


def test_unsorted_samples_keep_their_own_ids():
    lm = tiny.lm("gpt2")
    first = docs(harness(lm, [LAMA], limit=10), LAMA)
    chosen = harness(lm, [LAMA], samples={LAMA: [9, 2, 5]})["samples"][LAMA]
    assert [(s["doc_id"], s["doc"]["id"]) for s in chosen] == [
        (n, first[n]["id"]) for n in (9, 2, 5)
    ]


def test_the_signature_follows_the_questions_and_not_the_model():
    def signature(family, options=None, limit=2):
        return record(harness(tiny.lm(family), [LAMA], options, limit=limit), LAMA)["signature"]

    assert signature("gpt2") == signature("bert")
    assert signature("gpt2")["items"] != signature("gpt2", limit=3)["items"]
    assert signature("gpt2")["options"] != signature("gpt2", {"train_facts": 3})["options"]


def test_chat_and_few_shot_flags_leave_the_text_raw_and_say_so(logged, monkeypatch):
    lm = tiny.lm("gpt2")
    monkeypatch.setattr(lm.tokenizer, "chat_template", "<{{ messages[0].content }}>")
    flags = {"apply_chat_template": True, "system_instruction": "Be brief.", "num_fewshot": 5}
    with_flags = harness(lm, MINI[:2], limit=2, **flags)
    assert docs(with_flags, LAMA) == docs(harness(lm, [LAMA], limit=2), LAMA)
    assert logged.text.count("score raw text") == 1


@pytest.mark.parametrize(
    ("task", "word", "item"),
    [("kprobex_mini_dual", " gravel", "2"), (LAMA, " Ecuador", "P30/Ecuador/South America")],
)
def test_a_nan_in_scoring_or_in_fitting_stops_the_run_and_names_the_item(task, word, item):
    network, words = tiny.model("gpt2", tie_word_embeddings=False)
    words = copy.deepcopy(words)
    words.add_tokens([word])
    network.resize_token_embeddings(len(words), mean_resizing=False)
    with torch.no_grad():
        network.get_input_embeddings().weight[-1] = math.nan
    with pytest.raises(KprobeError, match=f"Item '{item}'.*not finite"):
        harness(lm_eval_kprobe.load_model(network, tokenizer=words), [task])


def test_the_prefix_token_is_part_of_a_model_s_identity():
    runs = (harness(tiny.lm("gpt2", prefix_token_id=n), [LAMA], limit=1) for n in (0, 200))
    assert len({record(results, LAMA)["model"]["fingerprint"] for results in runs}) == 2


def test_the_cache_spares_the_work_but_never_serves_another_model(tmp_path, monkeypatch):
    def cached_run(seed, **cache):
        folder = tiny.save("gpt2", tmp_path / "model", seed=seed)
        return docs(harness(lm_eval_kprobe.load_model(folder), [LAMA], limit=3, **cache), LAMA)

    cache = {"use_cache": str(tmp_path / "cache")}
    first = cached_run(0, **cache)
    assert cached_run(1, **cache) == cached_run(1) != first
    for step in ("measure", "fit", "score_across_parts"):
        monkeypatch.setattr(LamaEnsemble, step, lambda *_, **__: pytest.fail("work was repeated"))
    assert json.dumps(cached_run(0, **cache)) == json.dumps(first)


def test_an_edited_template_takes_effect_between_cached_runs(tmp_path):
    lm, template, seen = tiny.lm("gpt2"), tmp_path / "own.jinja", []
    body = "{% for d in demonstrations %}{{ d.prompt }}{% endfor %}{{ new_facts[0].answer }}"
    for word in ("Suppose", "Imagine"):
        template.write_text(f"{body} {word} {{{{ question }}}}")
        results = harness(
            lm, MINI[1:2], {"template": str(template)}, limit=1, use_cache=str(tmp_path / "cache")
        )
        seen.append(docs(results, MINI[1])[0]["values"])
    assert seen[0] != seen[1]
    assert results["results"][MINI[1]]["alias"] == "kprobex_mini_ike (own.jinja)"
