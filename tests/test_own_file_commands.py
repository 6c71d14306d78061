"""The commands that take a user's own file or prompt."""

import pytest
from typer.testing import CliRunner

from lm_eval_kprobe import KprobeError, load_model
from lm_eval_kprobe.cli import app
from lm_eval_kprobe.harness.adapters import open_model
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
