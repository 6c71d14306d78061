import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager

import manual
import numpy as np
import pytest
import tiny
import torch
from harness_run import docs, harness
from probing import ScriptedModel, noise
from results.stored_runs import kprobe
from support import ROOT

import lm_eval_kprobe
from lm_eval_kprobe import EditedModel, Editor, KprobeError, Probe, evaluate
from lm_eval_kprobe.editors.base import EDITORS
from lm_eval_kprobe.models.queries import Gap, Sentence
from lm_eval_kprobe.probes.base import Fit, Item
from lm_eval_kprobe.probes.registry import PROBES
from lm_eval_kprobe.stats.metrics import Metric

EXAMPLE = ROOT / "examples" / "plugin"
TASK_HEAD = "task: own\nclass: !function lm_eval_kprobe.ProbeTask\n"


@pytest.fixture(autouse=True)
def _forget_plugins(monkeypatch):
    for registry in (PROBES, EDITORS):
        monkeypatch.setattr(registry, "_found", {})
        vars(registry).pop("_installed", None)
    yield
    for registry in (PROBES, EDITORS):
        vars(registry).pop("_installed", None)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Make it look as if a package had declared one entry point."""

    def declare(group, name, source, package="other"):
        module = f"{package}_{tmp_path.name}"
        (tmp_path / f"{module}.py").write_text(source)
        (info := tmp_path / f"{package}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[lm_eval_kprobe.{group}]\n{name} = {module}:It\n")
        monkeypatch.syspath_prepend(tmp_path)

    return declare


def run_installed(site, folder, command):
    sys.path.insert(0, str(site))
    os.chdir(folder)
    manual.run(command)


@pytest.mark.slow
def test_the_example_installs_and_runs_with_the_cache_and_compare(
    in_processes, tiny_checkpoints, tmp_path
):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    command = ["lm_eval", "--model", "kprobe", "--log_samples", "--limit", "30", "--device", "cpu"]
    command += ["--model_args", f"pretrained={tiny_checkpoints['causal']}", "--output_path", "old"]
    command += ["--include_path", "source/tasks", "--tasks", "sums,imagined_edits"]
    command += ["--use_cache", "cache", "--metadata", '{"kprobe": {"largest": 6}}']
    assert in_processes((run_installed, site, tmp_path, shlex.join(command))) == [0]

    lm, tokens = lm_eval_kprobe.load_model(tiny_checkpoints["causal"], device="cpu"), []
    lm.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: tokens.append(args[0].numel())
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        tasks, options = ["sums", "imagined_edits"], {"largest": 6}
        cache = str(tmp_path / "cache")
        cached = harness(lm, tasks, options, also=[source / "tasks"], limit=30, use_cache=cache)
        from_cache, lm.cache_hook.dbdict = sum(tokens), None
        fresh = evaluate(
            lm, [source / "tasks" / f"{t}.yaml" for t in tasks], limit=30, options=options
        )
    assert from_cache < 0.1 * sum(tokens)
    assert [d["prediction"] for d in docs(cached, "sums")] == [
        outcome.prediction for outcome in fresh["sums"].outcomes
    ]
    compared = kprobe("compare", tmp_path / "old", fresh.save(tmp_path / "new"), "--format", "json")
    assert [task["task"] for task in compared.json["tasks"]] == sorted(tasks)
    for finding in (finding for task in compared.json["tasks"] for finding in task["metrics"]):
        assert finding["candidate"] == pytest.approx(finding["baseline"], rel=1e-3, abs=1e-5)


def test_a_module_beside_the_yaml_needs_no_package_and_a_change_to_it_skips_the_cache(tmp_path):
    source = (EXAMPLE / "kprobe_example" / "imagine.py").read_text()
    (tmp_path / "own.yaml").write_text(
        f"{TASK_HEAD}probe: counterfact\nsetup: {{data: mini}}\n"
        "options: {editor: 'beside_yaml:Imagine', opening: Suppose}\n"
    )
    lm, values = tiny.lm("gpt2"), []
    for text in (source, source.replace("{facts} {text}", "{facts} Now then: {text}")):
        (tmp_path / "beside_yaml.py").write_text(text)
        sys.modules.pop("beside_yaml", None)
        results = harness(lm, ["own"], also=[tmp_path], limit=1, use_cache=str(tmp_path / "cache"))
        values.append(docs(results, "own")[0]["values"])
    assert values[0] != values[1]


def test_classes_from_a_notebook_run_as_they_are(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    from kprobe_example.sums import Sums

    class Silencer(Editor):
        needs = ("weights",)

        @contextmanager
        def apply(self, model, edit):
            layer = model.weights.module.get_output_embeddings()
            with layer.register_forward_hook(lambda *args: 0 * args[-1]):
                yield EditedModel(model, counts={"silenced": 1})

    lm = tiny.lm("gpt2")
    assert evaluate(lm, Sums, options={"largest": 3}).metrics["acc"].items == 9
    with lm_eval_kprobe.edit(
        lm, {"prompt": "A", "old": "b", "new": "c"}, editor=Silencer
    ) as edited:
        (scores,) = edited.score_answers([Gap("A ", ("b", "c"))])
    assert scores.means == pytest.approx(-math.log(lm.config.vocab_size))


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("import no_such_module", "cannot be loaded .ModuleNotFoundError"),
        ("raise SystemExit('no')", "cannot be loaded .SystemExit"),
        ("It = 3", "is not a subclass of lm_eval_kprobe.Probe"),
        (
            "from lm_eval_kprobe import Probe\nclass It(Probe): ...",
            "lacks the method __init__, score",
        ),
    ],
)
def test_a_broken_plugin_is_named_once_and_stops_only_its_own_task(
    source, problem, install, logged, tmp_path
):
    install("probes", "broken", source)
    named, lm = f"probe 'broken' of the package other {problem}", tiny.lm("gpt2")
    assert len(harness(lm, ["kprobex_mini_dual", "kprobex_mini_ike"], limit=1)["results"]) == 2
    assert len(re.findall(named, logged.text)) == 1
    (task := tmp_path / "own.yaml").write_text(f"{TASK_HEAD}probe: broken\n")
    with pytest.raises(KprobeError, match=named):
        evaluate(lm, task)


def test_a_plugin_cannot_take_a_name_that_is_in_use(install, logged):
    source = "from lm_eval_kprobe.editors.base import NoEdit as It"
    for name, package in [("rome", "one"), ("twin", "two"), ("twin", "three")]:
        install("editors", name, source, package)
    EDITORS.known()
    assert EDITORS["rome"].__name__ == "Rome"
    assert "'rome' of the package one is ignored" in logged.text
    with pytest.raises(KprobeError, match="Two editors have one name"):
        EDITORS["twin"]


class Careful(Probe):
    metrics = (Metric("acc", range=(0, 1)),)

    def __init__(self, *_):
        self.items = [Item(name, "", "?", "!", None) for name in "ab"]

    def score(self, model, items, fit):
        return [item.outcome("!", {"acc": 1}) for item in items]


class Cut(Fit):
    cut: float


def scoring(*arguments, **more):
    return {"score": lambda self, model, items, fit: [i.outcome(*arguments, **more) for i in items]}


def with_ids(*ids):
    items = [Item(name, "", "?", "!", None) for name in ids]
    return {"__init__": lambda self, *_: setattr(self, "items", items)}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (with_ids("a", "a"), "several items with the id 'a'"),
        (with_ids(1, 2), "items must have text as their id"),
        ({"score": lambda self, model, items, fit: [items[0].outcome()]}, "each item's outcome"),
        (scoring({"acc": 1}), "text or None as the prediction"),
        (scoring(values={"acc": math.nan}), "finite numbers"),
        (scoring(details={"scores": np.ones(2)}), "ndarray"),
        (scoring(values={"acc": 50}), "keep acc in its range, and gave 50"),
        ({"metrics": Metric("acc")}, "metrics must be a tuple"),
        ({"metrics": (Metric("acc", "median"),)}, "with a reducer of mean"),
        ({"needs": ("weights")}, "`needs` as a tuple"),
        ({"fit": lambda *_: Cut(cut=1)}, "the class that `fit_type` names"),
        ({"finish": lambda self, outcomes: outcomes}, "the outcomes and a Fit"),
        ({"__init__": Probe.__init__}, "lacks the method __init__"),
    ],
)
def test_a_mistake_in_a_probe_gets_one_message(mistake, message):
    with pytest.raises(KprobeError, match=message):
        evaluate(ScriptedModel(noise), type("Careless", (Careful,), mistake))


def test_a_metric_that_no_item_has_is_pointed_out(logged):
    evaluate(ScriptedModel(noise), type("Misspelt", (Careful,), scoring(values={"ac": 1})))
    assert "no item has a value for acc" in logged.text


def test_a_lone_text_is_one_answer_or_piece():
    assert Gap("It is in ", ("Rome")) == Gap("It is in ", ["Rome"]) == Gap("It is in ", ("Rome",))
    assert Sentence("Ice is cold.").pieces == ("Ice is cold.",)


class Descent(Editor):
    """One step of gradient descent on the last norm."""

    needs, restores = ("weights",), True

    @contextmanager
    def apply(self, model, edit):
        weights, (fact,) = model.weights, edit.facts
        gain = weights.module.transformer.ln_f.weight
        (loss,), before = weights.losses([weights.answer_row(fact.prompt, fact.answer)]), gain.data
        gain.data = before - torch.autograd.grad(loss, gain)[0]
        yield EditedModel(model)
        if self.restores:
            gain.data = before


def test_a_user_s_editor_has_gradients_and_no_dropout_and_must_restore_the_weights():
    lm, change = (
        tiny.lm("gpt2", config={"resid_pdrop": 0.5}),
        {"prompt": "A", "old": "b", "new": "c"},
    )

    def score(editor):
        with lm_eval_kprobe.edit(lm, change, editor=editor) as edited:
            return edited.score_answers([Gap("A ", ("c",))])[0].totals[0]

    expected = score(Descent)
    lm.model.train()
    with torch.no_grad():
        assert score(Descent) == expected > score("none")
    with pytest.raises(KprobeError, match="left the weights changed"):
        score(type("Lasting", (Descent,), {"restores": False}))
    with pytest.raises(KprobeError, match="must be a @contextmanager"):
        score(type("Bare", (Descent,), {"apply": Descent.apply.__wrapped__}))
