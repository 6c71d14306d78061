import naive
import numpy as np
import pytest
import tiny
from probing import ScriptedModel, load_task, noise, relation, run_probe, run_task

from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.probes.facts.lama_bear import Lama
from lm_eval_kprobe.stats.standard import is_cued

PREFERENCE = {"Asia": -1, "Europe": -2, "Africa": -3}


def test_another_true_object_is_an_error_unless_filtered(fact_probe):
    facts = [("Turkey", "Europe"), ("Turkey", "Asia"), ("Chad", "Africa"), ("Mali", "Africa")]
    scorer = ScriptedModel(lambda _, answer: PREFERENCE[answer])
    outcomes, _ = run_probe(fact_probe(Lama, relation(facts)), scorer)
    turkey, chad = outcomes["R/Turkey/Europe"], outcomes["R/Chad/Africa"]
    assert turkey.prediction == "Asia"
    wrong = {"acc": 0, "acc_uncued": 0, "p10": 1}
    assert turkey.values == wrong | {"acc_filtered": 1, "mrr": 1 / 2, "acc_majority": 0, "logp": -2}
    assert chad.values == wrong | {"acc_filtered": 0, "mrr": 1 / 3, "acc_majority": 1, "logp": -3}


def test_a_fact_whose_answer_is_in_the_subject_is_left_out_of_acc_uncued(fact_probe):
    facts = relation([("Eurasian Plate", "Asia"), ("Laos", "Asia"), ("Chad", "Africa")])
    outcomes, _ = run_probe(fact_probe(Lama, facts), ScriptedModel(lambda _, y: PREFERENCE[y]))
    uncued = {name.split("/")[1]: o.values.get("acc_uncued") for name, o in outcomes.items()}
    assert uncued == {"Eurasian Plate": None, "Laos": 1, "Chad": 0}


def test_a_model_that_scores_everything_alike_gets_nothing_right(fact_probe):
    probe = fact_probe(Lama, relation((f"s{i}", f"o{i}") for i in range(11)))
    outcomes, _ = run_probe(probe, ScriptedModel(lambda *_: -1))
    for outcome in outcomes.values():
        assert (outcome.values["acc"], outcome.values["p10"], outcome.prediction) == (0, 0, None)
        assert outcome.counts == {"tied": 1}


def test_colliding_and_unreadable_answers_never_win_and_are_counted(fact_probe):
    facts = [("a", "Turkey"), ("b", "turkey"), ("c", "\N{SNOWMAN}")]
    outcomes, fits = run_probe(fact_probe(Lama, relation(facts)), tiny.scorer("bert"))
    assert [outcome.values["acc"] for outcome in outcomes.values()] == [0, 0, 0]
    assert outcomes["R/a/Turkey"].counts == {"gold_collides": 1, "tied": 1}
    assert outcomes["R/c/\N{SNOWMAN}"].counts["gold_unreadable"] == 1
    assert fits["R"].chosen()["candidates_dropped"] == 1


def test_the_vocabulary_drops_what_is_not_one_token_and_reports_it(fact_probe):
    facts = relation([("a", "Paris"), ("b", "Ouagadougou")])
    probe = fact_probe(Lama, facts, vocabulary=("Paris", "Ouagadougou", "turkey"))
    outcomes, fits = run_probe(probe, tiny.scorer("gpt2"))
    dropped = outcomes["R/b/Ouagadougou"]
    assert (dropped.values, dropped.counts) == ({}, {"gold_not_in_vocabulary": 1})
    assert {word for word, _ in outcomes["R/a/Paris"].details["top"]} == {"Paris", "turkey"}
    assert (fits["R"].chosen()["candidates"], fits["R"].chosen()["candidates_dropped"]) == (2, 1)


@pytest.mark.parametrize(
    ("family", "scoring", "expected"),
    [
        ("gpt2", "cloze", lambda lm, y: naive.causal_answer(lm, "Peru is in ", y)),
        ("bert", "cloze", lambda lm, y: naive.masked_answer(lm, "Peru is in ", y, ".")),
        ("gpt2", "statement", lambda lm, y: naive.causal_sentence(lm, f"Peru is in {y}.")),
        ("bert", "statement", lambda lm, y: naive.pseudo_likelihood(lm, f"Peru is in {y}.")),
    ],
)
def test_an_answer_s_score_follows_the_protocol(fact_probe, family, scoring, expected):
    lm, answers = tiny.lm(family), ["South America", "Ouagadougou"]
    probe = fact_probe(Lama, relation(zip(["Peru", "x"], answers, strict=True)), scoring=scoring)
    outcomes, _ = run_probe(probe, open_model(lm))
    logged = dict(outcomes["R/Peru/South America"].details["top"])
    total = np.mean if (family, scoring) == ("bert", "cloze") else np.sum
    assert logged == pytest.approx({y: total(expected(lm, y)) for y in answers}, abs=1e-3)
    logp = outcomes["R/Peru/South America"].values["logp"]
    assert logp == pytest.approx(expected(lm, "South America").mean(), abs=1e-3)


def test_candidates_come_from_the_whole_test_set(fact_probe):
    scorer = ScriptedModel(lambda _, answer: PREFERENCE[answer])
    run_probe(fact_probe(Lama, relation(zip("abc", PREFERENCE, strict=True)), test_facts=1), scorer)
    assert [gap.answers for gap in scorer.queries] == [("Africa", "Asia", "Europe")]


def test_t_rex_is_whole_with_its_repeats_and_a_limit_mixes_relations(published):
    items = load_task("kprobe_lama_manual").probe.items
    assert len({item.id for item in items}) == len(items) == 34_039
    assert sum("#" in item.id.rpartition("/")[2] for item in items) == 22
    assert len({item.group for item in items[:41]}) == 41
    assert sum(not is_cued(item.record.subject, item.gold) for item in items) == 29_289


def test_bear_scores_capitalised_statements_from_its_own_answer_list(published):
    probe = load_task("kprobe_bear", relations=["P105"], test_facts=30).probe
    run_probe(probe, scorer := ScriptedModel(lambda *_: -1))
    assert all(sentence.text[0].isupper() for sentence in scorer.queries)
    assert len(scorer.queries) == 30 * 5


@pytest.mark.parametrize("task", ["lama_manual", "lama_mined", "lama_paraphrased", "bear"])
def test_a_model_that_ignores_its_input_has_no_skill_and_is_warned_of(published, task, caplog):
    def likes_its_words(_, text):
        return sum(noise(word.lower()) for word in text.strip(".").split())

    options = {"relations": ["P30", "P103", "P413"], "test_facts": 10}
    options |= {} if task in ("lama_manual", "bear") else {"train_facts": 2}
    found = run_task(f"kprobe_{task}", ScriptedModel(likes_its_words), **options).metrics
    assert (found["skill"].value, found["acc_blind"].value) == (
        0,
        pytest.approx(found["acc"].value),
    )
    assert "30 of 30 predictions are the same answer" in caplog.text
    assert "is not above chance" in caplog.text


def test_a_relation_with_one_candidate_is_warned_of_and_gives_no_skill(published, tmp_path, caplog):
    (file := tmp_path / "facts.csv").write_text("relation,subject,object\nP30,a,Asia\nP30,b,Asia")
    found = run_task("kprobe_lama_manual", ScriptedModel(noise), facts=str(file)).metrics
    assert (found["acc"].value, np.isnan(found["skill"].value)) == (1, True)
    assert "only one candidate answer in P30" in caplog.text
