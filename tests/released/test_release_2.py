"""`v2` holds files that the second release wrote, less the machine's details.

They stand for what users keep. Never write them again: add a folder for a new release.
`untrained` and `trained` are a tiny model before and after the training that `callback` watched.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import tiny
from probing import pretrained
from public_names import public_names
from results.stored_runs import kprobe
from support import on_request
from test_released_files import MODEL, assert_holds
from test_released_files import assert_repeats as assert_repeats_release_1

from lm_eval_kprobe import evaluate, load_model
from lm_eval_kprobe.results.store import read_run
from lm_eval_kprobe.stats.metrics import estimate

V2 = Path(__file__).parent / "v2"
RUNS = sorted(str(file.parent.relative_to(V2)) for file in V2.rglob("results_*.json"))
TINY_TASKS = ["kprobex_mini_facts", "kprobex_mini_dual"]
IN_WORDS = {
    "kprobex_mini_generate": {},
    "kprobex_generate_dual": {"pairs": "pairs.tsv"},
    "kprobex_generate_ike": {
        "edits": "edits.jsonl",
        "test_cases": 3,
        "k": 2,
        "selection": "random",
        "order": "random",
    },
    "kprobex_squad1": {"questions": "questions.json"},
}
# Their stored `skill` is not held against a new run's. The one that is computed on reading is.
SKILL_FROM_SAMPLES = ("kprobex_mini_dual", "kprobex_mini_ike", "kprobex_counterfact_mend")


@pytest.fixture(autouse=True)
def _beside_the_files(monkeypatch):
    monkeypatch.chdir(V2)


def stored(name):
    return json.loads((V2 / name).read_text())


def assert_same_outcomes(new, old):
    """Each new outcome is the old one of its id, as that is read today."""
    by_id = {outcome.id: asdict(outcome) for outcome in old}
    assert new
    for outcome in new:
        found, expected = asdict(outcome), by_id[outcome.id]
        assert found["details"].keys() >= expected.pop("details").keys()
        assert_holds(found, expected, outcome.id, tolerance=0.01)


def assert_compares(run, results, folder):
    """The new run has the old one's signatures, and the commands take the two together."""
    old = read_run(V2 / run)
    assert {task: result.record.signature for task, result in results.items()} == {
        task: record.signature for task, record in old.tasks.items()
    }
    results.save(folder)
    assert kprobe("report", run, folder, "-o", folder / "report.html").code == 0
    compared = kprobe("compare", run, folder, "--format", "json").json
    assert {task["task"] for task in compared["tasks"]} == old.tasks.keys()
    return compared


def assert_repeats(run, results, folder):
    """The new run gives what is read from the old one's samples, and the numbers that it stored."""
    for task in assert_compares(run, results, folder)["tasks"]:
        assert (task["changes"]["lost"], task["changes"]["gained"]) == (0, 0)
    old = read_run(V2 / run)
    table = json.loads(old.file.read_text())["results"]
    for task, result in results.items():
        record, outcomes = old.tasks[task], old.outcomes(task)
        assert result.record.model.fingerprint == record.model.fingerprint
        assert result.record.counts == record.counts
        assert_same_outcomes(result.outcomes, outcomes)
        for metric in record.metrics:
            name, read = metric.name, estimate(metric, outcomes)
            expected = [(read.value, read.stderr)]
            if f"{name},none" in table[task] and not (
                name == "skill" and task in SKILL_FROM_SAMPLES
            ):
                row = table[task]
                expected.append(as_numbers(row[f"{name},none"], row[f"{name}_stderr,none"]))
            found = result.metrics[name].value, result.metrics[name].stderr
            for numbers in expected:
                assert found == pytest.approx(numbers, rel=1e-3, abs=1e-4, nan_ok=True), name


def as_numbers(*cells):
    return tuple(float("nan") if cell in (None, "N/A") else cell for cell in cells)


@pytest.mark.parametrize("run", RUNS)
def test_every_run_opens_whole(run):
    opened = read_run(V2 / run)
    configs = json.loads(opened.file.read_text())["configs"]
    assert opened.tasks.keys() == configs.keys()
    for task, config in configs.items():
        old, record = config["metadata"]["kprobe"], opened.tasks[task]
        assert len(opened.outcomes(task)) == old["tested"]
        assert {m.name for m in record.metrics} >= {m["name"] for m in old["metrics"]}
        kept = ("signature", "model", "training", "limit", "own_files", "fits", "kprobe_version")
        assert_holds(record.model_dump(mode="json"), {key: old[key] for key in kept})


@pytest.mark.slow
def test_whole_runs_of_the_mini_tasks_are_what_they_were_in_both_releases(tmp_path):
    results = evaluate(pretrained(MODEL), "kprobex_mini")
    assert_repeats("ranked", results, tmp_path / "second")
    assert_repeats_release_1("mini", results, tmp_path / "first")


def test_a_run_in_words_compares_with_another_model_s(tmp_path):
    options = {task: own | {"max_tokens": 2} for task, own in IN_WORDS.items()}
    results = evaluate(tiny.lm("gpt2"), list(IN_WORDS), limit=24, options=options)
    assert_compares("generated", results, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tasks", "limit"),
    [(["kprobex_mini_generate"], 2), on_request(list(IN_WORDS), 24)],
    ids=["two facts", "all"],
)
def test_stored_replies_are_read_with_the_verdicts_of_a_new_run(tasks, limit):
    lm, old = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), read_run(V2 / "generated")
    options = {task: IN_WORDS[task] | {"chat": True} for task in tasks}
    for task, result in evaluate(lm, tasks, limit=limit, options=options).items():
        replies = {outcome.id: outcome.details["replies"] for outcome in old.outcomes(task)}
        assert all(outcome.details["replies"] == replies[outcome.id] for outcome in result.outcomes)
        stored = {outcome.id: outcome for outcome in old.outcomes(task)}
        golds = {(outcome.group, outcome.gold) for outcome in stored.values()}
        for new in result.outcomes:
            was = stored[new.id]
            # Old samples count only the replies that were cut off in their first line.
            for counts in (new.counts, was.counts):
                counts.pop("cut_off", None)
                counts.pop("paraphrases_guessed", None)
            if new.answers.get("acc") and (new.group, new.prediction) not in golds:
                # They do not list the candidates, so one that is no item's answer stays unnamed.
                assert (new.values, new.counts) == (was.values, was.counts)
            else:
                assert_same_outcomes([new], [was])


def test_a_c2t_checkpoint_reads_as_it_did(tmp_path):
    results = evaluate(
        load_model("c2t", device="cpu"), ["kprobex_squad1"], options={"questions": "questions.json"}
    )
    assert_repeats("reading", results, tmp_path)


def test_a_mend_checkpoint_edits_as_it_did_without_training(published, tmp_path, logged):
    checkpoint = Path(shutil.copy("mend.pt", tmp_path))
    options = {
        "edits": "edits.jsonl",
        "test_cases": 4,
        "corpus": "corpus.txt",
        "corpus_tokens": 500,
        "layers": [0],
        "rank": 4,
        "learning_rate": 0.001,
        "training_steps": 10,
        "checkpoint": checkpoint,
    }
    results = evaluate("trained", ["kprobex_counterfact_mend"], options=options)
    assert_repeats("mend", results, tmp_path / "run")
    assert "Training MEND" not in logged.text
    assert checkpoint.read_bytes() == (V2 / "mend.pt").read_bytes()


def test_a_callback_s_last_run_is_that_of_the_trained_model(tmp_path):
    assert_repeats("callback/step-300", evaluate("trained", TINY_TASKS, limit=8), tmp_path)
    steps = ["callback/step-150", "callback/step-300"]
    assert [read_run(V2 / step).tasks[TINY_TASKS[0]].training.step for step in steps] == [150, 300]
    assert kprobe("report", *steps, "-o", tmp_path / "curves.html").code == 0


def assert_same_findings(new, old):
    """The JSON of `compare` or `check` has its fields, its verdict, and its paired numbers."""
    assert new.keys() >= old.keys()
    assert new["verdict"] == old["verdict"]
    for new_task, old_task in zip(new["tasks"], old["tasks"], strict=True):
        findings = {(f["metric"], f["relation"]): f for f in new_task["metrics"]}
        for finding in old_task.pop("metrics"):
            found = findings[finding["metric"], finding["relation"]]
            assert found.keys() >= finding.keys()
            kept = ["headline", "higher_is_better", "unit", "paired", "unpaired", "rule"]
            if finding["metric"] != "skill" or old_task["task"] not in SKILL_FROM_SAMPLES:
                kept += ["baseline", "candidate", "difference"]
            assert_holds(found, {key: finding[key] for key in kept}, tolerance=1e-3)
        assert_holds(new_task, old_task, old_task["task"])


def test_a_check_gives_what_it_gave_and_takes_its_old_run_as_the_baseline(tmp_path):
    flags = ("--tasks", ",".join(TINY_TASKS), "--format", "json")
    checked = kprobe("check", "trained", "untrained", *flags, "-o", tmp_path)
    assert checked.code == 1
    assert_same_findings(checked.json, stored("check.json"))
    for role in ("baseline", "candidate"):
        old, new = read_run(V2 / "check" / role), read_run(tmp_path / role)
        for task in TINY_TASKS:
            assert new.tasks[task].signature == old.tasks[task].signature
            assert_same_outcomes(new.outcomes(task), old.outcomes(task))
    assert kprobe("check", "check/baseline", "untrained", *flags).code == 1


def test_a_policy_with_every_key_keeps_its_meaning():
    compared = kprobe("compare", "ranked", "ranked", "--policy", "policy.toml", "--format", "json")
    assert_same_findings(compared.json, stored("compare.json"))


def test_the_json_of_report_keeps_its_fields():
    old, new = stored("report.json"), kprobe("report", "ranked", "--format", "json").json
    assert new.keys() >= old.keys()
    (new_row,), (old_row,) = (report["boards"][0]["rows"] for report in (new, old))
    assert new_row.keys() >= old_row.keys()
    del old_row["overall"]
    for task in old_row["scores"].keys() & SKILL_FROM_SAMPLES:
        assert new_row["skills"][task].keys() >= old_row["skills"].pop(task).keys()
        assert "chance" in new_row["scores"][task]
        del old_row["scores"][task]["chance"]
        del old_row["warnings"][task]  # that the old skill is not above chance
    assert_holds(new, {key: old[key] for key in ("headlines", "boards")})


def test_the_released_names_flags_and_parameters_are_still_public():
    today = public_names()
    for name, members in stored("public_names.json").items():
        assert set(members) - set(today[name]) == set(), name
