import naive
import pytest
import tiny
from probing import ScriptedModel, load_task, run_task, values

from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.probes.sentences import shared_ending


@pytest.fixture
def cats(monkeypatch):
    def serve(*lines):
        file = InputFile("cats", "\n".join(lines).replace("|", "\x01").encode())
        monkeypatch.setattr(Inputs, "published", lambda *_: file)

    return serve


@pytest.mark.parametrize(
    ("family", "score"), [("gpt2", naive.causal_sentence), ("bert", naive.pseudo_likelihood)]
)
def test_the_sentence_with_the_best_mean_wins(cats, family, score):
    texts = ["Fish can swim.", "Fish can fly very well indeed.", "Eagles can swim."]
    cats("|".join(["1", *texts]))
    lm = tiny.lm(family)
    (outcome,) = run_task("kprobe_cats_smr", open_model(lm)).outcomes
    means = [score(lm, text).mean() for text in texts]
    assert outcome.details["scores"] == pytest.approx(means, abs=2e-4)
    assert outcome.prediction == texts[means.index(max(means))]
    assert (outcome.values["logp"], outcome.values["chance"]) == pytest.approx((means[1], 1 / 3))


def test_equal_sentences_tie_and_lose(cats):
    cats("0|The same words.|The same words.")
    result = run_task("kprobe_cats_sm", tiny.scorer("gpt2"))
    assert (values(result)["acc"], result.record.counts) == (0, {"tied": 1})


def test_partial_scoring_reads_only_what_follows_the_difference(cats):
    cats("0|It fell, as the cat was big.|It fell, as the bat was big.", "0|It is hot|It is not")
    result = run_task("kprobex_wsc_partial", scorer := ScriptedModel(lambda *_: -1))
    assert [(s.given, *s.pieces) for s in scorer.queries] == [
        ("It fell, as the cat", " was big."),
        ("It fell, as the bat", " was big."),
        ("", "It is hot"),
        ("", "It is not"),
    ]
    assert result.record.counts["scored_whole"] == 1
    assert shared_ending(["He saw the cat.", "He saw the bat."]) == "."


def test_dual_metrics(cats):
    cats("0|good|bad|1|bad|good", "0|good|bad|0|bad|good", "1|good|bad|0|bad|good", "0|x|y|0|x|y")
    result = run_task("kprobe_dual_add", ScriptedModel(lambda _, word: -1 - (word == "bad")))
    shares = {"acc": 0.5, "acc_dual": 0.25, "acc_both": 0.25, "consistency": 0.5}
    assert values(result) == shares | {"acc_contrast": 0.25, "logp": -11 / 8, "skill": -0.5}


@pytest.mark.parametrize("task", ["kprobe_dual_sub", "kprobe_cats_sm"])
def test_a_limit_draws_from_the_whole_file(published, task):
    loaded = load_task(task)
    lines = [int(item.id) for item in loaded.plan(limit=12).items]
    assert {3 * (line - 1) // len(loaded.probe.items) for line in lines} == {0, 1, 2}


def test_contributions_align_the_words_and_q_sums_the_shared_ones(cats):
    cats("1|a very tall cat ran|a dog ran|0|b|c")

    def rule(before, word):
        return -5 if (word, before) == (" ran", "a very tall cat") else -1

    (outcome,) = run_task("kprobe_dual_sub", ScriptedModel(rule)).outcomes
    original = outcome.details["original"]
    assert original["words"] == [("a", "a", 0), ("dog", "very tall cat", 2), ("ran", "ran", 4)]
    assert original["Q"] == 4


@pytest.mark.parametrize("task", ["kprobe_dual_sub", "kprobe_cats_ca"])
def test_twins_in_the_file_stay_together_to_share_their_beginnings(published, task):
    result = run_task(task, scorer := ScriptedModel(lambda *_: -1), limit=12)
    asked = [sentence.text for sentence in scorer.queries]
    by_line = sorted(result.outcomes, key=lambda outcome: int(outcome.id))
    places = [asked.index(outcome.question.partition(" | ")[0]) for outcome in by_line]
    assert places == sorted(places)
