"""`v2/varied` is the second release's run of the model in `varied_replies`."""

from dataclasses import replace
from pathlib import Path

import pytest
from chat_server import chat_server, completion
from varied_replies import OPTIONS, varied

from lm_eval_kprobe import compare, evaluate
from lm_eval_kprobe.results.store import read_run


@pytest.fixture(autouse=True)
def _beside_the_files(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent / "v2")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


def new_run(rule):
    with chat_server() as api:
        api.rule = rule
        return evaluate(api.lm(), list(OPTIONS), options=OPTIONS, limit=24)


def test_stored_replies_get_the_verdicts_and_scores_of_a_new_run():
    results = new_run(varied)
    old = read_run(Path("varied"))
    for task, result in results.items():
        record, new = old.tasks[task], sorted(result.outcomes, key=lambda outcome: outcome.id)
        assert record.signature == result.record.signature
        assert [metric.name for metric in record.metrics] == list(result.metrics)
        for read, fresh in zip(old.outcomes(task), new, strict=True):
            counts = {name: n for name, n in read.counts.items() if name != "paraphrases_guessed"}
            assert replace(read, counts=counts) == fresh
        for group, scores in result.record.groups.items():
            assert record.groups[group] == pytest.approx(scores)


def test_a_cut_behind_the_first_line_which_old_runs_did_not_record_changes_no_score():
    def going_on(prompt, request):
        text = varied(prompt, request)
        return text and completion(f"{text}\nNew Fact: The city of", "length")

    comparison = compare("varied", new_run(going_on))
    assert len(comparison.tasks) == len(OPTIONS)
    for task in comparison.tasks:
        assert {f.metric: f.difference for f in task.metrics if abs(f.difference) > 0} == {}
        assert len({missing.replies for missing in task.causes.missing_replies}) <= 1
    assert not any("cut off" in note for note in comparison.notes)


def test_a_cut_that_only_the_new_run_knows_of_is_named_and_is_no_loss():
    def cut_after_courtesy(prompt, request):
        text = varied(prompt, request)
        return completion("Good question!\nIt is", "length") if text and "Sure" in text else text

    comparison = compare("varied", new_run(cut_after_courtesy), tolerance=0.01)
    assert comparison.verdict == "inconclusive"
    assert [task.changes.lost for task in comparison.tasks] == [0] * len(OPTIONS)
    assert any("did not record every reply that was cut off" in n for n in comparison.notes)
