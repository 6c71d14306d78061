"""The commands that make tasks and prompts."""

import json
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from manual import run
from support import ROOT, missing, on_request
from typer.testing import CliRunner

from lm_eval_kprobe import KprobeError, evaluate
from lm_eval_kprobe.cli import app
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.own_facts import read_facts

MINE = "mine corpus.txt --facts facts.csv --prompts prompt.txt -o mined.jsonl"
TRANSLATOR = "google/flan-t5-base"


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples"))


def kprobe(command):
    return CliRunner().invoke(app, command, catch_exceptions=False).stdout


def rows(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("translator", ["google/flan-t5-small", on_request(TRANSLATOR)])
def test_the_walk_through_in_the_docs(translator):
    try:
        for name in (translator, "distilbert/distilgpt2"):
            hf_hub_download(name, "config.json")
    except OSError as error:
        missing(str(error))
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/own-data.md").read_text(), re.DOTALL)[1]
    assert TRANSLATOR in script
    *_, table = map(run, script.replace(TRANSLATOR, translator).replace("\\\n", " ").splitlines())
    assert {row["origin"] for row in rows("prompts.jsonl")} == {"given", "mined", "paraphrased"}
    assert "[X] was founded in [Y]." in [row["prompt"] for row in rows("prompts.jsonl")]
    assert re.search(r"companies +accuracy +[01]\.\d+ +[01]\.\d+ to ", table)


def test_mining_never_sees_a_test_fact():
    (facts,) = read_facts(Path("facts.csv"), Inputs(), seed=0).values()
    lines = [f"{fact.subject} trains in {fact.object}" for fact in facts.train]
    lines += [f"{fact.subject} leaks in {fact.object}" for fact in facts.test]
    Path("corpus.txt").write_text("\n".join(lines))
    kprobe(f"{MINE} --method middle")
    assert [(row["prompt"], row.get("mentions")) for row in rows("mined.jsonl")] == [
        ("[X] comes from [Y].", None),
        ("[X] trains in [Y].", 15),
    ]


def test_without_a_pipeline_mining_names_the_command_and_goes_on(logged, monkeypatch):
    monkeypatch.setattr("lm_eval_kprobe.cli.prompts._DEFAULT_PIPELINE", "no_such_pipeline")
    kprobe(MINE)
    assert "python -m spacy download en_core_web_sm" in logged.text
    assert len(rows("mined.jsonl")) > 3
    with pytest.raises(KprobeError, match="not installed"):
        kprobe(f"{MINE} -o other.jsonl --pipeline misspelt")


def test_a_saved_fit_gives_what_fitting_in_the_run_gives(tiny_checkpoints):
    model = tiny_checkpoints["masked"]
    kprobe(f"{MINE} --method middle")
    assert "15 items" in kprobe("new facts facts.csv --prompts mined.jsonl --name firms")
    kprobe(f"fit firms.yaml --model {model} -o fit.json")
    fitted, reused = (evaluate(model, "firms.yaml", options=o) for o in ({}, {"fit": "fit.json"}))
    assert reused.outcomes == fitted.outcomes
    assert reused.record.fits["facts"]["fitted_with"] == model
    with pytest.raises(KprobeError, match="of the facts that this task tests"):
        evaluate(model, "firms.yaml", options={"fit": "fit.json", "seed": 1})


def test_a_new_task_runs_from_any_folder(tiny_checkpoints, tmp_path, monkeypatch):
    Path("mine.csv").write_text("right,wrong\nFish swim.,Fish bark.\n")
    assert "Fish swim." in kprobe("new choices mine.csv --name fish")
    monkeypatch.chdir(tmp_path)
    assert evaluate(tiny_checkpoints["causal"], "examples/fish.yaml").record.tested == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("new pairs facts.csv --name a", "found no 'right' and no 'wrong'"),
        ("new facts facts.csv --prompts prompt.txt --name ../a", "cannot name a task"),
        ("new triples triples.csv --prompts prompt.txt --name a", "has no option 'prompts'"),
        ("mine prompt.txt --facts facts.csv --method middle -o a.jsonl", "No prompt was found"),
        ("paraphrase prompt.txt -o a.csv", "End the name"),
        ("fit kprobex_mini_dual --model m -o a.json", "no prompts to fit"),
        ("fit kprobex_mini_lama --model m -o facts.csv", "exists already"),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(command, message):
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    with pytest.raises(KprobeError, match=message):
        kprobe(command)
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before
