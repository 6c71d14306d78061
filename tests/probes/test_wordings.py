"""Facts under several wordings, against calculations from the scores."""

import json
from itertools import permutations

import numpy as np
import pytest
import tiny
from probing import ScriptedModel, noise, run_task, values
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from lm_eval_kprobe import evaluate

PROMPTS = ["[X] lies in [Y].", "[X] is part of [Y].", "[X] belongs to [Y]."]
OBJECTS = ["Asia", "Europe", "Peru"]
FACTS = [(f"Town{n}", OBJECTS[n % 3]) for n in range(20)]


@pytest.fixture
def ask(tmp_path):
    """Run a probe on a user's facts and prompts."""

    def run(probe, model, prompts=PROMPTS, wrong=None, **options):
        rows = [{"relation": "in", "subject": s, "object": o} for s, o in FACTS]
        files = {
            "facts": [row | {"wrong": wrong} if wrong else row for row in rows],
            "prompts": [{"relation": "in", "prompt": prompt} for prompt in prompts],
        }
        for name, records in files.items():
            options[name] = str(tmp_path / f"{name}.json")
            (tmp_path / f"{name}.json").write_text(json.dumps(records))
        (task := tmp_path / "own.yaml").write_text(f"task: own\nprobe: {probe}\n")
        return evaluate(model, task, options=options)

    return run


def statement_score(text):
    """Prefer true statements, with so much noise that the wordings often disagree."""
    words = text.rstrip(".").split()
    return noise(text) + 2 * ((words[0], words[-1]) in FACTS) - 2


def knows_a_little(before, answer):
    return statement_score(f"{before}{answer}.") if before else statement_score(answer)


SCORES = np.array(
    [
        [[statement_score(p.replace("[X]", s).replace("[Y]", o)) for o in OBJECTS] for p in PROMPTS]
        for s, _ in FACTS
    ]
)
ANSWERS, GOLDS = SCORES.argmax(axis=2), np.array([OBJECTS.index(o) for _, o in FACTS])
RIGHT = GOLDS[:, None] == ANSWERS


@pytest.mark.parametrize("probe", ["lama_wordings", "bear_wordings"])
def test_accuracies_and_their_blind_levels(ask, probe):
    result = ask(probe, ScriptedModel(knows_a_little))
    swapped = np.array([ANSWERS[a] == GOLDS[b] for a, b in permutations(range(len(FACTS)), 2)])
    expected = {
        "acc_mean": RIGHT.mean(),
        "acc_all": RIGHT.all(axis=1).mean(),
        "acc_blind": swapped.mean(),
        "acc_all_blind": swapped.all(axis=1).mean(),
        "skill": (RIGHT.mean() - swapped.mean()) / (1 - swapped.mean()),
    }
    assert 0 < expected["acc_all_blind"] < expected["acc_all"] < expected["acc_mean"] < 1
    assert {name: values(result)[name] for name in expected} == pytest.approx(expected)
    assert result.record.tested == len(FACTS)


def test_confidence_is_the_best_statement_s_share_under_each_wording(ask):
    found = values(ask("bear_wordings", ScriptedModel(knows_a_little)))
    confidence, right = softmax(SCORES, axis=2).max(axis=2).ravel(), RIGHT.ravel()
    gaps = [(confidence - right)[part].mean() for part in np.split(np.argsort(confidence), 10)]
    assert found["calibration_error"] == pytest.approx(np.abs(gaps).mean())
    assert found["confidence_auc"] == pytest.approx(roc_auc_score(right, confidence))
    assert found["acc"] == found["acc_mean"]


def test_bear_s_confidence_is_that_of_its_first_template(published):
    options = {"relations": ["P30"], "test_facts": 8}
    one, three = (
        run_task(task, ScriptedModel(noise), **options).outcomes
        for task in ("kprobe_bear", "kprobex_core_facts")
    )
    assert [(o.values["confidence"], o.values["acc"]) for o in one] == [
        (o.values["confidence_1"], o.values["acc_1"]) for o in three
    ]


def test_a_tie_is_wrong_and_earns_no_blind_credit(ask):
    def rule(before, answer):
        return -1 if "lies in" in before or answer == "Asia" else -2

    result = ask("lama_wordings", ScriptedModel(rule))
    found = [values(result)[name] for name in ("acc_mean", "acc_blind", "acc_all", "skill")]
    assert found == pytest.approx([7 / 20 * 2 / 3] * 2 + [0, 0])
    assert result.record.counts == {"tied": 20}


def test_a_wording_that_a_causal_model_cannot_continue_is_counted(ask):
    result = ask("lama_wordings", ScriptedModel(knows_a_little), [*PROMPTS, "[Y] holds [X]."])
    assert result.record.counts == {"prompts_unused": 1}
    assert result.record.fits["in"]["prompts"] == PROMPTS
    assert values(result)["acc_mean"] == pytest.approx(RIGHT.mean())


def test_with_their_own_wrong_answers_facts_have_the_chance_of_a_guess(ask):
    found = values(ask("lama_wordings", ScriptedModel(noise), wrong=["Mars", "Io", "Titan"]))
    assert found["skill"] == pytest.approx((found["acc_mean"] - 1 / 4) / (3 / 4))
    assert not {"acc_blind", "acc_all_blind"} & found.keys()


def test_pruning_changes_no_answer(ask):
    pruned, whole = (ask("lama_wordings", tiny.lm("gpt2"), scorer=s) for s in ("auto", "unpruned"))
    assert [o.answers for o in pruned.outcomes] == [o.answers for o in whole.outcomes]
    assert values(pruned) == pytest.approx(values(whole), abs=1e-5)
