"""Each probe on a user's file."""

import json

import pytest
from probing import ScriptedModel, load_task, noise, run_task, values

from lm_eval_kprobe import KprobeError

FACTS = "subject,object\n" + "".join(f"s{number},o{number % 3}\n" for number in range(12))
NO_ENCODER = {"selection": "random", "order": "random"}


@pytest.fixture
def files(tmp_path):
    """Write each text to a file, and return the options that name the files."""

    def write(**texts):
        for option, text in texts.items():
            (tmp_path / option).write_text(text if isinstance(text, str) else json.dumps(text))
        return {option: str(tmp_path / option) for option in texts}

    return write


def test_one_prompt_tests_every_fact_and_an_ensemble_a_recorded_half(files, logged):
    options = files(facts=FACTS, prompts="[X] a [Y].\n[X] b [Y].")
    single = run_task("kprobe_lama_manual", ScriptedModel(noise), **options).record
    assert (single.tested, single.counts) == (12, {"prompts_unused": 1})
    ensemble = run_task("kprobe_lama_mined", ScriptedModel(noise), seed=5, **options).record
    assert (ensemble.tested, ensemble.fits["facts"]["train_facts"]) == (6, 6)
    assert ensemble.signature.options["seed"] == 5
    assert set(ensemble.signature.inputs) == set(ensemble.own_files) == {"facts", "prompts"}
    assert "all are tested" in logged.text
    assert "seed 5 divides" in logged.text


def test_a_split_field_decides_what_is_tested(files):
    facts = "subject,object,split\na,x,Test\nb,x,train\nc,x,validation\n"
    for task in ("kprobe_lama_manual", "kprobe_lama_mined"):
        items = load_task(task, **files(facts=facts, prompts="[X] in [Y].")).probe.items
        assert [item.record.subject for item in items] == ["a"]


def test_own_facts_and_own_prompts_each_combine_with_the_published_ones(files, published):
    (item,) = load_task(
        "kprobe_lama_manual", **files(facts="sub,obj,relation\nAda,Bath,P19")
    ).probe.items
    assert item.question.startswith("Ada was born")
    items = load_task(
        "kprobe_lama_manual", **files(prompts="relation,prompt\nP30,[X] on [Y]")
    ).probe.items
    assert (len(items), items[0].question.endswith(" on ___")) == (975, True)
    with pytest.raises(KprobeError, match="no published prompt for facts"):
        load_task("kprobe_lama_manual", **files(facts=FACTS))


def test_a_relation_without_a_prompt_is_an_error(files):
    with pytest.raises(KprobeError, match="No prompt is given for the relation 'facts'"):
        load_task("kprobe_lama_manual", **files(facts=FACTS, prompts="relation,prompt\nr,[X] [Y]"))


def saved_fit(*prompts):
    entries = [{"prompt": text, "train_acc": 0.5, "weight": weight} for text, weight in prompts]
    return {
        "format_version": 1,
        "model": "other",
        "fingerprint": "",
        "training_facts": [],
        "relations": {"facts": entries},
    }


def test_another_model_s_fit_is_used_as_it_is_and_named(files):
    fit = saved_fit(("[X] likes [Y].", 0.1), ("[X] hates [Y].", 0.9))
    scorer = ScriptedModel(
        lambda before, y: -1 - ((y == "o0") != ("likes" in before)) - (y == "o2")
    )
    result = run_task(
        "kprobe_lama_mined", scorer, **files(facts=FACTS, prompts="[X] a [Y].", fit=fit)
    )
    assert {outcome.prediction for outcome in result.outcomes} == {"o1"}
    assert result.record.fits["facts"]["fitted_with"] == "other"
    assert len(scorer.queries) == 6 * 3
    assert "fit" in result.record.signature.inputs


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (saved_fit(("[Y] has [X].", 1)), "causal model cannot continue"),
        (saved_fit(("[X] has [Y].", 0)), "sum to 1"),
        (saved_fit() | {"relations": {}}, "no fit for facts"),
        (saved_fit() | {"format_version": 2}, "needs a newer"),
    ],
)
def test_a_fit_that_cannot_be_used_as_it_is_is_refused(files, fit, message):
    options = files(facts=FACTS, prompts="[X] a [Y].", fit=fit)
    with pytest.raises(KprobeError, match=message):
        run_task("kprobe_lama_mined", ScriptedModel(noise), **options)


def flat(number, **fields):
    return {"prompt": f"S{number} is", "ground_truth": "old", "target_new": "new"} | fields


def test_a_neighbour_is_judged_and_demonstrated_by_its_own_answer(files, published):
    edits = [flat(n, locality_prompt=f"N{n} is", locality_ground_truth=f"own{n}") for n in (0, 1)]
    scorer = ScriptedModel(lambda _, answer: -1 if answer.startswith("own") else -2)
    result = run_task("kprobe_counterfact_ike", scorer, **files(edits=edits), **NO_ENCODER)
    assert (result.record.tested, values(result)["ns"]) == (2, 1)
    assert any("Prompt: N1 is own1\n" in gap.before for gap in scorer.queries)


def test_a_metric_without_prompts_is_left_out_and_said_to_be(files, published, logged):
    result = run_task("kprobe_counterfact_prompt", ScriptedModel(noise), **files(edits=[flat(0)]))
    assert list(result.metrics) == ["es", "em", "logp", "prob_drop", "forgotten", "skill"]
    assert [metric.name for metric in result.record.metrics if metric.headline] == ["es"]
    assert "no paraphrases, so ps, pm, score, selectivity are left out" in logged.text


@pytest.mark.parametrize(
    ("fields", "options", "tested"),
    [
        ([{"case_id": 5}, {"case_id": 2500}], {}, ["5", "2500"]),
        ([{"case_id": 5}, {"case_id": 2500}], {"test_cases": 6}, ["5"]),
        ([{"split": "train"}, {"split": "test"}], {}, ["1"]),
    ],
)
def test_which_flat_edits_are_tested(files, fields, options, tested):
    edits = [flat(number, **more) for number, more in enumerate(fields)]
    task = load_task("kprobe_counterfact_base", **files(edits=edits), **options)
    assert [item.id for item in task.probe.items] == tested


def test_ike_with_an_empty_pool_is_an_error(files):
    with pytest.raises(KprobeError, match="No record is left to demonstrate"):
        load_task("kprobe_counterfact_ike", test_cases=9, **files(edits=[flat(0)]), **NO_ENCODER)


TRIPLES = "relation,head,tail,label,split\n" + "".join(
    f"IsA,{head},{tail},{label},{split}\n"
    for head, split in [("cat", "test"), ("dog", "dev")]
    for tail, label in [("pet", "yes"), ("car", "no")]
)


def test_own_triples_are_tested_and_set_the_threshold(files):
    scorer = ScriptedModel(lambda _, text: -1 if "pet" in text else -3)
    result = run_task(
        "kprobe_commonsense_lm", scorer, sentences="template", **files(triples=TRIPLES)
    )
    assert values(result) == {"auc": 1, "f1": 1, "acc": 1, "logp": -1, "skill": 1}
    assert (result.record.tested, result.record.fits["all"]["dev_triples"]) == (2, 2)


def test_tasks_that_cannot_use_the_triples_say_why(files):
    hits = load_task("kprobe_commonsense_hits", **files(triples=TRIPLES)).probe
    assert [item.gold for item in hits.items] == ["pet"]
    with pytest.raises(KprobeError, match="finds nothing to test"):
        load_task("kprobe_commonsense_opposites", **files(triples=TRIPLES))
    with pytest.raises(KprobeError, match="line 1: field 'label' is missing"):
        load_task("kprobe_commonsense_pmi", sentences="concat", **files(triples="IsA,cat,pet"))


def test_own_choices_and_pairs(files):
    options = files(
        choices="right,wrong\nyes,no", pairs="right,wrong,dual_right,dual_wrong\nyes,no,no,yes"
    )
    scorer = ScriptedModel(lambda _, text: -1 - (text == "no"))
    assert values(run_task("kprobe_cats_ca", scorer, **options))["acc"] == 1
    assert values(run_task("kprobe_dual_add", scorer, **options))["acc_dual"] == 0
