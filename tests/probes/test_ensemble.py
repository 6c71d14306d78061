import tracemalloc
from itertools import combinations

import numpy as np
import pytest
from probing import ScriptedModel, fit_part, load_task, noise, relation, run_probe, run_task
from scipy.special import log_softmax

from lm_eval_kprobe.models.dry_run import DryRun
from lm_eval_kprobe.probes.facts import asking, fitting
from lm_eval_kprobe.probes.facts.ensemble import LamaEnsemble

OBJECTS = ["o0", "o1", "o2", "o3"]
PROMPTS = [f"[X] p{number} [Y]." for number in range(7)]
TEST = [(f"test{i}", OBJECTS[i % 4]) for i in range(24)]
TRAIN = [(f"train{i}", OBJECTS[i % 4]) for i in range(40)]
TRUTH = dict(TEST + TRAIN)


def knows_only_under_p4(before, answer):
    subject, prompt = before.split()
    return noise(before, answer) + 6 * (prompt == "p4" and TRUTH[subject] == answer) - 6


def knows_a_little(before, answer):
    return noise(before, answer) + (TRUTH[before.split()[0]] == answer) - 1


def run(fact_probe, rule, *, test=TEST, train=TRAIN, prompts=PROMPTS, kind="causal", **options):
    probe = fact_probe(LamaEnsemble, relation(test, prompts=prompts, train=train), **options)
    outcomes, fits = run_probe(probe, ScriptedModel(rule, kind))
    return outcomes, fits["R"]


def table(rule, subject, prompts):
    befores = [prompt.replace("[X]", subject).removesuffix("[Y].") for prompt in prompts]
    return np.array([[rule(before, answer) for answer in OBJECTS] for before in befores])


def test_test_labels_cannot_change_the_fit(fact_probe):
    relabelled = [(subject, OBJECTS[(i + 1) % 4]) for i, (subject, _) in enumerate(TEST)]
    _, fit = run(fact_probe, knows_a_little)
    assert run(fact_probe, knows_a_little, test=relabelled)[1] == fit
    other_training = [(subject, OBJECTS[(i + 1) % 4]) for i, (subject, _) in enumerate(TRAIN)]
    assert run(fact_probe, knows_a_little, train=other_training)[1] != fit


def test_every_metric_equals_a_calculation_from_the_scores(fact_probe):
    outcomes, fit = run(fact_probe, knows_a_little)
    right = [table(knows_a_little, s, PROMPTS).argmax(1) == OBJECTS.index(o) for s, o in TRAIN]
    accuracy = dict(zip(PROMPTS, np.mean(right, axis=0), strict=True))
    ranked = sorted(PROMPTS, key=lambda prompt: -accuracy[prompt])
    stored = fit.chosen()["prompts"]
    assert [(p["prompt"], p["train_acc"]) for p in stored] == [(p, accuracy[p]) for p in ranked]

    weights = np.array([entry["weight"] for entry in stored])
    for subject, gold in TEST:
        scores, wanted = table(knows_a_little, subject, ranked), OBJECTS.index(gold)
        votes = scores.argmax(axis=1)
        assert outcomes[f"R/{subject}/{gold}"].values == pytest.approx(
            {
                "acc": int((weights @ scores).argmax() == wanted),
                **{f"acc_top{k}": int(scores[:k].mean(0).argmax() == wanted) for k in (1, 3, 5)},
                "acc_manual": int(votes[ranked.index(PROMPTS[0])] == wanted),
                "acc_mean": np.mean(votes == wanted),
                "acc_oracle": int(wanted in votes),
                "consistency": np.mean([a == b for a, b in combinations(votes, 2)]),
                "acc_uncued": int((weights @ scores).argmax() == wanted),
                "logp": scores[:, wanted].mean(),
            }
        )
        answers = outcomes[f"R/{subject}/{gold}"].answers
        assert answers["acc_top1"] == [OBJECTS[votes[0]]]
        assert set(answers["acc_oracle"]) == {OBJECTS[vote] for vote in votes}


def test_the_optimiser_finds_the_one_good_prompt(fact_probe):
    outcomes, fit = run(fact_probe, knows_only_under_p4)
    best = fit.chosen()["prompts"][0]
    assert (best["prompt"], best["train_acc"]) == ("[X] p4 [Y].", 1)
    assert best["weight"] > 0.85
    assert all(outcome.values["acc"] for outcome in outcomes.values())
    assert np.mean([outcome.values["acc_manual"] for outcome in outcomes.values()]) < 0.5


def test_no_other_weights_have_a_lower_loss(fact_probe):
    stored = run(fact_probe, knows_a_little)[1].chosen()["prompts"]
    tables = [table(knows_a_little, s, [entry["prompt"] for entry in stored]) for s, _ in TRAIN]

    def loss(weights):
        return -np.mean([log_softmax(weights @ t)[i % 4] for i, t in enumerate(tables)])

    found = np.array([entry["weight"] for entry in stored])
    assert all(loss(found) < loss(0.95 * found + 0.05 * corner) + 1e-5 for corner in np.eye(7))


def test_training_skips_test_pairs_and_objects_that_are_no_candidates(fact_probe):
    train = [TEST[0], ("stranger", "elsewhere"), *TRAIN]
    probe = fact_probe(LamaEnsemble, relation(TEST, train=train), train_facts=2)
    assert [item.record.subject for item in probe.training_items("R")] == ["train0", "train1"]


@pytest.mark.parametrize(
    ("kind", "scoring", "kept", "skipped", "merged"),
    [("causal", "cloze", 1, 1, 1), ("causal", "statement", 3, 0, 0), ("masked", "cloze", 3, 0, 0)],
)
def test_a_causal_model_skips_and_merges_prompts(fact_probe, kind, scoring, kept, skipped, merged):
    prompts = ["[X] in [Y].", "[X] in [Y] town.", "[Y] has [X]."]
    outcomes, fit = run(fact_probe, noise, prompts=prompts, kind=kind, scoring=scoring)
    assert len(fit.chosen()["prompts"]) == kept
    assert (fit.counts["prompts_skipped"], fit.counts["prompts_merged"]) == (skipped, merged)
    assert fit.counts["relations_with_one_prompt"] == (kept == 1)
    assert all(("consistency" in o.values) == (kept > 1) for o in outcomes.values())


def test_without_training_facts_prompts_keep_their_order_and_weigh_alike(fact_probe):
    outcomes, fit = run(fact_probe, knows_a_little, train=())
    assert fit.chosen()["prompts"] == [
        {"prompt": prompt, "train_acc": None, "weight": 1 / 7} for prompt in PROMPTS
    ]
    assert fit.counts["relations_without_train_facts"] == 1
    assert all(o.values["acc_top1"] == o.values["acc_manual"] for o in outcomes.values())


def test_without_a_usable_prompt_facts_are_counted_and_not_scored(fact_probe):
    outcomes, fit = run(fact_probe, noise, prompts=["[Y] has [X]."])
    assert fit.counts["relations_without_prompts"] == 1
    assert all((o.values, o.counts) == ({}, {"no_usable_prompt": 1}) for o in outcomes.values())


def test_a_limited_run_fits_on_no_more_than_it_tests_in_each_relation():
    fits = run_task("kprobex_mini_lama", ScriptedModel(noise), limit=9).record.fits
    assert [fit["train_facts"] for fit in fits.values()] == [2, 1, 1, 1, 1, 1, 1, 1]


def test_memory_does_not_grow_with_the_number_of_facts(fact_probe, monkeypatch):
    monkeypatch.setattr(fitting, "_BYTES_IN_MEMORY", 2**18)
    monkeypatch.setitem(asking._SCORES_PER_CALL, "cloze", 2**16)
    vocabulary = (*OBJECTS, *(f"w{number}" for number in range(4000)))

    def peak(facts):
        test, train = ([(f"{split}{i}", "o0") for i in range(facts)] for split in "ab")
        data = relation(test, prompts=PROMPTS, train=train)
        probe = fact_probe(LamaEnsemble, data, vocabulary=vocabulary)
        tracemalloc.start()
        run_probe(probe, DryRun("causal"))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)  # loads SciPy
    assert peak(100) < 1.5 * peak(10)


@pytest.mark.parametrize(
    "task",
    ["kprobex_lama_pararel"]
    + [f"kprobex_lama_paper_{row}" for row in ("mine", "mine_man", "mine_para", "man_para")],
)
def test_each_published_prompt_set_runs_and_reports_the_manual_prompt(published, task):
    plan = load_task(task, relations=["P19"]).plan(limit=1)
    probe, scorer = plan.task.probe, DryRun("masked")
    fit = fit_part(probe, scorer, "P19", plan.training["P19"])
    (outcome,) = probe.score(scorer, plan.items, fit)
    assert len(fit.chosen()["prompts"]) > 5
    assert fit.chosen()["train_facts"] == 1
    assert "acc_manual" in outcome.values
