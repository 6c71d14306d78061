"""What is worked out for a run of format version 1 is what a new run measures."""

from dataclasses import replace

import numpy as np
import pytest
from probing import ScriptedModel, noise, run_task
from stored_runs import REAL_RUN, kprobe
from support import ROOT

from lm_eval_kprobe.results.migration import migrated_outcome
from lm_eval_kprobe.results.store import read_run
from lm_eval_kprobe.stats.metrics import estimate, headline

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


@pytest.mark.parametrize("folder", ["v1/mini", "v2/ranked"])
def test_runs_of_both_releases_get_the_corrected_skills(folder):
    run = read_run(ROOT / "tests" / "released" / folder)

    def found(task):
        return {m.name: estimate(m, run.outcomes(task)).value for m in run.tasks[task].metrics}

    halves = [(o.details["original"], o.details["dual"]) for o in run.outcomes("kprobex_mini_dual")]
    scores = np.array([[half["scores"] for half in pair] for pair in halves])
    contrast = np.mean(scores[:, :, 0].sum(axis=1) > scores[:, :, 1].sum(axis=1))
    dual, ike = found("kprobex_mini_dual"), found("kprobex_mini_ike")
    assert (dual["acc_contrast"], dual["skill"]) == pytest.approx((contrast, 2 * contrast - 1))
    assert (ike["selectivity"], ike["skill"]) == pytest.approx([ike["ps"] + ike["ns"] - 1] * 2)
    headlines = {headline(record.metrics).name for record in run.tasks.values()}
    assert headlines >= {"acc_both", "score"}
