"""A suite is one YAML, which a user can write."""

import json
import math
from functools import partial
from unittest.mock import patch

import pytest
import tiny
import yaml
from harness_run import harness
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.tasks import TaskManager
from manual import run as run_command
from probing import pretrained
from results.stored_runs import kprobe
from support import ROOT

from lm_eval_kprobe import KprobeError, evaluate, load_model
from lm_eval_kprobe.harness.catalog import find_tasks, shipped_tasks
from lm_eval_kprobe.results.store import read_run
from lm_eval_kprobe.stats.suite import shipped_suite_of

FACTS, DUAL = "kprobex_mini_facts", "kprobex_mini_dual"
OWN_TASK = "task: own\nclass: !function lm_eval_kprobe.ProbeTask\nprobe: dual\nsetup: {data: mini}"
SUITE = {
    "families": {"recall": [FACTS], "sense": {f"{DUAL}/acc": 3, f"{DUAL}/acc_dual": 1}},
    "weights": {"recall": 3},
    "tolerances": {FACTS: 0.17, DUAL: 0.35},
}


def write_suite(folder, tasks=(FACTS, DUAL), name="mine", **changes):
    group = {"group": name, "task": list(tasks), "metadata": {"suite": SUITE | changes}}
    (file := folder / f"{name}.yaml").write_text(yaml.safe_dump(group, sort_keys=False))
    return file


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return write_suite(tmp_path_factory.mktemp("suite"))


@pytest.fixture(scope="module")
def model():
    return pretrained("distilbert/distilgpt2")


@pytest.fixture(scope="module")
def results(suite, model):
    return evaluate(model, suite)


@pytest.mark.slow
def test_evaluate_gives_the_families_and_their_weighted_mean(results):
    recall = results[FACTS].metrics["skill"].value
    original, changed = (2 * results[DUAL].metrics[m].value - 1 for m in ("acc", "acc_dual"))
    sense = (3 * max(0, original) + max(0, changed)) / 4
    assert min(recall, sense) > 0
    families = {name: mean.value for name, mean in results.families.items()}
    assert families == pytest.approx({"recall": recall, "sense": sense})
    assert results.index.value == pytest.approx((3 * recall + sense) / 4)
    assert f"index {results.index.value:.3f}" in " ".join(repr(results).split())


@pytest.mark.slow
def test_lm_eval_and_the_report_give_the_same_index(suite, results, tmp_path):
    model = "--model_args pretrained=distilbert/distilgpt2 --device cpu"
    table = run_command(f"lm_eval {model} --tasks {suite} --output_path {tmp_path} --log_samples")
    assert "- recall" in table
    run = read_run(tmp_path)
    assert run.suites == results.as_run("").suites
    rows = json.loads(run.file.read_text())["groups"]
    assert rows["mine"]["skill,none"] == pytest.approx(results.index.value)
    assert rows["mine"]["skill_stderr,none"] == pytest.approx(results.index.stderr)
    assert rows["mine::sense"]["skill,none"] == pytest.approx(results.families["sense"].value)
    (row,) = kprobe("report", tmp_path, "--format", "json").json["boards"][0]["rows"]
    assert row["index"]["value"] == pytest.approx(results.index.value)
    assert list(row["families"]) == ["recall", "sense"]


def test_check_takes_its_tolerances_from_the_suite(suite, tiny_checkpoints):
    model = tiny_checkpoints["causal"]
    checked = kprobe("check", model, model, "--tasks", suite, "--format", "json").json
    tolerances = {
        task["task"]: finding["rule"]["tolerance"]
        for task in checked["tasks"]
        for finding in task["metrics"]
        if finding["headline"]
    }
    assert tolerances == SUITE["tolerances"]


def test_a_suite_may_list_a_task_that_lies_beside_it(tmp_path, tiny_checkpoints):
    (tmp_path / "own.yaml").write_text(OWN_TASK)
    file = write_suite(tmp_path, ["own"], families={"all": ["own"]}, weights={}, tolerances={})
    model = load_model(tiny_checkpoints["causal"])
    index = harness(model, ["mine"], also=[tmp_path])["groups"]["mine"]["skill_stderr,none"]
    assert evaluate(model, file).index.stderr == pytest.approx(index)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"families": {"recall": ["kprobex_mini_fact"]}}, f"Did you mean '{FACTS}'"),
        ({"families": {"recall": []}}, "families.recall"),
        ({"families": {"recall": {FACTS: -1}}}, "greater than 0"),
        ({"weights": {"recal": 2}}, "Did you mean 'recall'"),
        ({"tolerances": {FACTS: 3}}, "less than 1"),
        ({"tolerances": {"kprobe_bear": 0.1}}, "not among its tasks"),
        ({"tolerance": {}}, "tolerance"),
        ({"tasks": [FACTS, DUAL, "kprobe_cats"]}, "the tag kprobe_cats"),
        ({"families": {"recall": [f"{FACTS}/ac"]}}, f"Did you mean '{FACTS}/acc'"),
        ({"families": {"recall": [f"{FACTS}/logp"]}}, "no chance level"),
        ({"families": {"index": [FACTS]}, "weights": {}}, "another name"),
    ],
)
def test_a_mistake_in_a_suite_is_named_before_the_model_is_loaded(tmp_path, changes, message):
    with pytest.raises(KprobeError, match=message):
        evaluate("no such model", write_suite(tmp_path, **changes))


def test_a_task_belongs_to_one_suite_of_a_run(suite, tmp_path):
    assert {task.suite.name for task in find_tasks([FACTS, suite, DUAL], {})} == {"mine"}
    with pytest.raises(KprobeError, match="mine and other share a task"):
        find_tasks([suite, write_suite(tmp_path, name="other")], {})


def test_the_papers_suite_is_all_that_its_glob_matches():
    tasks = [task for task in shipped_tasks() if task.startswith("kprobe_")]
    assert sorted(shipped_suite_of("kprobe_bear").tasks) == sorted(tasks)


def test_the_docs_show_a_suite_that_can_be_read():
    example = ROOT / "examples" / "suite.yaml"
    assert example.read_text() in (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    assert find_tasks([example], {})[0].suite.index[FACTS] == pytest.approx(2 / 3)


def test_there_is_no_index_where_a_task_s_skill_is_undefined(suite):
    # Two facts of two relations have no answers that could be shuffled among them.
    table = harness(tiny.lm("gpt2"), ["mine"], also=[suite.parent], limit=2)
    assert math.isnan(table["groups"]["mine"]["skill,none"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    tolerances:", "  tolerances:", "`tolerances` in the wrong place"),
        ("    tolerances:", "tolerances:", "`tolerances` in the wrong place"),
        ("  suite:", "  suit:", "indented under `suite`"),
        ("task:", "tasks:", "a list of tasks as `task`"),
        ("group: my-suite\n", "", "its name as `group`"),
        ("my-suite", "kprobe", "Choose a name"),
        ("my-suite", "kprobe_mine", "Choose a name"),
        ("kprobex_mini_dual]", "kprobex_mini_dual, {task: kprobe_bear, options: {}}]", "by name"),
        ("kprobex_mini_dual]", "kprobex_mini_dual, misnamed]", "calls its task 'other'"),
    ],
)
def test_a_part_that_is_misplaced_or_misnamed_is_never_ignored(tmp_path, old, new, message):
    (tmp_path / "misnamed.yaml").write_text("task: other\nprobe: dual")
    example = (ROOT / "examples" / "suite.yaml").read_text()
    (file := tmp_path / "suite.yaml").write_text(example.replace(old, new))
    with pytest.raises(KprobeError, match=message):
        find_tasks([file], {})


def test_lm_eval_checks_a_suite_and_finds_the_tasks_beside_it(tmp_path):
    def tasks_of(file):
        config = EvaluatorConfig(tasks=[str(file)])
        with patch("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False)):
            return config.process_tasks().load(config.tasks)["tasks"]

    (tmp_path / "own.yaml").write_text(OWN_TASK)
    file = write_suite(tmp_path, ["own"], families={"all": "own"}, weights={}, tolerances={})
    assert tasks_of(file)["own"].definition.suite.index == {"own": 1}
    with pytest.raises(KprobeError, match="no shipped task"):
        tasks_of(write_suite(tmp_path, [FACTS, DUAL, "onw"]))
