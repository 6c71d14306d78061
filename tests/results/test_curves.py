"""Checkpoints as curves in the report."""

import pytest
from stored_runs import HOSTILE, facts, write_run
from test_callback import train
from test_report_page import browser, open_report  # noqa: F401 (fixtures)

from lm_eval_kprobe.results.report.curves import round_ticks


@pytest.fixture
def report(open_report):  # noqa: F811
    return open_report


def checkpoints(folder, right_by_step, run="training"):
    return [
        write_run(folder / f"{step}", {"t": facts(right, 200)}, training={"run": run, "step": step})
        for step, right in right_by_step.items()
    ]


def test_a_training_with_the_callback_is_drawn_with_what_it_logged(report, tmp_path):
    _, logged = train(tmp_path, watched=True, eval_on_start=True, learning_rate=0.05)
    page = report(*(tmp_path / "runs").iterdir())
    curves = page.locator("#training .curve")
    assert curves.count() == 4
    logp = curves.filter(has_text="log-probability").last
    assert logp.locator(".line").is_visible()
    values = [logged[step]["eval_kprobex_mini_lama_logp"] for step in (0, 2, 4, 6)]
    assert logp.locator(".point title").all_text_contents() == [
        f"Step {step}: \N{MINUS SIGN}{-value:.3f}"
        for step, value in zip((0, 2, 4, 6), values, strict=True)
    ]
    drawn = [point.bounding_box() for point in logp.locator(".point").all()]
    assert [box["x"] for box in drawn] == sorted(box["x"] for box in drawn)
    assert sorted(range(4), key=lambda i: drawn[i]["y"]) == sorted(
        range(4), key=lambda i: -values[i]
    )


@pytest.mark.parametrize(
    ("right", "said"),
    [
        ([20, 60, 100, 98, 60, 40], "A loss began at step 1,600: 0.300, from 0.500 at step 400."),
        ([100, 95, 90, 85, 80, 75], "A loss began at step 400: 0.450, from 0.500 at step 0."),
        ([20, 60, 100, 97, 99, 96], "No significant loss."),
    ],
)
def test_the_step_where_a_significant_loss_began_is_marked(report, tmp_path, right, said):
    runs = checkpoints(tmp_path, dict(zip((0, 80, 400, 800, 1600, 10000), right, strict=True)))
    page = report(*runs[::-1])
    assert page.locator("#training .key").inner_text() == said
    assert page.locator("#training .loss").count() == said.count("began")


def test_trainings_are_kept_apart_and_the_trainer_s_folders_are_known(report, tmp_path):
    runs = checkpoints(tmp_path / "a", {1: 50, 2: 50}, run=HOSTILE[0])
    runs += checkpoints(tmp_path / "lone", {1: 50}, run="lone")
    runs += [
        write_run(tmp_path / f"{step}", {"t": facts(50, 200)}, model=f"out/checkpoint-{step}/")
        for step in (500, 1000)
    ]
    assert report(*runs).locator("#training h3").all_inner_texts() == [HOSTILE[0], "out"]


@pytest.mark.parametrize(
    ("low", "high", "ticks"),
    [(0, 1000, [0, 500, 1000]), (3, 4, [3, 4]), (7, 7, [7, 8]), (-9, -2, [-10, -8, -6, -4, -2])],
)
def test_ticks_are_round_and_cover_the_values(low, high, ticks):
    assert round_ticks(low, high, smallest=1) == ticks
