"""The kinds of task that `kprobe new` makes, and what it says of them."""

import pytest
from probing import ScriptedModel, load_task, run_task, values
from support import ROOT
from typer.testing import CliRunner

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.cli import app

CASES = ROOT / "tests" / "data" / "cases"
COMPANIES = ("facts", CASES / "company-facts.csv", "--prompts", CASES / "company-wordings.csv")


@pytest.fixture
def new(tmp_path):
    def make(*arguments):
        words = ["new", *arguments, "--name", "mine", "--folder", tmp_path]
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return " ".join(result.stdout.split()), str(tmp_path / "mine.yaml")

    return make


def test_all_wordings_asks_every_fact_and_the_headline_is_the_mean(new):
    printed, task = new(*COMPANIES, "--all-wordings")
    assert "Understood 20 items" in printed
    assert "Nothing is fitted or held out" in printed
    rows = [line.split(",") for line in (CASES / "company-facts.csv").read_text().splitlines()[1:]]
    true = {(subject, gold) for subject, _, gold in rows}

    def knows_some_wordings(before, answer):
        """Know each head office under all three wordings, and each product under one."""
        is_true = any(subject in before and gold == answer for subject, gold in true)
        is_known = "main product" not in before and "selling" not in before
        return -1 if is_true == is_known else -2

    result = run_task(task, ScriptedModel(knows_some_wordings))
    assert {outcome.id for outcome in result.outcomes} == {f"{r}/{s}/{o}" for s, r, o in rows}
    assert [metric.name for metric in result.record.metrics if metric.headline] == ["acc_mean"]
    assert values(result)["acc_mean"] == pytest.approx((1 + 1 / 3) / 2)
    assert values(result)["acc_all"] == 0.5


def test_an_ensemble_says_that_it_holds_facts_out_and_offers_all_wordings(new):
    printed, task = new(*COMPANIES)
    assert load_task(task).definition.probe == "lama_ensemble"
    assert "Understood 10 items" in printed
    assert "This is an ensemble" in printed
    assert "add --all-wordings" in printed


def test_all_wordings_is_only_for_facts(new, tmp_path):
    with pytest.raises(KprobeError, match="--all-wordings is for facts"):
        new("choices", CASES / "third-choice.jsonl", "--all-wordings")
    assert not list(tmp_path.iterdir())


def test_new_names_the_column_of_each_field(new, logged):
    new("choices", CASES / "index-column.csv", "--columns", '{"right":"likelier","wrong":"other"}')
    assert "reading right from 'likelier', wrong from 'other'." in logged.text


def test_questions_become_a_task_with_their_layout(new, tmp_path):
    (file := tmp_path / "quiz.csv").write_text("Asked,Reply\nWho built it?,Orla;Finch\nWhen?,1931")
    columns = '{"question": "Asked", "answer": "Reply"}'
    printed, task = new("questions", file, "--columns", columns, "--separator", ";")
    assert "Understood 2 items" in printed
    assert "right, wrong or declined" in printed
    loaded = load_task(task)
    assert loaded.definition.probe == "qa"
    assert {item.gold for item in loaded.probe.items} == {"Orla", "1931"}
