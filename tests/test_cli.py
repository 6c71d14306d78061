import csv
import json
import re

import naive
import pytest
import tiny
from lm_eval.tasks import TaskManager
from probing import ScriptedModel, load_task, noise, run_task
from typer.testing import CliRunner

from lm_eval_kprobe import KprobeError, load_model
from lm_eval_kprobe.cli import app
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.triples import Triple
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.probes.commonsense.triples import pmi_terms
from lm_eval_kprobe.wording import SentenceMaker


def kprobe(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_path_prints_a_folder_in_which_the_harness_finds_the_tasks():
    manager = TaskManager(include_defaults=False, include_path=kprobe("path").strip())
    assert sum(name.startswith("kprobe_") for name in manager.all_subtasks) == 24
    assert manager.all_groups == ["kprobe", "kprobe-core"]


def test_show_prints_what_a_run_asks():
    run_task("kprobex_mini_ike", scorer := ScriptedModel(noise), limit=1, k=2)
    printed = kprobe("show", "kprobex_mini_ike", "--item", 0, "--options", '{"k": 2}')
    assert re.findall(r"---\n(.*?)___\n  ___ =", printed, re.DOTALL) == [
        gap.before for gap in scorer.queries
    ]


def test_show_follows_the_model_s_kind_and_window(tiny_checkpoints):
    assert "[hidden]" not in kprobe("show", "kprobex_mini_pmi")
    assert "[hidden]" in kprobe("show", "kprobex_mini_pmi", "--masked")
    narrow = ("--model", tiny_checkpoints["causal"], "--model-args", "max_length=100")
    whole, shortened = (kprobe("show", "kprobex_mini_ike", *more) for more in ((), narrow))
    assert 0 < shortened.count("New Fact") < whole.count("New Fact")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["kprobex_mini_lam"], "Did you mean 'kprobex_mini_lama'"),
        (["kprobex_mini_dual", "--item", 16], "items 0 to 15"),
        (["kprobex_mini_dual", "--options", "k=2"], "not JSON"),
    ],
)
def test_show_names_what_is_wrong(arguments, message):
    with pytest.raises(KprobeError, match=message):
        kprobe("show", *arguments)


def test_ask_puts_the_likeliest_answer_first(published, tiny_checkpoints):
    folder = tiny_checkpoints["causal"]
    printed = kprobe("ask", "--model", folder, "--relation", "P30", "--top", 1, "[b]Peru")
    lm = load_model(folder)
    objects = {item.gold for item in load_task("kprobe_lama_manual", relations=["P30"]).probe.items}
    best = max(objects, key=lambda y: naive.causal_answer(lm, "[b]Peru is located in ", y).sum())
    assert "[b]Peru is located in ___" in printed
    assert re.search(rf"^{best} +\d\.\d+ +\w+ +\d\.\d+", printed, re.MULTILINE)


def test_explain_gives_each_word_its_share(tiny_checkpoints):
    folder, texts = tiny_checkpoints["causal"], ("Fish can swim", "Eagles can swim")
    right, wrong = (naive.causal_sentence(load_model(folder), text) for text in texts)
    last = len(tiny.tokenizer("bytes").tokenize(" swim"))
    printed = kprobe("explain", "--model", folder, *texts)
    assert re.search(r"Fish +Eagles", printed)
    assert f"prefers the {'right' if right.mean() > wrong.mean() else 'wrong'} one" in printed
    q = float(re.search(r"swim +(\S+)", printed)[1])
    assert q == pytest.approx(right[-last:].sum() - wrong[-last:].sum(), abs=0.01)


@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_triples_are_ranked_with_their_sentences(tiny_checkpoints, tmp_path, kind):
    (file := tmp_path / "triples.csv").write_text("IsA,cat,pet\nIsA,=1+1,sum\nHasA,car,wheel\n")
    command = ("triples", file, "--model", tiny_checkpoints[kind], "--sentences", "template")
    ranked = json.loads(kprobe(*command, "--lambda", 2, "--format", "json"))["triples"]
    scores = [entry["score"] for entry in ranked]
    assert scores == sorted(scores, reverse=True)
    wordings = SentenceMaker("template", "", Inputs()).word([Triple("IsA", "cat", "pet")])
    conditional, marginal, _ = pmi_terms(open_model(load_model(tiny_checkpoints[kind])), wordings)
    (cat,) = [entry for entry in ranked if entry["sentence"] == "Cat is a kind of pet."]
    assert cat["score"] == pytest.approx(2 * conditional[0] - marginal[0], abs=2e-3)
    rows = list(csv.DictReader(kprobe(*command, "--format", "csv").splitlines()))
    assert {row["head"] for row in rows} == {"cat", "'=1+1", "car"}
