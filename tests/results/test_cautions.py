from dataclasses import replace

import pytest
from stored_runs import write_run

from lm_eval_kprobe.results.notes import cautions
from lm_eval_kprobe.results.store import read_run
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome, with_skill


@pytest.fixture
def warnings(tmp_path):
    def find(groups, golds, predictions, **record):
        rows = enumerate(zip(groups, golds, predictions, strict=True))
        outcomes = [Outcome(str(i), r, "", g, p, {"acc": float(g == p)}) for i, (r, g, p) in rows]
        outcomes = [replace(o, counts={"tied": o.prediction is None}) for o in outcomes]
        folder = write_run(tmp_path, {"t": outcomes}, metrics=with_skill(standard.BEAR), **record)
        return cautions(read_run(folder).tasks["t"], outcomes)

    return find


def test_a_model_that_knows_is_not_warned_of_even_if_most_answers_are_alike(warnings):
    golds = "a" * 31 + "bcdef"
    assert warnings("P" * 36, golds, golds) == []


def test_nearly_one_answer_is_counted(warnings):
    found = warnings("P" * 36, "abcdef" * 6, "a" * 31 + "bcdef")
    assert found[0] == "31 of 36 predictions are one answer, 'a'."


def test_one_answer_per_relation_is_counted_and_is_not_above_chance(warnings):
    alike, chance = warnings("PQR" * 12, "aabb" * 9, "abc" * 12)
    assert alike == "36 of 36 predictions are the same answer as the rest of their relation."
    assert "36 items show, the result is not above chance: skill is 0.00 (95%" in chance


def test_ties_are_named_as_ties(warnings):
    assert warnings("P" * 10, "ab" * 5, [None] * 10)[0] == "10 of 10 predictions are ties."


def test_a_relation_with_one_candidate_is_named_and_has_no_skill(warnings):
    lone, undefined = warnings("P" * 9, "a" * 9, "a" * 9, fits={"P": {"candidates": 1}})
    assert lone.startswith("There is only one candidate answer in P,")
    assert undefined.startswith("These items do not define skill.")
