"""`v1` holds files that the first release wrote for distilgpt2, less the machine's details.

They stand for what users keep. Never write them again: add a folder for a new release.
"""

import json
from functools import cache
from pathlib import Path

import pytest
import tiny
from harness_run import harness
from probing import load_task, pretrained
from results.stored_runs import kprobe
from support import ROOT

import lm_eval_kprobe
from lm_eval_kprobe.data import lama
from lm_eval_kprobe.editors import ike
from lm_eval_kprobe.results.format import Signature
from lm_eval_kprobe.results.migration import canonical_signature

V1 = Path(__file__).parent / "v1"
MODEL = "distilbert/distilgpt2"


def stored(run):
    return json.loads(next((V1 / run).glob("results_*.json")).read_text())


def assert_holds(new, old, place="", tolerance=1e-4):
    """Every field that was there still is, with its value. New fields and metrics may be too."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value, f"{place}.{key}", tolerance)
    elif isinstance(old, list):
        if old and isinstance(old[0], dict) and "metric" in old[0]:
            new = [entry for entry in new if entry["metric"] in {e["metric"] for e in old}]
        for new_entry, old_entry in zip(new, old, strict=True):
            assert_holds(new_entry, old_entry, place, tolerance)
    else:
        assert new == (pytest.approx(old, abs=tolerance) if isinstance(old, float) else old), place


def assert_repeats(run, results, folder):
    """The new run has the old one's signatures, values and fits, and compares with it."""
    old = stored(run)
    assert results.keys() == old["results"].keys()
    for task, result in results.items():
        record, row = old["configs"][task]["metadata"]["kprobe"], old["results"][task]
        new = result.record.model_dump(mode="json")
        assert (new["signature"], new["counts"]) == (record["signature"], record["counts"])
        assert_holds(new["fits"], record["fits"], task, tolerance=0.01)
        for name in (metric["name"] for metric in record["metrics"]):
            found = result.metrics[name]
            expected = row[f"{name},none"], row[f"{name}_stderr,none"]
            assert (found.value, found.stderr) == pytest.approx(expected, rel=1e-3, abs=1e-4)
    results.save(folder)
    for runs in [(V1 / run, folder), (folder, V1 / run)]:
        compared = kprobe("compare", *runs, "--format", "json").json
        assert [(t["changes"]["lost"], t["changes"]["gained"]) for t in compared["tasks"]] == [
            (0, 0)
        ] * len(results)
    assert kprobe("report", V1 / run, folder, "-o", folder / "report.html").code == 0


@pytest.mark.slow
def test_a_task_yaml_with_its_prompt_set_and_fit_gives_what_it_gave(tmp_path, monkeypatch):
    monkeypatch.chdir(V1)
    options = {"fit": "fit.json"}
    results = lm_eval_kprobe.evaluate(pretrained(MODEL), ["companies.yaml"], options=options)
    assert_repeats("companies", results, tmp_path)
    through_harness = harness(pretrained(MODEL), ["companies"], options, also=[V1])
    assert_holds(through_harness["results"], stored("companies")["results"])


@pytest.mark.slow
def test_every_task_has_the_signature_metrics_and_options_that_it_had(published, monkeypatch):
    monkeypatch.chdir(ROOT / "lm_eval_kprobe" / "data" / "mini")
    read_facts, facts = lama._read_facts, {}

    def read_once(file, relation):  # ten of the tasks share T-REx's files
        if (key := (file.sha256, relation)) not in facts:
            facts[key] = read_facts(file, relation)
        return facts[key]

    monkeypatch.setattr(lama, "_read_facts", read_once)
    monkeypatch.setattr(ike, "cached", lambda *_: None)  # a signature needs no embeddings

    @cache
    def loaded(task, options):
        found = load_task(task, **json.loads(options))
        metrics = {metric.name for metric in found.probe.metrics}
        return found.plan().signature(), metrics, set(found.probe.options_type.model_fields)

    for release in ("v1", "v2"):
        for name, old in json.loads((V1.parent / release / "signatures.json").read_text()).items():
            signature, metrics, options = loaded(name.split()[0], json.dumps(old["options"]))
            assert signature == canonical_signature(Signature(**old["signature"])), name
            if old["options"].keys() <= {"edits"}:
                assert signature.model_dump(mode="json") == old["signature"], name
            assert metrics >= set(old.get("metrics", ())), name
            assert options >= set(old.get("takes", ())), name


def test_the_policy_and_the_json_of_compare_keep_their_meaning():
    arguments = (V1 / "mini", V1 / "mini", "--policy", V1 / "policy.toml", "--format", "json")
    new, old = kprobe("compare", *arguments).json, json.loads((V1 / "compare.json").read_text())
    assert new.keys() >= old.keys()
    for task in old["tasks"]:
        for finding in task["metrics"]:
            # These depend on which metrics are gated, and on corrections since.
            for key in ("low", "high", "p_holm", "detectable_drop", "verdict", "reason"):
                assert key in new["tasks"][0]["metrics"][0]
                del finding[key]
    assert_holds(new["tasks"], old["tasks"])


def test_the_json_of_report_keeps_its_fields():
    old = json.loads((V1 / "report.json").read_text())
    new = kprobe("report", V1 / "mini", "--format", "json").json
    assert_holds(new, {key: old[key] for key in ("headlines", "boards")})


@pytest.mark.slow
def test_triples_and_tune_write_the_fields_that_they_wrote(tmp_path):
    triples = ROOT / "examples" / "triples.csv"
    ranked = kprobe(
        "triples", triples, "--model", MODEL, "--sentences", "grammar", "--format", "json"
    )
    assert_holds(ranked.json, json.loads((V1 / "triples.json").read_text()), tolerance=0.002)
    small = tiny.save("gpt2", tmp_path / "small")
    steps = ("--steps", 2, "--batch-size", 2)
    kprobe("tune", "--model", small, "--triples", triples, *steps, "-o", tmp_path / "tuned")
    old, new = (
        json.loads((f / "kprobe_tuning.json").read_text()) for f in (V1, tmp_path / "tuned")
    )
    assert_holds(new, old | {"model": small, "losses": new["losses"]})


def test_the_released_names_are_still_public():
    released = {"KprobeError", "ProbeTask", "Result", "evaluate", "load_model", "register"}
    assert released <= set(lm_eval_kprobe.__all__) == set(dir(lm_eval_kprobe))
    assert all(getattr(lm_eval_kprobe, name) for name in lm_eval_kprobe.__all__)
