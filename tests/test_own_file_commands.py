"""The commands that take a user's own file or prompt."""

import pytest
from growth import steps, write_relations
from probing import load_task
from support import ROOT
from typer.testing import CliRunner

from lm_eval_kprobe import KprobeError, load_model
from lm_eval_kprobe.cli import app
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.dry_run import DryRun
from lm_eval_kprobe.models.queries import Gap


def kprobe(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_ask_ranks_own_candidates_under_an_own_prompt(tiny_checkpoints):
    folder, words = tiny_checkpoints["causal"], ("Lima", "Rome", "Oslo")
    (scores,) = open_model(load_model(str(folder))).score_answers([Gap("Peru has ", words, ".")])
    flags = [f"--candidate={word}" for word in words]
    printed = kprobe("ask", "Peru", "--model", folder, "--prompt", "[X] has [Y].", *flags)
    assert printed.startswith("Peru has ___.")
    assert sorted(words, key=printed.index) == [words[i] for i in (-scores.totals).argsort()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give a --relation, or a --prompt"),
        (["--prompt", "[X] has"], r"should hold \[X\] for the subject"),
        (["--prompt", "[Y] has [X].", "--candidate", "a"], r"only what stands before \[Y\]"),
    ],
)
def test_ask_says_what_is_wrong_with_a_prompt(tiny_checkpoints, flags, message):
    with pytest.raises(KprobeError, match=message):
        kprobe("ask", "Peru", "--model", tiny_checkpoints["causal"], *flags)


def test_triples_takes_columns(tiny_checkpoints, tmp_path):
    (path := tmp_path / "triples.csv").write_text("Kind,From,To\nIsA,cat,pet\n")
    flags = ["--model", tiny_checkpoints["causal"], "--sentences", "concat", "--format", "csv"]
    columns = '{"relation": "Kind", "head": "To", "tail": "From"}'
    assert ",IsA,pet,cat," in kprobe("triples", path, *flags, "--columns", columns)
    with pytest.raises(KprobeError, match="--columns is not JSON"):
        kprobe("triples", path, *flags, "--columns", "head=To")


def test_new_writes_the_layout_into_the_task(tmp_path):
    (prompts := tmp_path / "prompt.txt").write_text("[X] blocks [Y].")
    drugs = ROOT / "tests" / "data" / "cases" / "drugs.csv"
    command = ["new", "facts", drugs, "--prompts", prompts, "--name", "mine", "--folder", tmp_path]
    with pytest.raises(KprobeError, match=r'\{"subject": "Drug", "object": "Target"\}'):
        kprobe(*command)
    kprobe(*command, "--columns", '{"subject": "Drug", "object": "Target"}', "--separator", ";")
    probe = load_task(str(tmp_path / "mine.yaml")).probe
    assert {item.gold for item in probe.items} == {"BCR-ABL", "KIT", "cyclooxygenase", "thrombin"}
    assert probe.cost(probe.items[0], DryRun("causal")) == 9


def test_new_takes_at_most_twelve_times_the_work_for_ten_times_the_relations(tmp_path):
    def new(count):
        facts, prompts = write_relations(tmp_path, count)
        flags = ["--prompts", prompts, "--name", f"task{count}", "--folder", tmp_path]
        return steps(lambda: kprobe("new", "facts", facts, *flags))

    _, fixed = new(1), new(2)
    assert new(1000) - fixed < 12 * (new(100) - fixed)


def test_mine_takes_columns(tmp_path):
    (facts := tmp_path / "facts.csv").write_text("Who,Where,split\nAda,Bath,train\nBo,Rome,test")
    (corpus := tmp_path / "corpus.txt").write_text("Ada lived near Bath.")
    flags = ["--method", "middle", "--columns", '{"subject": "Who", "object": "Where"}']
    printed = kprobe("mine", corpus, "--facts", facts, "-o", tmp_path / "out.jsonl", *flags)
    assert "[X] lived near [Y]." in printed
