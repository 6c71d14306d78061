"""`kprobe run`, its summary, and the known models that it shows."""

import json
from dataclasses import replace

import pytest
import tiny
import yaml
from probing import load_task
from results.stored_runs import kprobe
from support import ROOT

from lm_eval_kprobe import Results, evaluate
from lm_eval_kprobe.cli.run import _for_terminal
from lm_eval_kprobe.data.sources import sources, warn_of_restricted_licences
from lm_eval_kprobe.harness.adapters import runner_for
from lm_eval_kprobe.harness.catalog import find_tasks, shipped_tasks
from lm_eval_kprobe.probes.sentences import Dual
from lm_eval_kprobe.results import reference
from lm_eval_kprobe.results.matching import matching
from lm_eval_kprobe.results.store import read_run
from lm_eval_kprobe.results.summary import summarise_run
from lm_eval_kprobe.running.plan import LoadedTask
from lm_eval_kprobe.stats.metrics import Estimate

FACTS, DUAL = "kprobex_mini_facts", "kprobex_mini_dual"
SUITE = f"""
group: mine
task: [{FACTS}, {DUAL}]
metadata: {{suite: {{families: {{facts: [{FACTS}], robustness: [{DUAL}]}}}}}}
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KPROBE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    (file := tmp_path_factory.mktemp("suite") / "mine.yaml").write_text(SUITE)
    return file


@pytest.fixture(scope="module")
def results(suite, tiny_checkpoints):
    return evaluate(tiny_checkpoints["causal"], suite)


@pytest.fixture
def board(results, monkeypatch):
    """Three known models that were asked as `results` was, one of them below any skill."""
    (suite,) = results.as_run("").suites

    def known(name, value):
        score = Estimate(value, 0.01, 100)
        return reference.ReferenceModel(
            name=name,
            parameters=1,
            index=score,
            families=dict.fromkeys(suite.families, score),
            tasks={task: {"skill": score} for task in results},
        )

    made = reference.ReferenceBoard(
        signatures={task: result.record.signature for task, result in results.items()},
        index=suite.index,
        families=suite.families,
        models=[known("lab/best", 0.95), known("lab/poor", -0.1), known("lab/good", 0.9)],
    )
    monkeypatch.setattr(reference, "reference_board", lambda: made)


def test_the_command_gives_and_keeps_what_evaluate_gives(
    suite, results, tiny_checkpoints, board, tmp_path
):
    arguments = ("run", tiny_checkpoints["causal"], "--tasks", suite)
    found = kprobe(*arguments, "--format", "json", "--output", tmp_path / "run").json
    assert found["index"]["value"] == pytest.approx(results.index.value)
    assert found["index"]["low"] <= found["index"]["value"] < found["index"]["high"]
    for name, family in results.families.items():
        assert found["families"][name]["stderr"] == pytest.approx(family.stderr)
    assert read_run(tmp_path / "run").suites[0].name == "mine"
    shown = kprobe(*arguments)
    (row,) = (line for line in shown.out.splitlines() if line.startswith("Index"))
    assert row.split()[-4:] == ["poor", "(-0.10)", "good", "(0.90)"]
    assert "Scoring" in shown.err
    assert "item/s" not in shown.err


def test_a_run_that_was_stopped_goes_on_where_it_stopped(tiny_checkpoints, monkeypatch):
    score, asked = Dual.score, []

    def score_until_stopped(probe, model, items, fit):
        if len(asked) == 5 and stops:
            raise KeyboardInterrupt
        asked.extend(item.id for item in items)
        return score(probe, model, items, fit)

    monkeypatch.setattr(Dual, "score", score_until_stopped)
    monkeypatch.setattr(Dual, "tokens_per_item", 1024)  # so that a batch has four items
    arguments = ("run", tiny_checkpoints["causal"], "--tasks", DUAL)
    stops = True
    assert kprobe(*arguments).code != 0
    stops = False
    assert kprobe(*arguments).code == 0
    assert len(asked) == len(set(asked)) == 16


def test_the_shares_of_the_progress_sum_to_one():
    plans = [load_task(task).plan(limit=8) for task in ("kprobex_mini_lama", DUAL)]
    runner_for(tiny.lm("gpt2")).run(plans, (shares := []).append)
    assert sum(shares) == pytest.approx(1)
    assert len(shares) > 2


def changed(results, task, **fields):
    record = results[task].record.model_copy(update=fields)
    return Results({**results, task: replace(results[task], record=record)}.values())


def test_known_models_are_shown_only_where_they_were_asked_alike(results, board):
    signature = results[DUAL].record.signature.model_copy(update={"items": "others"})
    summary = summarise_run(changed(results, DUAL, signature=signature))
    assert summary.families["facts"].above.model == "lab/good"
    assert (summary.index.above, summary.families["robustness"].above) == (None, None)
    assert f"left out where options changed {DUAL}" in _for_terminal(summary)


def test_an_index_with_other_weights_has_no_known_models(results, board):
    suite = results[DUAL].record.suite.model_copy(update={"index": {FACTS: 0.9, DUAL: 0.1}})
    summary = summarise_run(changed(changed(results, DUAL, suite=suite), FACTS, suite=suite))
    assert summary.index.above is None
    assert summary.families["facts"].above.model == "lab/good"


def test_published_values_are_marked_as_published(results, board, monkeypatch):
    monkeypatch.setattr(reference, "_TASK_WITH_PUBLISHED_SCORES", FACTS)
    metrics = results[FACTS].metrics | {"acc": Estimate(0.63, 0.02, 300, (0, 1))}
    shown = _for_terminal(summarise_run(Results([replace(results[FACTS], metrics=metrics)])))
    assert "published values, Llama-2-7B (0.62) is the next lower and Gemma-7B (0.64)" in shown
    assert reference.PUBLISHED_CAVEAT in shown


def test_the_summary_of_many_tasks_is_short_and_says_what_it_leaves_out(results, board):
    alone = changed(results, DUAL, suite=None)[DUAL]
    many = Results([*results.values(), *(replace(alone, task=f"t\x1b{n}") for n in range(40))])
    shown = _for_terminal(summarise_run(many))
    assert len(shown.splitlines()) <= 25
    assert "32 more tasks" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tasks", "kprobe-cor"], "There is no task"),
        (["--tasks", DUAL, "--options", "{"], "not JSON"),
        (["--tasks", DUAL, "--output", __file__], "Cannot write"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_loaded(arguments, message):
    finished = kprobe("run", "no such model", *arguments)
    assert (finished.code, finished.out) == (2, "")
    assert message in finished.err


def test_kprobe_data_names_each_source_s_tasks_and_terms():
    listing = " ".join(kprobe("data").out.split())
    assert "CC BY-SA 4.0. It allows commercial use. Used by: kprobex_core_facts" in listing
    assert "CC BY-NC 4.0. It does NOT allow commercial use. Used by: kprobe_lama_*" in listing


def test_the_tasks_of_each_source_are_those_whose_signatures_name_it():
    signed = json.loads((ROOT / "tests/released/v2/signatures.json").read_text())
    for name, source in sources().items():
        for task in set(signed) & set(shipped_tasks()):
            # These runs had a file in place of the large downloads.
            replaced = signed[task]["options"].keys() & {"edits", "questions"}
            if not (replaced and name in ("counterfact", "knowedit", "squad")):
                uses = name in signed[task]["signature"]["inputs"]
                assert bool(matching(source.tasks, [task])) == uses, (name, task)


def test_a_run_says_once_which_of_its_sources_a_company_may_not_use(published, logged):
    options = {"relations": ["P30"], "test_facts": 2, "train_facts": 1}
    evaluate(tiny.lm("gpt2"), ["kprobe_lama_manual", "kprobe_lama_mined"], options=options)
    (said,) = (message for message in logged.messages if "commercial" in message)
    assert "not be used commercially (trex, lama) and sources that state no licence (lpaqa)" in said
    logged.clear()
    warn_of_restricted_licences({"bear", "cats", "mini", "template"})
    assert not logged.messages


def test_the_caveat_on_published_values_gives_the_gap_that_the_board_has():
    published = yaml.safe_load((reference.BOARD_FILE.parent / "bear_leaderboard.yaml").read_text())
    gaps = [
        model.tasks["kprobex_core_facts"]["acc"].value - published[name]
        for model in reference.reference_board().models
        if (name := model.name.rpartition("/")[2]) in published
    ]
    assert len(gaps) == 2
    assert f"about {sum(gaps) / 2:.2f} for the two" in reference.PUBLISHED_CAVEAT


def test_the_shipped_board_was_asked_what_the_core_suite_asks_today(published):
    tasks, board = find_tasks(["kprobe-core"], {}), reference.reference_board()
    assert board.signatures == {task.name: LoadedTask(task).plan().signature() for task in tasks}
    assert (board.index, board.families) == (tasks[0].suite.index, tasks[0].suite.families)
