import csv
import io
import json
from dataclasses import replace

import pytest
from stored_runs import ACC, FORGOTTEN, facts, kprobe, unpadded, write_run

from lm_eval_kprobe.results.report.entries import read_report_data
from lm_eval_kprobe.results.report.mistakes import Mistakes
from lm_eval_kprobe.results.store import read_run


@pytest.fixture
def runs(tmp_path):
    """Write a run per model, from its number of right facts out of 200 in each task."""

    def write(models, **record):
        return [
            write_run(
                tmp_path / model,
                {f"t{number}": facts(right, 200) for number, right in enumerate(rights)},
                **record,
            )
            for model, rights in models.items()
        ]

    return write


def leaderboard(folders):
    return kprobe("report", *folders, "--format", "json").json


def places(board):
    return [(row["rank"], row["model"]) for row in board["rows"]]


def test_without_a_chance_level_models_are_ordered_by_mean_rank(runs):
    found = leaderboard(runs({"spiky": (200, 40, 40), "even": (60, 60, 60), "weak": (0, 0, 40)}))
    (board,) = found["boards"]
    assert found["format_version"] == 1
    assert places(board) == [(1, "even"), (2, "spiky"), (3, "weak")]
    assert [row["mean_rank"] for row in board["rows"]] == pytest.approx([4 / 3, 5.5 / 3, 8.5 / 3])


def test_a_rank_is_shared_only_by_models_of_which_no_two_can_be_told_apart(runs):
    (board,) = leaderboard(runs({"a": [100], "b": [96], "c": [92], "d": [92], "e": [20]}))["boards"]
    assert places(board) == [(1, "a"), (1, "b"), (3, "c"), (3, "d"), (5, "e")]


def test_masked_and_causal_models_are_ranked_apart(runs):
    found = leaderboard(runs({"bert": [150]}, kind="masked") + runs({"gpt": [50]}))
    ranks = {board["kind"]: places(board) for board in found["boards"]}
    assert ranks == {"causal": [(1, "gpt")], "masked": [(1, "bert")]}


def test_where_lower_is_better_the_lowest_leads(tmp_path):
    metrics = [replace(FORGOTTEN, headline=True)]
    folders = [
        write_run(tmp_path / name, {"t": facts(0, 50, forgotten=count)}, metrics=metrics)
        for name, count in (("high", 40), ("low", 5))
    ]
    assert places(leaderboard(folders)["boards"][0]) == [(1, "low"), (2, "high")]


def test_a_task_that_one_model_lacks_is_shown_but_not_ranked(runs):
    found = leaderboard(runs({"both": (50, 200), "one": [100]}))
    (board,) = found["boards"]
    assert (board["ranked_on"], places(board)) == (["t0"], [(1, "one"), (2, "both")])
    assert board["rows"][1]["scores"]["t1"]["value"] == pytest.approx(1)
    assert "not all of them have a value: t1." in found["notes"][0]


def test_runs_with_no_task_in_common_are_refused(tmp_path):
    folders = [write_run(tmp_path / task, {task: facts(5, 10)}) for task in "tu"]
    assert (
        "cannot be ranked: once u is among them"
        in kprobe("report", *folders, "--format", "csv").err
    )


def test_tasks_without_a_headline_metric_are_refused_as_such(tmp_path):
    folder = write_run(tmp_path, {"t": facts(5, 10)}, metrics=[FORGOTTEN])
    assert "for want of a headline metric in t." in kprobe("report", folder, "--format", "csv").err


def test_dropped_items_and_own_data_are_noted(tmp_path):
    tasks = {"t": facts(5, 10, unscored=[0])}
    folder = write_run(tmp_path / "m", tasks, own_files={"facts": "/data/mine.csv"})
    notes = ["t ran on mine.csv, in place of its own data.", "m was scored on 9 of 10 items of t."]
    assert leaderboard([folder])["notes"] == notes
    assert notes[1] in kprobe("report", folder, "--format", "csv").err


def test_runs_of_one_model_get_names_of_their_own(runs):
    folders = runs({"step1/m": [10], "step2/m": [100]})
    assert places(leaderboard(folders)["boards"][0]) == [(1, "m (step2)"), (2, "m (step1)")]
    assert "named twice" in kprobe("report", folders[0], folders[0].parent).err


def test_the_suffix_chooses_the_format_and_all_formats_agree(runs, tmp_path):
    folders = runs({"a": [100], "b": [50]})
    for suffix in ("csv", "json", "md"):
        assert kprobe("report", *folders, "--output", tmp_path / f"board.{suffix}").code == 0
    rows = json.loads((tmp_path / "board.json").read_text())["boards"][0]["rows"]
    value, low, high = (rows[1]["scores"]["t0"][part] for part in ("value", "low", "high"))
    assert low < value == pytest.approx(0.25)
    _, b = csv.DictReader(io.StringIO((tmp_path / "board.csv").read_text()))
    assert (b["model"], b["rank"], float(b["t0.acc.high"])) == ("b", "2", round(high, 6))
    assert list(b)[:7] == [
        "kind",
        "rank",
        "model",
        "mean_rank",
        *(f"t0.acc.{p}" for p in ("value", "low", "high")),
    ]
    for line in ("| 2 | b | 2.00 |", f"| 0.250 ({low:.3f} to {high:.3f}) |"):
        assert line in unpadded((tmp_path / "board.md").read_text())


@pytest.mark.parametrize("name", ["=cmd()", "+1", "-1", "@SUM(A1)"])
def test_a_model_s_name_is_no_formula_in_a_spreadsheet(runs, name):
    written = kprobe("report", *runs({"a": [100]}, model=name), "--format", "csv").out
    (row,) = csv.DictReader(io.StringIO(written))
    assert row["model"] == f"'{name}"


def test_errors_that_do_not_fit_are_dropped_evenly(tmp_path):
    folder = write_run(
        tmp_path / "m", {"large": facts(0, 900), "small": facts(7, 10)}, metrics=[ACC]
    )
    mistakes = Mistakes()
    read_report_data([read_run(folder)], ["*"], [mistakes.add])
    kept = mistakes.rows(["m"], room=5000)
    assert (len(mistakes), len(kept["small"])) == (903, 3)
    assert 4500 < len(json.dumps(kept, separators=(",", ":"))) < 5050
    assert [row[0] for row in kept["large"][:4]] == ["P0", "P1", "P0", "P1"]


def test_labels_rename_runs_by_model_or_by_folder(runs):
    folders = runs({"lr=1/a": [100], "b": [50]})
    labels = ["--label", f"{folders[0].parent}=Fast", "--label", "b=Slow one"]
    assert places(leaderboard([*folders, *labels])["boards"][0]) == [(1, "Fast"), (2, "Slow one")]
    for label, message in {
        "c=X": "of 0 runs",
        f"{folders[1].parent}=X": "of 2 runs",
        "b=a": "Two runs would be called 'a'",
        "X": "RUN=LABEL",
    }.items():
        assert message in kprobe("report", *folders, "--format", "csv", "--label", label).err


def test_raw_chat_and_generated_runs_have_boards_of_their_own(runs, tmp_path):
    words = write_run(tmp_path / "words", {"g": facts(9, 20)}, kind="generative")
    chat = runs({"chat/m": [150]}, options={"chat": True})
    found = leaderboard([words, *chat, *runs({"raw/m": [50]})])
    assert [(b["kind"], b["chat"], places(b)) for b in found["boards"]] == [
        ("causal", False, [(1, "m (raw)")]),
        ("causal", True, [(1, "m (chat)")]),
        ("generative", False, [(1, "words")]),
    ]
    assert found["notes"] == []
    other = runs({"k": [50]}, options={"k": 4})
    assert "options.k is" in kprobe("report", *chat, *other, "--format", "csv").err
