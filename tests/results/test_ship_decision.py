"""Required gains, missing replies, and the plain words that a comparison opens with."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stored_runs import ACC, FORGOTTEN, facts, kprobe, write_run
from support import ROOT

from lm_eval_kprobe import compare as compare_in_python
from lm_eval_kprobe.harness.catalog import find_tasks
from lm_eval_kprobe.results.compare.evidence import weigh
from lm_eval_kprobe.results.compare.gate import judge
from lm_eval_kprobe.results.compare.policy import Rule
from lm_eval_kprobe.results.names import relation_name
from lm_eval_kprobe.stats.metrics import Outcome, with_skill
from lm_eval_kprobe.stats.sequential import Stage

PASS, FAIL, CANNOT_COMPARE, INCONCLUSIVE = range(4)


@pytest.fixture
def compare(tmp_path):
    """Compare two runs, each given as outcomes by task, or as those of the one task `t`."""

    def run(before, after, *flags, policy=None, own=(), **record):
        files = []
        for name, given_run in (("old", before), ("new", after)):
            tasks = given_run if isinstance(given_run, dict) else {"t": given_run}
            (file,) = write_run(tmp_path / name, tasks, **record).glob("results_*")
            results = json.loads(file.read_text())
            for task in own:
                results["configs"][task]["metadata"]["kprobe"]["own_files"] = {"facts": "my.csv"}
            file.write_text(json.dumps(results))
            files.append(file)
        if policy is not None:
            (tmp_path / "policy.toml").write_text(f"format_version = 1\n{policy}")
            flags += ("--policy", tmp_path / "policy.toml")
        return kprobe("compare", *files, *flags)

    return run


def opening(finished):
    """Return what is printed before the statistics, which may take 15 lines."""
    lines = finished.out.replace("<details>", "==").partition("\n==")[0].splitlines()
    assert len(lines) <= 15
    return "\n".join(lines)


def unanswered(outcomes, places, **causes):
    missing = {"prediction": "", "counts": {"no_reply": 1, **causes}}
    return [
        replace(o, values=o.values | {"acc": 0.0}, **missing) if place in places else o
        for place, o in enumerate(outcomes)
    ]


@pytest.mark.parametrize(
    ("before", "after", "code", "said"),
    [
        (2, 18, PASS, 'Learned: "T". Acc went from 10.0% to 90.0%. A gain of 30 points'),
        (0, 18, PASS, "learned what was required. Nothing tested what it lost"),
        (2, 2, FAIL, 'Not learned: "T". Acc went from 10.0% to 10.0%.'),
        (2, 10, INCONCLUSIVE, "It takes about"),
        (18, 2, FAIL, "The candidate did not learn enough."),
    ],
)
def test_a_gain_passes_only_if_its_whole_interval_is_above_min_gain(
    compare, tmp_path, before, after, code, said
):
    sides = facts(before, 20), facts(after, 20)
    found = compare(*sides, "--min-gain", 0.3)
    assert found.code == code
    assert said in opening(found)
    for policy in ("min_gain = 0.3", "[tasks.t.acc]\nmin_gain = 0.3"):
        assert compare(*sides, policy=policy).code == code
    in_python = compare_in_python(tmp_path / "old", tmp_path / "new", min_gain=0.3)
    assert found.out.startswith(in_python.summary[0])
    assert (
        in_python.summary == compare(*sides, "--min-gain", 0.3, "--format", "json").json["summary"]
    )


def test_where_lower_is_better_a_gain_is_a_fall(compare):
    many, few = (facts(50, 100, forgotten=count) for count in (60, 10))
    policy = "[tasks.t.forgotten]\nmin_gain = 0.2"
    assert compare(many, few, policy=policy).code == PASS
    assert compare(many, many, policy=policy).code == FAIL
    assert compare(few, many, policy=policy).code == FAIL


@pytest.mark.parametrize(("policy", "message"), [("30", "write 0.3"), ("-0.1", "greater than")])
def test_a_faulty_min_gain_is_refused(compare, policy, message):
    same = facts(5, 10)
    assert message in compare(same, same, policy=f"min_gain = {policy}").err
    assert compare(same, same, "--min-gain", policy).code == CANNOT_COMPARE


def test_a_gain_just_at_min_gain_seldom_passes(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from check_simulation import false_gains

    assert false_gains(20, 0.3, 100, np.random.default_rng(0)) <= 0.05
    assert false_gains(300, 0.1, 100, np.random.default_rng(0)) <= 0.05
    assert false_gains(300, 0.1, 10, np.random.default_rng(0), surplus=0.15) == 1


def test_a_fine_tune_is_told_what_it_learned_and_what_it_lost(compare):
    general = [replace(o, group=("P19", "P176")[i % 2]) for i, o in enumerate(facts(200, 400))]
    lost = [
        replace(o, group=g.group)
        for o, g in zip(facts(200, 400, wrong=range(1, 160, 2)), general, strict=True)
    ]
    before = {"mine": facts(2, 20), "general": general}
    flags = "--min-gain", 0.3, "--tolerance", 0.03

    kept = compare(before, {"mine": facts(19, 20), "general": general}, *flags, own=["mine"])
    assert kept.code == PASS
    assert opening(kept).startswith("PASS: ready to ship. The candidate learned what was required")
    assert 'Kept: "General". Acc went from 50.0% to 50.0%.' in opening(kept)

    after = {"mine": facts(19, 20), "general": lost}
    for output_format in ("table", "markdown"):
        said = opening(compare(before, after, *flags, "--format", output_format, own=["mine"]))
        assert "FAIL: do not ship. The candidate learned what was required, but it lost" in said
        assert 'Lost: "General". Acc went from 50.0% to 30.0%. The tolerance is 3 points' in said
        assert f'"{relation_name("P176")}" (200 items, from 50.0% to 10.0%)' in said
        assert 'the baseline chose "Gold' in said
        assert not any(jargon in said for jargon in ("P176", "Holm", "logp"))


def test_the_opening_stays_short_however_much_went_wrong(compare):
    before = {f"t{i}": facts(60, 100) for i in range(16)}
    after = {task: facts(10 + 6 * i, 100) for i, task in enumerate(before)}
    after["t0"] = unanswered(after["t0"], range(9))
    policy = "tolerance = 0.05\n[tasks.'t1?'.acc]\nmin_gain = 0.1"
    for output_format in ("table", "markdown"):
        found = compare(before, after, "--format", output_format, policy=policy)
        assert "The statistics list" in opening(found)


@pytest.mark.parametrize(("right", "code"), [(4, PASS), (3, FAIL)])
def test_a_floor_alone_decides_on_items_too_few_to_show_a_drop(compare, right, code):
    found = compare(
        facts(4, 5),
        facts(right, 5),
        policy="[tasks.t.acc]\nfloor = 0.7",
        metrics=[replace(ACC, reducer="mean")],
    )
    assert found.code == code
    assert ("It must be at least 70.0%." in opening(found)) == (code == FAIL)


def test_a_gain_over_a_guessing_baseline_counts_unless_the_candidate_guesses_too(compare):
    metrics = with_skill([replace(ACC, chance=0.5)])
    flags = "--min-gain", 0.1
    assert compare(facts(200, 400), facts(360, 400), *flags, metrics=metrics).code == PASS
    assert compare(facts(100, 400), facts(200, 400), *flags, metrics=metrics).code == INCONCLUSIVE


def test_nothing_passes_where_nothing_is_gated(compare):
    found = compare(facts(5, 10), facts(5, 10), metrics=[FORGOTTEN])
    assert found.code == INCONCLUSIVE
    assert "No metric was gated" in opening(found)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    changes=st.lists(st.sampled_from([-0.5, -0.05, 0, 0.05, 0.5]), min_size=2, max_size=8),
    repeats=st.integers(1, 4),
    alpha=st.sampled_from([0.05, 0.02]),
    higher_is_better=st.booleans(),
)
def test_an_interval_covers_zero_exactly_if_p_is_large(changes, repeats, alpha, higher_is_better):
    metric = replace(ACC, higher_is_better=higher_is_better)
    before, after = (
        [
            Outcome(str(i), "", "", "", "", {"acc": 0.5 + k * c})
            for i, c in enumerate(changes * repeats)
        ]
        for k in (0, 1)
    )
    evidence = weigh(metric, Rule(), before, after, Stage(1, 1, alpha))
    (found,) = judge({"t": [evidence]})["t"]
    assert found.low <= found.difference <= found.high
    if found.p <= 0.05:
        assert found.low >= 0 or found.high <= 0
    else:
        assert found.low <= 0 <= found.high
        assert found.verdict != "fail"


@pytest.mark.parametrize("flags", [(), ("--tolerance", 0.05)])
def test_replies_that_the_baseline_lacks_cannot_hide_a_loss(compare, flags):
    glitched = unanswered(facts(600, 600), range(200))
    found = compare(glitched, facts(600, 600, wrong=range(200)), *flags)
    assert found.code == INCONCLUSIVE
    assert "200 of the baseline's replies are missing" in opening(found)
    assert compare(glitched, glitched, *flags).code == INCONCLUSIVE
    assert compare(glitched, facts(600, 600, wrong=range(400)), *flags).code == FAIL
    assert compare(unanswered(facts(600, 600), [7]), facts(600, 600), *flags).code == PASS


def test_missing_replies_count_against_the_tolerance(compare):
    before, after = facts(1000, 1000), facts(1000, 1000, wrong=range(20))
    assert compare(before, after, "--tolerance", 0.05).code == PASS
    hidden = unanswered(before, range(100, 130))
    assert compare(hidden, after, "--tolerance", 0.05).code == INCONCLUSIVE


@pytest.mark.parametrize("rule", ["min_gain = 0.41", "floor = 0.55"])
def test_missing_replies_count_against_a_gain_and_a_floor(compare, rule):
    """On the answered items, the gain is 0.7 and so is the value. But 15% are missing."""
    after = unanswered(facts(1190, 2000), range(1700, 2000))
    policy = f"[tasks.t.acc]\ntolerance = 0.2\n{rule}"
    assert compare(facts(0, 2000), after, policy=policy).code == PASS
    stricter = policy.replace("0.41", "0.45").replace("0.55", "0.62")
    assert compare(facts(0, 2000), after, policy=stricter).code == INCONCLUSIVE


def test_a_candidate_that_is_cut_off_while_thinking_has_not_lost_knowledge(compare):
    before = facts(90, 100)
    found = compare(before, unanswered(before, range(60), cut_off_thinking=1), "--tolerance", 0.1)
    assert found.code == INCONCLUSIVE
    assert "It was cut off while thinking in 60: raise the option max_tokens." in opening(found)
    assert "Lost" not in opening(found)


def test_equal_models_pass_the_core_suite_on_half_of_its_tokens(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from check_simulation import core_tasks, equal_models

    tasks = core_tasks()
    for definition in find_tasks(["kprobe-core"], {}):
        simulated = tasks[definition.name]
        assert simulated.tolerance == definition.suite.tolerances[definition.name]
        assert len(simulated.order) == (definition.setup.sample or len(simulated.order))
    verdicts, costs, _ = equal_models(tasks, 40, np.random.default_rng(0))
    assert np.mean((verdicts == "pass") & (costs <= 0.5)) >= 0.85


def test_the_place_of_a_loss_is_no_relation_of_a_few_items(compare):
    def in_relations(outcomes, alone):
        return [
            replace(o, group=o.id if place < alone else "Big") for place, o in enumerate(outcomes)
        ]

    def located(alone):
        before, after = facts(60, 60), facts(60, 60, wrong=range(30))
        lines = opening(compare(in_relations(before, alone), in_relations(after, alone)))
        return [line for line in lines.splitlines() if "Most was lost" in line]

    assert located(alone=20) == [
        '- Most was lost in "T", on "Big" (40 items, from 100.0% to 75.0%).'
    ]
    assert located(alone=30) == []
