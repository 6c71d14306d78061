import os
import subprocess
import sys
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from stored_runs import ACC, FORGOTTEN, HOSTILE, REAL_RUN, facts, kprobe, write_run

PASS, FAIL, CANNOT_COMPARE, INCONCLUSIVE = range(4)
COMMAND = [sys.executable, "-c", "from lm_eval_kprobe.cli import main; main()"]


@pytest.fixture
def compare(tmp_path):
    """Compare two runs, each given as outcomes by task, or as those of the one task `t`."""

    def run(before, after, *flags, policy=None, **record):
        folders = [
            write_run(tmp_path / name, run if isinstance(run, dict) else {"t": run}, **record)
            for name, run in (("old", before), ("new", after))
        ]
        if policy is not None:
            (tmp_path / "policy.toml").write_text(f"format_version = 1\n{policy}")
            flags += ("--policy", tmp_path / "policy.toml")
        return kprobe("compare", *folders, *flags)

    return run


@pytest.mark.parametrize(
    ("right", "total", "tolerance", "code"),
    [
        pytest.param((500, 500), 1000, None, PASS, id="equal"),
        pytest.param((500, 600), 1000, 0.01, PASS, id="better"),
        pytest.param((500, 470), 1000, None, FAIL, id="worse"),
        pytest.param((500, 497), 1000, None, PASS, id="worse within noise"),
        pytest.param((500, 470), 1000, 0.02, FAIL, id="beyond the tolerance"),
        pytest.param((500, 470), 1000, 0.05, PASS, id="surely within the tolerance"),
        pytest.param((500, 470), 1000, 0.035, INCONCLUSIVE, id="perhaps within the tolerance"),
        pytest.param((500, 470), 1000, 0.03, INCONCLUSIVE, id="at the tolerance"),
        pytest.param((500, 500), 1000, 0.02, PASS, id="equal on many items"),
        pytest.param((2, 2), 4, 0.2, INCONCLUSIVE, id="equal on four items"),
        pytest.param((4, 0), 4, 0.02, INCONCLUSIVE, id="four items lost"),
        pytest.param((1, 1), 1, 0.5, INCONCLUSIVE, id="one item"),
    ],
)
def test_exit_codes(compare, right, total, tolerance, code):
    flags = () if tolerance is None else ("--tolerance", tolerance)
    assert compare(*(facts(n, total) for n in right), *flags).code == code


def test_json_has_the_values_the_relations_and_the_items_that_moved(compare):
    after = facts(52, 100, wrong=range(0, 40, 2))
    found = compare(facts(50, 100), after, "--format", "json", "--examples", 30).json
    (task,) = found["tasks"]
    acc, forgotten = task["metrics"]
    assert (found["format_version"], found["verdict"], task["task"]) == (1, "fail", "t")
    assert [acc[key] for key in ("baseline", "candidate")] == pytest.approx([0.5, 0.32])
    assert acc["low"] < acc["difference"] < acc["high"] < 0
    assert (forgotten["verdict"], forgotten["p_holm"]) == (None, None)
    changes = task["changes"]
    moved = [(r["relation"], round(r["difference"], 2)) for r in changes["relations"]]
    assert moved == [("P0", -0.38), ("P1", 0.02)]
    assert (changes["lost"], changes["gained"]) == (20, 2)
    assert {item["id"] for item in changes["lost_examples"]} == {f"id{i}" for i in range(0, 40, 2)}
    assert {item["candidate"]["prediction"] for item in changes["gained_examples"]} == {
        "Gold50",
        "Gold51",
    }


@pytest.mark.parametrize("output_format", ["table", "markdown"])
def test_people_are_told_the_verdict_and_the_lost_facts(compare, output_format):
    printed = compare(facts(9, 20), facts(0, 20), "--format", output_format, "--examples", 9).out
    assert "FAIL. Gated metrics: 1 failed" in printed
    assert "t acc: significantly worse, by 0.4500." in printed
    assert all(f"Subject{i} is" in printed and f"Guess{i}" in printed for i in range(9))


def test_without_a_tolerance_the_smallest_detectable_drop_is_printed(compare):
    assert "~0.060" in compare(facts(50, 100), facts(50, 100)).out
    assert "too few items" in compare(facts(2, 4), facts(2, 4)).out


def test_items_are_paired_by_id_and_not_by_place(compare):
    (task,) = compare(facts(50, 100), facts(50, 100)[::-1], "--format", "json").json["tasks"]
    assert task["changes"]["lost"] == task["changes"]["gained"] == 0


def test_more_tasks_take_more_evidence(compare):
    others = {f"other{i}": facts(10, 20) for i in range(3)}
    before, after = others | {"t": facts(10, 20)}, others | {"t": facts(4, 20)}
    assert compare(before, after).code == INCONCLUSIVE
    assert compare(before, after, "--tasks", "t").code == FAIL


def test_a_failure_outranks_an_inconclusive_task(compare):
    before, after = ({"tiny": facts(2, 4), "t": facts(right, 100)} for right in (80, 20))
    assert compare(before, after, "--tolerance", 0.02).code == FAIL


def test_a_task_that_the_candidate_lacks_is_no_pass(compare):
    both, one = {"t": facts(5, 10), "u": facts(5, 10)}, {"t": facts(5, 10)}
    lacking = compare(both, one)
    assert lacking.code == CANNOT_COMPARE
    assert "lacks tasks that the baseline has: u" in lacking.err
    assert "Not compared: u." in compare(one, both).out
    assert compare(facts(5, 10), facts(5, 10, unscored=range(10))).code == CANNOT_COMPARE


def test_items_that_one_model_could_not_be_asked_are_counted(compare):
    found = compare(facts(50, 100), facts(50, 100, unscored=range(10)), "--format", "json").json
    acc = found["tasks"][0]["metrics"][0]
    assert (acc["paired"], acc["unpaired"], acc["difference"]) == (90, 10, 0)
    assert "left out (acc 10, forgotten 10)" in found["notes"][0]
    assert found["verdict"] == "inconclusive"
    assert compare(facts(50, 100, unscored=range(10)), facts(50, 100)).code == 0


def test_different_signatures_are_refused_with_the_fields_that_differ(tmp_path):
    old = write_run(tmp_path / "old", {"t": facts(5, 10)}, options={"k": 4, "seed": 0})
    new = write_run(tmp_path / "new", {"t": facts(5, 8)}, options={"k": 8, "seed": 0})
    for refused in (kprobe("compare", old, new), kprobe("report", old, new, "--format", "csv")):
        assert (refused.code, refused.out) == (CANNOT_COMPARE, "")
        assert "t: options.k is 4 in the first and 8 in the second" in refused.err
        assert "seed" not in refused.err
    assert 't: items is "10 with hash' in kprobe("compare", old, new).err


@pytest.mark.parametrize(
    ("policy", "forgotten", "code"),
    [
        ("", 400, PASS),
        ("[tasks.t.forgotten]\ntolerance = 0.05", 400, FAIL),
        ("[tasks.t.forgotten]\ntolerance = 0.05", 245, INCONCLUSIVE),
        ("[tasks.t.forgotten]\ntolerance = 0.05", 0, PASS),
        ("[tasks.t.forgotten]\nceiling = 0.19", 200, FAIL),
        ("[tasks.t.forgotten]\nceiling = 0.4", 400, PASS),
        ("[tasks.t.acc]\nfloor = 0.51", 200, FAIL),
        ("[tasks.t.acc]\nfloor = 0.5", 200, PASS),
        ("tolerance = 0.001", 200, INCONCLUSIVE),
        ("tolerance = 0.001\n[tasks.t.acc]\nfloor = 0", 200, INCONCLUSIVE),
        ("tolerance = 0.001\n[tasks.'*'.acc]\ntolerance = 0.1", 200, PASS),
        ("[tasks.t.acc]\ntolerance = 0.1\n[tasks.'t*'.acc]\ntolerance = 0.001", 200, PASS),
        ("[tasks.'t*'.acc]\ntolerance = 0.1\n[tasks.'*'.acc]\ntolerance = 0.001", 200, PASS),
    ],
)
def test_policies(compare, policy, forgotten, code):
    before, after = (facts(500, 1000, forgotten=count) for count in (200, forgotten))
    assert compare(before, after, policy=policy).code == code


def test_the_flag_overrides_the_policy_s_default_tolerance(compare):
    same = facts(50, 100)
    assert compare(same, same, "--tolerance", 0.1, policy="tolerance = 0.001").code == PASS


def test_where_lower_is_better_a_rise_is_a_loss(compare):
    metrics = [replace(FORGOTTEN, headline=True)]
    low, high = facts(0, 100, forgotten=10), facts(0, 100, forgotten=30)
    assert compare(high, low, metrics=metrics).code == PASS
    worse = compare(low, high, "--format", "json", metrics=metrics)
    assert (worse.code, worse.json["tasks"][0]["changes"]["lost"]) == (FAIL, 20)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("tolerence = 0.1", "Did you mean 'tolerance'?"),
        ("[tasks.t.acc]\nflor = 0.1", "Did you mean 'floor'?"),
        ("[tasks.tt.acc]\nfloor = 0.1", "names 'tt', which is not among the tasks"),
        ("[tasks.t.ac]\nfloor = 0.1", "Did you mean 'acc'?"),
        ("[tasks.t]\nfloor = 0.1", "under [tasks.TASK.METRIC]"),
        ("[tasks.t.forgotten]", "empty table"),
        ("[t.acc]\nfloor = 0.1", "Write [tasks.TASK.METRIC]"),
        ("[tasks.t.forgotten]\nfloor = 0.1", "Give it a ceiling"),
        ("[tasks.t.acc]\nfloor = 30", "write 0.3"),
        ("tolerance = 1", "write 0.01"),
        ("tolerance = -0.1", "greater than or equal to 0"),
        ("tolerance = nan", "finite"),
        ("tolerance = '2%'", "valid number"),
        ("tolerance = 0,02", "not valid TOML"),
    ],
)
def test_a_faulty_policy_is_refused(compare, policy, message):
    refused = compare(facts(5, 10), facts(5, 10), policy=policy)
    assert refused.code == CANNOT_COMPARE
    assert message in refused.err


@pytest.mark.parametrize(
    ("text", "message"), [("", "format_version = 1"), ("format_version = 2", "Upgrade")]
)
def test_a_policy_needs_a_known_version(tmp_path, text, message):
    (policy := tmp_path / "policy.toml").write_text(text)
    assert message in kprobe("compare", REAL_RUN, REAL_RUN, "--policy", policy).err


@pytest.mark.parametrize("tolerance", ["2", "-0.1", "nan", "two"])
def test_a_faulty_tolerance_is_refused(compare, tolerance):
    assert compare(facts(5, 10), facts(5, 10), "--tolerance", tolerance).code == CANNOT_COMPARE


def test_a_tolerance_that_would_gate_nothing_is_refused(compare):
    same = facts(5, 10)
    assert compare(same, same, "--tolerance", 0.1, metrics=[FORGOTTEN]).code == CANNOT_COMPARE


@pytest.mark.parametrize("text", HOSTILE)
def test_hostile_text_stays_text(compare, text):
    before, after = ([replace(o, question=text) for o in facts(n, 2)] for n in (1, 0))
    shown = text.encode("unicode_escape").decode()
    options = {"model": text, "metrics": [ACC]}
    printed = compare(before, after, **options).out
    assert printed.count(shown) == 3
    assert "\x1b" not in printed

    written = compare(before, after, "--format", "markdown", **options).out
    blocks = MarkdownIt().enable("table").parse(written)
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} == {"text"}
    assert sum(span.content.replace("\N{WORD JOINER}", "").count(shown) for span in spans) == 3
    assert "@someone" not in written


def test_a_crash_is_neither_a_pass_nor_a_failure(compare, monkeypatch):
    monkeypatch.setattr("lm_eval_kprobe.results.compare.comparison.judge", lambda _: 1 / 0)
    crashed = compare(facts(5, 10), facts(5, 10))
    assert crashed.code == CANNOT_COMPARE
    assert "ZeroDivisionError" in crashed.err


def test_a_closed_pipe_is_no_failure():
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end) as closed:
        finished = subprocess.run(
            [*COMMAND, "compare", REAL_RUN, REAL_RUN], stdout=closed, stderr=subprocess.PIPE
        )
    assert finished.returncode not in (PASS, FAIL, INCONCLUSIVE)
    assert b"Cannot write the output" in finished.stderr


@pytest.mark.parametrize("arguments", [("compare", REAL_RUN), ("report",)])
def test_the_commands_import_nothing_heavy(arguments, tmp_path):
    finished = subprocess.run(
        [*COMMAND, *arguments, REAL_RUN],
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert finished.returncode in (PASS, INCONCLUSIVE)
    imported = {line.split()[-1] for line in finished.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "lm_eval", "transformers", "scipy"}
