"""`v2/varied` is the second release's run of the model in `varied_replies`."""

from dataclasses import replace
from pathlib import Path

import pytest
from chat_server import chat_server
from varied_replies import OPTIONS, varied

from lm_eval_kprobe import evaluate
from lm_eval_kprobe.results.store import read_run


def test_stored_replies_get_the_verdicts_and_scores_of_a_new_run(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent / "v2")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with chat_server() as api:
        api.rule = varied
        results = evaluate(api.lm(), list(OPTIONS), options=OPTIONS, limit=24)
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
