"""No pass without evidence, and the reasons that come with a verdict."""

import json
from dataclasses import replace

import pytest
from stored_runs import REAL_RUN, TIME, facts, kprobe, write_run

from lm_eval_kprobe.stats.metrics import Metric, Outcome, with_skill

PASS, FAIL, CANNOT_COMPARE, INCONCLUSIVE = range(4)
ACC = Metric("acc", "group_mean", unit="fact", headline=True, range=(0, 1))
LOGP = Metric("logp", "group_mean", unit="fact", range=(None, 0))
ONE_TOKENIZER = {"tokenizer": "a"}


@pytest.fixture
def run(tmp_path):
    def write(name, tasks, settings=ONE_TOKENIZER, **record):
        tasks = tasks if isinstance(tasks, dict) else {"t": tasks}
        has_logp = any("logp" in o.values for outcomes in tasks.values() for o in outcomes)
        record.setdefault("metrics", [ACC, LOGP] if has_logp else [ACC])
        folder = write_run(tmp_path / name, tasks, settings=settings, **record)
        return folder / f"results_{TIME}.json"

    return write


@pytest.fixture
def policy(tmp_path):
    def write(text):
        (tmp_path / "policy.toml").write_text(f"format_version = 1\n{text}")
        return "--policy", tmp_path / "policy.toml"

    return write


def with_logp(outcomes, logp):
    return [replace(o, values=o.values | {"logp": logp - i % 3}) for i, o in enumerate(outcomes)]


def relations(*, collapse):
    """41 relations of 50 facts. Each knows 30, unless the model says "English" throughout P7."""
    outcomes = []
    for relation in (f"P{number}" for number in range(41)):
        for i in range(50):
            said = "English" if i >= 30 or (collapse and relation == "P7") else f"Gold{i}"
            values = {"acc": float(said != "English")}
            outcomes.append(Outcome(f"{relation}/{i}", relation, "", f"Gold{i}", said, values))
    return outcomes


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (facts(5, 12), facts(0, 12), "no result on these items could have failed. About 15 items"),
        (facts(2, 4), facts(0, 4), "no result on these items could have failed"),
        (facts(2, 4), facts(2, 4), "no result on these items could have failed"),
        (facts(0, 500), facts(0, 500), "no result on these items could have failed.\n"),
        (facts(9, 12), facts(4, 12), "worse by 0.4167, which is not yet significant"),
    ],
)
def test_without_a_tolerance_too_few_items_are_no_pass(run, before, after, reason):
    found = kprobe("compare", run("old", before), run("new", after))
    assert found.code == INCONCLUSIVE
    assert reason in found.out


@pytest.mark.parametrize("right", range(13))
def test_a_metric_can_pass_exactly_if_losing_everything_would_fail(run, right):
    old = run("old", facts(right, 12))
    same, ruined = (kprobe("compare", old, run("new", facts(n, 12))).code for n in (right, 0))
    assert (same, ruined) == ((PASS, FAIL) if right >= 6 else (INCONCLUSIVE, INCONCLUSIVE))


@pytest.mark.parametrize(
    ("lost", "total", "tolerance"), [(0, 50, 0.02), (2, 200, 0.02), (4, 40, 0.02)]
)
def test_the_items_that_are_asked_for_do_settle_it(run, lost, total, tolerance):
    def compared(times):
        sides = (facts(n * times, total * times) for n in (total // 2, total // 2 - lost))
        files = map(run, ("old", "new"), sides)
        return kprobe("compare", *files, "--tolerance", tolerance, "--format", "json").json

    first = compared(1)
    assert first["verdict"] == "inconclusive"
    times = -(-first["tasks"][0]["metrics"][0]["items_needed"] // total)
    assert compared(times)["verdict"] != "inconclusive"
    assert compared(times // 2)["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("logp", "text", "code"),
    [
        (-8.0, "", PASS),
        (-8.3, "", PASS),
        (-8.8, "", FAIL),
        (-8.8, "[tasks.'*'.logp]\ntolerance = 2", PASS),
        (-8.3, "[tasks.t.logp]\ntolerance = 0.1", FAIL),
        (-8.8, "[tasks.t.logp]\nfloor = -20", FAIL),
    ],
)
def test_logp_is_gated_though_no_answer_changed(run, policy, logp, text, code):
    old, new = (run(n, with_logp(facts(20, 40), v)) for n, v in (("old", -8.0), ("new", logp)))
    assert kprobe("compare", old, new, *policy(text)).code == code


@pytest.mark.parametrize(
    ("settings", "logp", "text", "code", "said"),
    [
        ({"tokenizer": "b"}, -9, "", PASS, "different tokenizers"),
        ({}, -1, "", PASS, "does not record its tokenizer"),
        ({}, -9, "", INCONCLUSIVE, "unless the tokenizers differ"),
        ({}, -9, "[tasks.t.logp]\ntolerance = 0.7", FAIL, "significantly worse"),
        ({}, -9, "[tasks.t.logp]\ntolerance = 9", PASS, "2 passed"),
    ],
)
def test_logp_fails_only_under_one_tokenizer(run, policy, settings, logp, text, code, said):
    old = run("old", with_logp(facts(20, 40), -1), settings)
    found = kprobe("compare", old, run("new", with_logp(facts(20, 40), logp)), *policy(text))
    assert found.code == code
    assert said in found.out


def test_a_run_without_logp_compares_either_way_but_meets_no_rule_on_it(run, policy):
    files = run("old", facts(20, 40), {}), run("new", with_logp(facts(20, 40), -1))
    for pair in (files, files[::-1]):
        found = kprobe("compare", *pair)
        assert found.code == PASS
        assert "Only one of the runs has logp" in found.out
        ruled = kprobe("compare", *pair, *policy("[tasks.t.logp]\ntolerance = 1"))
        assert ruled.code == INCONCLUSIVE
        assert "has no logp" in ruled.out


def test_a_glob_gates_a_metric_in_the_tasks_that_have_it(run, policy):
    metrics = [ACC, Metric("forgotten", higher_is_better=False)]
    old = run("old", {"t": facts(50, 100), "u": facts(50, 100)}, metrics=metrics)
    results = json.loads(old.read_text())
    results["configs"]["u"]["metadata"]["kprobe"]["metrics"].pop()
    old.write_text(json.dumps(results))
    found = kprobe("compare", old, old, *policy("[tasks.'*'.forgotten]\nceiling = 0.1"))
    assert "0 failed, 0 inconclusive, 3 passed" in found.out


def test_beating_a_baseline_that_is_below_chance_is_no_evidence(run):
    metrics = with_skill([replace(ACC, chance=0.5)])
    below, guessing, good = (facts(right, 400) for right in (112, 208, 360))

    def compared(before, after):
        return kprobe(
            "compare", run("old", before, metrics=metrics), run("new", after, metrics=metrics)
        )

    alone = compared(below, guessing)
    assert alone.code == INCONCLUSIVE
    assert "The baseline is not above chance" in alone.out
    assert compared(below, below).code == PASS
    vouched = compared({"t": below, "u": good}, {"t": guessing, "u": good})
    assert vouched.code == PASS
    assert "could match its headline (t)." in vouched.out


def test_the_summary_names_a_relation_that_collapsed_within_the_tolerance(run):
    files = run("old", relations(collapse=False)), run("new", relations(collapse=True))
    found = kprobe("compare", *files, "--tolerance", 0.03)
    assert found.code == PASS
    assert (
        '"T" collapsed in "P7" (50 items, from 60.0% to 0.0%)' in found.out.split("Statistics")[0]
    )
    assert "Relations that collapsed: P7 from 0.60 to 0.00." in found.out
    assert "1.5% of the answers changed." in found.out
    assert 'took over: "English" in P7 from 20 to 50 of 50.' in found.out
    causes = kprobe("compare", *files, "--format", "json").json["tasks"][0]["causes"]
    assert causes["answers_changed"] == 30 / 2050
    assert causes["takeovers"] == [
        {"relation": "P7", "answer": "English", "baseline": 20, "candidate": 50, "items": 50}
    ]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("[tasks.t.acc.relations.'*']\ntolerance = 0.2", FAIL),
        ("[tasks.t.acc.relations.P7]\nfloor = 0.5", FAIL),
        ("[tasks.t.acc.relations.P8]\ntolerance = 0.2", PASS),
        ("[tasks.t.acc.relations.P8]\ntolerance = 0.01", INCONCLUSIVE),
        ("[tasks.t.acc.relations]\nP7.tolerance = 0.9\n'*'.tolerance = 0.2", PASS),
        ("[tasks.t.acc.relations.P99]\ntolerance = 0.2", CANNOT_COMPARE),
        ("[tasks.t.acc.relations.P7]", CANNOT_COMPARE),
        ("[tasks.t.acc.relations.P7]\ntolerance = 20", CANNOT_COMPARE),
    ],
)
def test_a_policy_can_gate_relations(run, policy, text, code):
    files = run("old", relations(collapse=False)), run("new", relations(collapse=True))
    found = kprobe("compare", *files, "--tolerance", 0.03, *policy(text))
    assert found.code == code
    assert ("t acc in P7: " in found.out) == (code == FAIL)


@pytest.mark.parametrize(
    ("key", "name"),
    [("dtype", "dtype"), ("scorer", "scorer"), ("window", "window"), ("bos", "BOS")],
)
def test_a_setting_that_differs_is_noted(run, key, name):
    old, new = (run(value, facts(20, 40), {key: value, "same": "x"}) for value in ("one", "two"))
    assert kprobe("compare", old, new, "--format", "json").json["notes"] == [
        f"The runs differ in {name}: one for the baseline, two for the candidate."
    ]


def test_dropped_demonstrations_and_a_run_against_itself_are_noted(run):
    old, new = (
        run("old", facts(9, 9)),
        run("new", facts(9, 9), counts={"demonstrations_dropped": 7}),
    )
    assert "demonstrations dropped: 0 for the baseline, 7 for" in kprobe("compare", old, new).out
    assert "the same run" not in kprobe("compare", old, new).out
    assert "the same run" in kprobe("compare", old, old).out


def test_two_tasks_of_one_run_are_compared_as_a_pair(run):
    file = run("run", {"rome": facts(80, 100), "ike": facts(50, 100)})
    found = kprobe("compare", file, "--pair", "rome,ike", "--format", "json")
    assert (found.code, found.json["baseline"]["model"]) == (FAIL, "run on rome")
    assert found.json["tasks"][0]["metrics"][0]["difference"] == pytest.approx(-0.3)
    assert kprobe("compare", file, "--pair", "ike,rome").code == PASS


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "--pair A,B"),
        (("--pair", "kprobex_mini_ike"), "two tasks"),
        (("--pair", "kprobex_mini_ike,kprobex_mini_pm"), "Did you mean 'kprobex_mini_pmi'?"),
        (("--pair", "kprobex_mini_ike,kprobex_mini_dual"), "did not ask the same questions"),
        (("--pair", "a,b", "--tasks", "a"), "Leave out --tasks"),
    ],
)
def test_a_faulty_pair_is_refused(flags, message):
    refused = kprobe("compare", REAL_RUN, *flags)
    assert refused.code == CANNOT_COMPARE
    assert message in refused.err
