"""`run_v1` is what lm_eval wrote for distilgpt2 on kprobex_mini, less the machine's details.

It stands for the files that users keep. Do not regenerate it: add a folder for a new version.
"""

import json
import math
import shutil

import pytest
from stored_runs import REAL_RUN, kprobe
from support import ROOT

from lm_eval_kprobe.results.compare.policy import read_policy
from lm_eval_kprobe.results.store import read_run


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(REAL_RUN, tmp_path / "runs" / "model")


def results_of(folder):
    (file,) = folder.glob("results_*.json")
    return file


def samples_of(folder):
    (file,) = folder.glob("samples_kprobex_mini_lama_*.jsonl")
    return file


def edit(file, change):
    file.write_bytes(change(file.read_bytes()))


def test_every_metric_is_recomputed_to_what_the_harness_reported():
    reported = json.loads(results_of(REAL_RUN).read_text())["results"]
    compared = kprobe("compare", REAL_RUN, REAL_RUN, "--format", "json")
    assert compared.code == 3
    assert [task["task"] for task in compared.json["tasks"]] == sorted(reported)
    for task in compared.json["tasks"]:
        values = {f"{found['metric']},none": found["baseline"] for found in task["metrics"]}
        for name, expected in reported[task["task"]].items():
            if name.endswith(",none") and "_stderr" not in name:
                value = math.nan if values[name] is None else values[name]
                assert value == pytest.approx(expected, nan_ok=True)


def test_a_small_real_run_cannot_meet_a_tolerance():
    compared = kprobe("compare", REAL_RUN, REAL_RUN, "--tolerance", 0.05)
    assert compared.code == 3
    assert "0 failed, 4 inconclusive, 1 passed" in compared.out  # the four headlines, and a logp
    assert "Only some items were tested" in compared.out


def test_the_documented_policy_is_valid(tmp_path):
    page = (ROOT / "docs" / "verdicts.md").read_text(encoding="utf-8")
    (policy := tmp_path / "policy.toml").write_text(page.split("```toml")[1].split("```")[0])
    assert read_policy(policy).tasks["kprobe_lama_manual"]["acc"].floor == 0.25


def test_the_fields_of_the_json_output_are_documented():
    page = (ROOT / "docs" / "verdicts.md").read_text(encoding="utf-8")
    found = kprobe("compare", REAL_RUN, REAL_RUN, "--format", "json").json
    task = found["tasks"][0]
    fields = [*found, *found["baseline"], *task, *task["metrics"][0], *task["changes"]]
    assert [field for field in fields if f"`{field}`" not in page.split("## JSON")[1]] == []


def test_a_run_is_named_by_its_file_or_any_folder_above(run):
    assert read_run(run.parent) == read_run(run) == read_run(results_of(run))


def test_an_output_path_that_ended_in_json_is_found(run):
    file = results_of(run)
    file.rename(file.with_name(file.name.replace("results", "my_model")))
    assert kprobe("compare", REAL_RUN, run).code == 3


def test_other_tasks_of_the_harness_do_no_harm(run):
    results = json.loads(results_of(run).read_text())
    other = {"output_type": "multiple_choice", "metadata": {"kprobe": {"k": 4}}}
    results["configs"] |= {"hellaswag": other, "bare": {}}
    results["results"]["hellaswag"] = {"acc,none": math.nan}
    results_of(run).write_text(json.dumps(results))
    assert read_run(run).tasks == read_run(REAL_RUN).tasks


def newer(content):
    return content.replace(b'"format_version": 1', b'"format_version": 99')


DAMAGE = {
    "cut results": (results_of, lambda b: b[: len(b) // 2], "cut or altered"),
    "empty results": (results_of, lambda b: b"", "cut or altered"),
    "other JSON": (results_of, lambda b: b"[1, 2]", "not a results file of lm_eval"),
    "other text": (results_of, lambda b: b"a,b\n1,2\n", "not a results file of lm_eval"),
    "no text": (results_of, lambda b: b"\x89PNG\r\n\x1a\n\xff", "not UTF-8"),
    "no task of ours": (results_of, lambda b: b'{"configs": {"arc": {}}}', "holds no kprobe task"),
    "newer results": (results_of, newer, "version 99 is newer"),
    "missing field": (results_of, lambda b: b.replace(b'"tested"', b'"x"'), "'tested' is missing"),
    "samples cut in a line": (samples_of, lambda b: b[:-50], "line 8: not a whole sample"),
    "samples cut at a line": (samples_of, lambda b: b.split(b"\n", 1)[1], "holds 7 samples"),
    "samples twice": (samples_of, lambda b: b * 2, "holds 16 samples"),
    "other samples": (samples_of, lambda b: b'{"doc": {"a": 1}}', "line 1: field 'doc.id'"),
    "other items": (samples_of, lambda b: b.replace(b'"id": "', b'"id": "x'), "not the 8 items"),
    "NaN": (samples_of, lambda b: b.replace(b'"values": {', b'"values": {"x": NaN, '), "finite"),
    "newer samples": (samples_of, newer, "version 99 is newer"),
}


@pytest.mark.parametrize(("file_of", "change", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_named_and_nothing_is_written(run, tmp_path, file_of, change, message):
    edit(file_of(run), change)
    page = tmp_path / "report.html"
    for refused in (kprobe("compare", REAL_RUN, run), kprobe("report", run, "--output", page)):
        assert (refused.code, refused.out) == (2, "")
        assert refused.err.startswith(f"Error: {file_of(run)}")
        assert message in refused.err
    assert not page.exists()


def test_a_run_without_samples_names_the_flag(run):
    for file in run.glob("samples_*"):
        file.unlink()
    assert "--log_samples" in kprobe("compare", REAL_RUN, run).err


def test_a_folder_with_several_runs_lists_them(run):
    other = shutil.copytree(run, run.parent / "other")
    message = kprobe("compare", REAL_RUN, run.parent).err
    assert "holds 2 runs" in message
    assert all(str(results_of(folder)) in message for folder in (run, other))


def test_a_path_that_is_no_run_is_explained(run, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    for path, message in [
        (tmp_path / "absent", "No such file"),
        (empty, "holds no results_TIME.json"),
        (samples_of(run), "Name the run's folder"),
        (results_of(run).rename(run / "baseline.json"), "was renamed"),
    ]:
        assert message in kprobe("compare", REAL_RUN, path).err
