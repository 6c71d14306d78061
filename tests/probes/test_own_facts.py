"""Facts with several objects, aliases, their own sentences and their own wrong answers."""

import naive
import pytest
import tiny
from probing import ScriptedModel, load_task, noise, run_task, values
from support import ROOT

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.common import digest
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.harness.adapters import open_model

CASES = ROOT / "tests" / "data" / "cases"
LAMA = "kprobe_lama_manual"
DRUGS = {
    "facts": CASES / "drugs.csv",
    "columns": {"subject": "Drug", "object": "Target"},
    "separator": ";",
}


@pytest.fixture
def files(tmp_path):
    def write(**texts):
        for option, text in texts.items():
            (tmp_path / option).write_text(text)
        return {option: tmp_path / option for option in texts}

    return write


def by_gold(result):
    return {outcome.gold: outcome for outcome in result.outcomes}


@pytest.mark.parametrize("task", [LAMA, "kprobe_bear"])
def test_an_object_scores_as_its_best_name(files, task):
    def likes(_, text):
        return -1 if "CD117" in text else -2 if "BCR-ABL" in text else -3

    result = run_task(task, ScriptedModel(likes), **DRUGS, **files(prompts="[X] blocks [Y]."))
    kit, abl = (by_gold(result)[gold] for gold in ("KIT", "BCR-ABL"))
    assert (kit.prediction, kit.values["acc"], kit.values["logp"]) == ("KIT", 1, -1)
    assert kit.details["top"] == [
        *(("KIT", -1), ("BCR-ABL", -2), ("cyclooxygenase", -3), ("thrombin", -3))
    ]
    assert (abl.values["acc"], abl.values.get("acc_filtered", 1)) == (0, 1)
    assert result.record.fits["facts"]["candidates"] == 4


def test_aliases_against_a_naive_scorer(files):
    lm, names = tiny.lm("gpt2"), ["KIT", "c-KIT", "CD117"]
    result = run_task(LAMA, open_model(lm), **DRUGS, **files(prompts="[X] blocks [Y]."))
    best = max((naive.causal_answer(lm, "imatinib blocks ", name) for name in names), key=sum)
    kit = by_gold(result)["KIT"]
    assert dict(kit.details["top"])["KIT"] == pytest.approx(best.sum(), abs=1e-3)
    assert kit.values["logp"] == pytest.approx(best.mean(), abs=1e-3)


def test_an_unreadable_name_leaves_its_object_to_the_aliases(files):
    options = files(facts="subject,object,alias\na,☃,snow\nb,Rome,rome", prompts="[X] in [Y].")
    result = run_task(LAMA, tiny.scorer("bert"), **options)
    assert {word for word, _ in result.outcomes[0].details["top"]} == {"☃", "Rome"}
    assert result.record.counts == {}


def test_an_ensemble_is_fitted_and_tested_with_aliases(files):
    rows = "".join(f"s{n},o{n % 3},alias{n % 3}\n" for n in range(12))
    options = files(facts=f"subject,object,alias\n{rows}", prompts="[X] a [Y].\n[X] b [Y].")

    def knows_aliases_under_b(before, answer):
        subject, word = before.split()
        return -1 if (word, answer) == ("b", f"alias{int(subject[1:]) % 3}") else -2

    result = run_task("kprobe_lama_mined", ScriptedModel(knows_aliases_under_b), **options)
    assert (values(result)["acc"], values(result)["acc_manual"]) == (1, 0)
    assert [entry["train_acc"] for entry in result.record.fits["facts"]["prompts"]] == [1, 0]


@pytest.mark.parametrize(("split", "subject"), [("train", "a"), ("dev", "a"), ("train", "c")])
def test_a_true_object_of_another_split_is_no_error_when_filtered(files, split, subject):
    facts = f"subject,object,split\na,x,test\nb,y,test\n{subject},y,{split}"
    options = files(facts=facts, prompts="[X] in [Y].")
    result = run_task(LAMA, ScriptedModel(lambda _, y: -1 - (y == "x")), **options)
    found = by_gold(result)["x"].values
    assert (found["acc"], found["acc_filtered"]) == (0, subject == "a")
    as_released = digest([Inputs().open("facts", options["facts"]).sha256])
    assert (result.record.signature.inputs["facts"] == as_released) == (subject != "a")


@pytest.mark.parametrize("prompts", [{}, {"prompts": "[X] [Y]."}])
def test_a_fact_s_own_sentence_is_asked(files, prompts):
    model = ScriptedModel(lambda _, answer: -1 - (answer == "milk"))
    result = run_task(LAMA, model, facts=CASES / "own-sentences.jsonl", **files(**prompts))
    assert {(gap.before, gap.after) for gap in model.queries} == {
        *(("A clear sky is ", "."), ("Cows give ", "."))
    }
    # They share a subject, and yet "blue" is no true answer to what cows give.
    assert by_gold(result)["milk"].values["acc_filtered"] == 0


def test_prompts_win_over_a_column_of_questions_unless_that_is_mapped(files, logged):
    options = files(facts="subject,object,question\na,b,Why?\nc,d,", prompts="[X] in [Y].")

    def asked(**more):
        return {item.question for item in load_task(LAMA, **options, **more).probe.items}

    assert asked() == {"a in ___.", "c in ___."}
    assert "ignoring the columns question." in logged.text
    assert asked(columns={"question": "question"}) == {"Q: Why? A: ___.", "c in ___."}


def test_an_ensemble_says_that_it_ignores_own_sentences_and_wrong_answers(files, logged):
    facts = "subject,object,sentence,wrong\na,b,Own ___,x\nc,d,Own ___,y"
    (item,) = load_task("kprobe_lama_mined", **files(facts=facts, prompts="[X] a [Y]")).probe.items
    assert (item.record.prompt, item.record.wrong) == (None, ())
    assert "ignoring the columns sentence, wrong." in logged.text


def test_own_wrong_answers_are_the_only_rivals_and_set_the_chance(files):
    facts = "subject,object,wrong1,wrong2,wrong3\na,p,x,,\nb,q,x,y,best\nc,best,,,"
    scores = {"best": -1, "p": -2, "q": -2, "x": -3, "y": -3}
    model = ScriptedModel(lambda _, answer: scores[answer])
    result = run_task(LAMA, model, **files(facts=facts, prompts="[X] in [Y]."))
    assert {gap.before[0]: set(gap.answers) for gap in model.queries} == {
        "a": {"p", "x"},
        "b": {"q", "x", "y", "best"},
        "c": {"p", "q", "best"},
    }
    found, chance = values(result), (1 / 2 + 1 / 4 + 1 / 3) / 3
    assert found["acc"] == pytest.approx(2 / 3)
    assert found["skill"] == pytest.approx((2 / 3 - chance) / (1 - chance))
    assert "acc_blind" not in found


@pytest.mark.parametrize("task", [LAMA, "kprobe_lama_mined"])
def test_a_causal_model_is_refused_prompts_that_all_have_the_object_first(task):
    options = {"facts": CASES / "capitals.csv", "prompts": CASES / "yfirst-prompt.txt"}
    with pytest.raises(KprobeError, match='scoring: "statement"'):
        run_task(task, ScriptedModel(noise), **options)
    assert run_task(task, ScriptedModel(noise), scoring="statement", **options).outcomes[0].values
    assert run_task(task, ScriptedModel(noise, "masked"), **options).outcomes[0].values


@pytest.mark.parametrize("relation", ["Kind", "relation"])
def test_one_mapping_serves_the_facts_and_their_prompts(files, relation):
    options = files(
        facts="Who,What,Kind\na,b,r1\nc,d,r2",
        prompts=f"{relation},Wording\nr1,[X] one [Y]\nr2,[X] two [Y]",
    )
    columns = {"subject": "Who", "object": "What", "relation": "Kind", "prompt": "Wording"}
    items = load_task(LAMA, columns=columns, **options).probe.items
    assert [item.question for item in items] == ["a one ___", "c two ___"]


def test_bad_facts_are_counted_in_the_run_s_record(files):
    options = files(facts="subject,object\na,b\nc,\nd,e", prompts="[X] in [Y].")
    record = run_task(LAMA, ScriptedModel(noise), max_bad_records=1, **options).record
    assert (record.tested, record.counts) == (2, {"bad_records": 1})


def test_a_subject_that_is_too_long_gets_a_short_message(files):
    options = files(facts=f"subject,object\n{'word ' * 1100},b", prompts="[X] in [Y].")
    with pytest.raises(KprobeError, match="window") as raised:
        run_task(LAMA, tiny.scorer("gpt2"), **options)
    assert len(str(raised.value)) < 500
