"""Ranks by the index and by mean skill."""

import csv
import io
from dataclasses import replace

import pytest
from stored_runs import ACC, COIN, facts, kprobe, suite_run, write_run

from lm_eval_kprobe.results.report.page import report_page
from lm_eval_kprobe.results.store import read_run
from lm_eval_kprobe.stats.metrics import with_skill


def board_of(*folders):
    (board,) = kprobe("report", *folders, "--format", "json").json["boards"]
    return board


def places(board):
    return [(row["rank"], row["model"]) for row in board["rows"]]


def test_ranks_follow_the_index_where_cats_and_the_dual_tests_would_outvote_it(tmp_path):
    runs = suite_run(tmp_path / "wide", 36, cats=26, dual=26), suite_run(tmp_path / "narrow", 28)
    board = board_of(*runs)
    wide, narrow = board["rows"]
    assert (board["ranked_by"], places(board)) == ("index", [(1, "wide"), (2, "narrow")])
    assert wide["mean_rank"] > narrow["mean_rank"]
    families = {name: score["value"] for name, score in wide["families"].items()}
    expected = {"facts": 0.8, "commonsense": 0.55, "robustness": 0.3, "editing": 0.8}
    assert families == pytest.approx(expected)
    assert wide["index"] == wide["overall"]
    assert wide["index"]["low"] < wide["index"]["value"] == pytest.approx(0.6125)
    assert (board["leaders"]["facts"], board["leaders"]["robustness"]) == (["wide"], ["narrow"])
    first, _ = csv.DictReader(io.StringIO(kprobe("report", *runs, "--format", "csv").out))
    cells = [first[name] for name in ("index.value", "facts.value", "kprobe_bear.acc.chance")]
    assert cells == ["0.6125", "0.8", "0.5"]


def test_where_a_run_lacks_the_index_ranks_follow_the_mean_floored_skill(tmp_path):
    lacking = suite_run(tmp_path / "lacking", 32, dual=0, without=["kprobe_bear"])
    board = board_of(lacking, suite_run(tmp_path / "whole", 24))
    first, second = board["rows"]
    assert (board["ranked_by"], len(board["overall_on"])) == ("mean_skill", 21)
    assert (first["model"], first["index"], "facts" in first["families"]) == (
        "lacking",
        None,
        False,
    )
    assert first["overall"]["value"] == pytest.approx(0.6 * 17 / 21)
    assert second["index"]["value"] == pytest.approx(0.2)


def test_a_family_that_a_run_lacks_is_won_by_nobody_against_it(tmp_path):
    runs = [
        suite_run(tmp_path / "lacking", 40, without=["kprobe_bear", "kprobe_templama"]),
        suite_run(tmp_path / "half", 24, without=["kprobe_bear"]),
        suite_run(tmp_path / "whole", 36),
    ]
    page = report_page([read_run(run) for run in runs], ["*"])
    assert "Only whole has a skill in all of its tasks." in page
    assert "<b>whole</b> is best of the models that have it." in page
    assert "<b>lacking</b> is best." in page
    assert (page.count(">incomplete<"), page.count(">not run<")) == (3, 0)


def test_models_that_are_all_far_below_chance_can_be_plotted_against_size(tmp_path):
    runs = [read_run(suite_run(tmp_path / str(right), right)) for right in (2, 4)]
    page = report_page(runs, ["*"])
    assert "No model here is clearly above chance." in page
    assert page.count('<g class="point"') == 2


def test_items_that_chance_leaves_out_are_counted(tmp_path):
    outcomes = [*facts(6, 8), replace(facts(9, 9)[-1], group="alone")]
    metrics = with_skill([replace(ACC, chance="blind")])
    page = report_page([read_run(write_run(tmp_path, {"t": outcomes}, metrics=metrics))], ["*"])
    assert "In t, chance and skill count 8 of 9 items." in page
    assert "Chance and skill count only the 8 of 9 items" in page


def answering(folder, right, logp, chance, total, tokenizer):
    outcomes = [replace(o, values=o.values | {"logp": logp}) for o in facts(right, total)]
    metrics = with_skill([replace(ACC, chance=chance), *COIN[1:]])
    return write_run(folder, {"t": outcomes}, metrics=metrics, settings={"tokenizer": tokenizer})


@pytest.mark.parametrize("total", [100, 5000])
@pytest.mark.parametrize(("chance", "noise", "trained"), [(0.5, 0.52, 0.28), (0.25, 0.27, 0.1)])
def test_an_untrained_model_never_ranks_above_one_below_chance(
    tmp_path, total, chance, noise, trained
):
    real = answering(tmp_path / "trained", round(trained * total), -3.0, chance, total, "a")
    same, other = (
        answering(
            tmp_path / tokenizer / "noise", round(noise * total), -11, chance, total, tokenizer
        )
        for tokenizer in "ab"
    )
    assert places(board_of(same, real)) == [(1, "trained"), (2, "noise")]
    # With another tokenizer, `logp` says nothing, and both are simply at chance.
    rows = board_of(other, real)["rows"]
    assert [(row["rank"], row["above_chance"]) for row in rows] == [(1, False)] * 2


def test_luck_in_many_tasks_is_not_above_chance_and_comes_after_one_real_skill(tmp_path):
    luck = suite_run(tmp_path / "lucky", 18, dual=24, cats=23)
    board = board_of(luck, suite_run(tmp_path / "real", 10, bear=40))
    real, lucky = board["rows"]
    assert (real["model"], real["above_chance"], lucky["above_chance"]) == ("real", True, False)
    assert lucky["index"]["value"] > real["index"]["value"]
