"""What is worked out for a run of format version 1 is what a new run measures."""

from dataclasses import replace

import pytest
from probing import ScriptedModel, noise, run_task
from stored_runs import REAL_RUN, kprobe

from lm_eval_kprobe.results.migration import migrated_outcome
from lm_eval_kprobe.results.store import read_run

FEW_FACTS = {"relations": ["P176", "P30"], "test_facts": 15}
TASKS = {
    "kprobe_lama_manual": (FEW_FACTS, {"acc_uncued"}),
    "kprobe_lama_mined": (FEW_FACTS | {"train_facts": 1}, {"acc_uncued"}),
    "kprobe_bear": (FEW_FACTS, {"acc_uncued"}),
    "kprobe_cats_smr": ({}, {"chance", "logp"}),
    "kprobe_dual_sub": ({}, {"logp", "acc_contrast"}),
    "kprobe_commonsense_lm": ({"sentences": "concat"}, {"logp"}),
    "kprobe_templama": ({"editor": "none"}, {"chance"}),
}


@pytest.mark.parametrize("task", TASKS)
def test_a_sample_gains_the_values_of_a_new_run(published, task):
    options, gained = TASKS[task]
    result = run_task(task, ScriptedModel(noise), limit=30, **options)
    for new in result.outcomes:
        values = {name: value for name, value in new.values.items() if name not in gained}
        old = migrated_outcome(
            result.record.signature.probe, replace(new, values=values, answers={}), 1
        )
        assert old.values == pytest.approx(new.values, abs=1e-4)
        assert old.answers.get("acc_manual") == new.answers.get("acc_manual")


def test_a_stored_run_gains_ranges_chance_and_skill():
    for record in read_run(REAL_RUN).tasks.values():
        assert all(metric.description and metric.range != (None, None) for metric in record.metrics)
    (row,) = kprobe("report", REAL_RUN, "--format", "json").json["boards"][0]["rows"]
    dual = "kprobex_mini_dual"
    assert (row["scores"][dual]["value"], row["scores"][dual]["chance"]) == (0.125, 0.25)
    assert row["skills"][dual]["value"] == 0.75  # 7 of its 8 pairs have the contrast
