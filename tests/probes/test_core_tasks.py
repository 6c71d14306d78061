"""The tasks of the core suite, and the skill of models that know nothing."""

import re
from collections import Counter

import pytest
import tiny
from probing import ScriptedModel, load_task, noise, run_task, values

from lm_eval_kprobe import KprobeError, evaluate
from lm_eval_kprobe.data.sources import sources
from lm_eval_kprobe.stats.intervals import is_above_chance
from lm_eval_kprobe.stats.metrics import headline

# Stored reference scores hold only while these stay as they are.
CORE = {
    "kprobex_core_facts": (320, "acc", "0f9a1ee937d41831"),
    "kprobex_core_pmi": (800, "auc", "916eded759df8080"),
    "kprobex_core_cats": (600, "acc", "cbe8963abf230253"),
    "kprobex_core_dual": (323, "acc_contrast", "0e8886cba26ee637"),
    "kprobex_core_editing": (320, "selectivity", "45bebcacfe271de4"),
}


@pytest.mark.parametrize("task", CORE)
def test_the_items_are_fixed_and_all_data_allows_commercial_use(published, task):
    plan = load_task(task).plan()
    signature, probe = plan.signature(), plan.task.probe
    assert (len(plan.items), headline(probe.metrics).name, signature.items) == CORE[task]
    assert not plan.partial
    assert not any(plan.training.values())
    (source,) = signature.inputs.keys() - {"template"}  # the package has its own
    assert sources()[source].commercial


def test_facts_are_drawn_in_proportion_and_the_tests_of_cats_take_turns(published):
    drawn = Counter(item.group for item in load_task("kprobex_core_facts").probe.items)
    sizes = Counter(item.group for item in load_task("kprobe_bear").probe.items)
    assert all(abs(drawn[name] - 320 * size / sizes.total()) < 1 for name, size in sizes.items())
    drawn = Counter(item.group for item in load_task("kprobex_core_cats").probe.items)
    assert drawn == {"ca": 183, "wsc": 209, "sm": 208}


def likes_some_words(_, text):
    """Score each word by itself, whatever stands before it."""
    return sum(map(noise, re.findall(r"\w+", text.lower())))


@pytest.mark.parametrize("task", CORE)
def test_a_model_that_ignores_its_input_has_no_skill(published, task):
    result = run_task(task, ScriptedModel(likes_some_words), limit=180)
    assert is_above_chance(result.record.metrics, result.outcomes) is False
    assert abs(values(result)["skill"]) < 2 * result.metrics["skill"].stderr + 1e-9


def stated_answer(before):
    """Return the line that states the tested case's new fact."""
    return before.rpartition("New Fact: ")[2].partition("\n")[0]


@pytest.mark.parametrize("task", ["kprobex_core_editing", "kprobex_mini_ike"])
def test_an_editor_that_says_the_new_answer_everywhere_has_no_skill(published, task):
    def parrot(before, answer):
        return -1 if stated_answer(before).endswith(f" {answer}") else -2

    options = {"selection": "random", "order": "random", "k": 2}
    found = values(run_task(task, ScriptedModel(parrot), limit=16, **options))
    assert [found[name] for name in ("ps", "ns", "selectivity", "skill")] == [1, 0, 0, 0]


def test_cases_share_their_demonstrations_unless_one_would_give_the_answer_away(published):
    result = run_task("kprobex_core_editing", model := ScriptedModel(noise))
    openings = Counter(gap.before.rpartition("New Fact: ")[0] for gap in model.queries)
    assert openings.most_common(1)[0][1] > 0.97 * openings.total()
    assert len(openings) > 1
    for outcome in result.outcomes:
        shown = [entry.split()[1] for entry in outcome.details["demonstrations"]]
        assert len(shown) == 8
        assert outcome.id not in shown


def test_the_short_test_of_editing_agrees_with_the_full_one(published):
    options = {"k": 8, "selection": "shared", "order": "random", "measures": []}
    full = run_task("kprobex_knowedit_wiki", ScriptedModel(noise), limit=100, **options)
    short = {o.id: o for o in run_task("kprobex_core_editing", ScriptedModel(noise)).outcomes}
    records = {i.id: i.record for i in load_task("kprobex_knowedit_wiki", **options).probe.items}
    both = [o for o in full.outcomes if o.id in short and len(records[o.id].neighbours) <= 2]
    assert both
    for name in ("ps", "ns"):
        assert [o.values[name] for o in both] == [short[o.id].values[name] for o in both]


def test_a_masked_model_runs_every_task(published):
    options = {"kprobex_core_facts": {"relations": ["P30"]}, "kprobex_core_editing": {"k": 1}}
    results = evaluate(tiny.lm("bert"), list(CORE), limit=2, options=options)
    assert [result.metrics["skill"].items for result in results.values()] == [2] * len(CORE)


def test_a_headline_must_be_one_of_the_probe_s_metrics(tmp_path):
    (task := tmp_path / "own.yaml").write_text(
        "task: own\nprobe: dual\nsetup: {data: mini, headline: acc_kontrast}"
    )
    with pytest.raises(KprobeError, match=r"no metric 'acc_kontrast' .* 'acc_contrast'"):
        evaluate(ScriptedModel(noise), task)
