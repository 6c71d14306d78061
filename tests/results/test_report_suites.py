"""The report on a user's own suite, and on runs of several suites."""

import csv
import io
import re
from dataclasses import replace

import pytest
from stored_runs import ACC, facts, kprobe, unpadded, write_run

from lm_eval_kprobe import evaluate
from lm_eval_kprobe.stats.metrics import Metric, with_skill
from lm_eval_kprobe.stats.suite import Suite

KEPT = Metric("kept", columns=("forgotten",), range=(0, 1), chance=0.0)
METRICS = with_skill([replace(ACC, chance=0.5), KEPT])
FAMILIES = {"our products": ["t"], "law.eu": ["u", "u/kept"]}


def suite(name="ours", tasks="tu", families=FAMILIES, **weights):
    given = {"families": families, "weights": weights}
    return Suite.from_yaml({"group": name, "task": list(tasks), "metadata": {"suite": given}})


def run(folder, of, right=90):
    tasks = {"t": facts(right, 100), "u": facts(70, 100, forgotten=20)}
    return write_run(folder, tasks, metrics=METRICS, suite=of)


def test_a_suite_with_its_own_families_has_them_and_its_index_in_every_format(tmp_path):
    folder = run(tmp_path / "m", suite(**{"our products": 3}))
    found = kprobe("report", folder, "--format", "json").json
    (row,) = found["boards"][0]["rows"]
    families = {name: score["value"] for name, score in row["families"].items()}
    assert families == pytest.approx({"our products": 0.8, "law.eu": 0.3})
    assert (found["suite"]["name"], row["index"]["value"]) == ("ours", pytest.approx(0.675))

    (cells,) = csv.DictReader(io.StringIO(kprobe("report", folder, "--format", "csv").out))
    names = ("index.value", "family.law.eu.value", "facts.value")
    assert [cells[name] for name in names] == ["0.675", "0.3", ""]
    text = unpadded(kprobe("report", folder, "--format", "markdown").out)
    assert ("| index | our products | law.eu |" in text, "| 0.675 (" in text) == (True, True)
    kprobe("report", folder, run(tmp_path / "n", suite(), 50), "--output", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert [part for part in ("Our products", "Law.eu", "<b>0.675</b>") if part not in page] == []


def test_a_task_that_counts_by_one_metric_alone_is_shown_under_its_family(tmp_path):
    folder = run(tmp_path / "m", suite(families={"products": ["t"], "law": ["u/kept"]}))
    kprobe("report", folder, "--output", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert re.findall(r'id="family-(\w*)"', page) == ["products", "law"]


def test_of_several_suites_one_is_shown_and_a_note_says_how_to_get_the_other(tmp_path):
    other = suite("other", "v", {"geography": ["v"]})
    folders = [run(tmp_path / name, suite()) for name in "ab"]
    folders.append(write_run(tmp_path / "c", {"v": facts(9, 10)}, kind="masked", suite=other))
    found = kprobe("report", *folders, "--format", "json").json
    assert found["suite"]["name"] == "ours"
    assert "For the index of the suite other, add --tasks other." in found["notes"]
    found = kprobe("report", folders[2], "--format", "json", "--tasks", "other").json
    assert (found["suite"]["name"], list(found["headlines"])) == ("other", ["v"])


def test_two_definitions_of_one_suite_are_scored_by_one_and_noted(tmp_path):
    folders = run(tmp_path / "a", suite()), run(tmp_path / "b", suite(**{"law.eu": 9}))
    found = kprobe("report", *folders, "--format", "json").json
    assert [row["index"]["value"] for row in found["boards"][0]["rows"]] == pytest.approx(
        [0.55] * 2
    )
    assert found["notes"][0].startswith("b was run with another definition of the suite ours.")


def test_the_command_names_the_file_of_a_user_s_suite(tmp_path):
    source = {"backend": "hf", "arguments": {"pretrained": "m"}}
    tasks = {"t": facts(9, 10), "u": facts(9, 10)}
    folder = write_run(tmp_path, tasks, metrics=METRICS, suite=suite(), source=source)
    (found,) = kprobe("report", folder, "--format", "json").json["runs"]
    assert "--tasks ours.yaml --output_path" in found["commands"][0]
    assert "in the folder that holds your own" in found["note"]


@pytest.mark.usefixtures("published")
def test_a_real_run_of_the_core_suite_is_reported_in_every_format(tiny_checkpoints, tmp_path):
    file = evaluate(tiny_checkpoints["causal"], "kprobe-core", limit=2).save(tmp_path / "run")
    for name in ("html", "markdown", "json", "card"):
        finished = kprobe("report", file, "--format", name, "--output", tmp_path / name)
        assert finished.code == 0, finished.err
        assert "--tasks kprobe-core --limit 2 " in (tmp_path / name).read_text()
