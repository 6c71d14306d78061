import math
import tracemalloc
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import naive
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from probing import ScriptedModel, load_task, noise, run_probe, run_task, values
from sklearn.metrics import roc_auc_score

from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.triples import Triple, read_known_triples
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.auxiliary import AuxiliaryModel
from lm_eval_kprobe.models.queries import Scores
from lm_eval_kprobe.probes.commonsense import tails
from lm_eval_kprobe.probes.commonsense.triples import Likelihood, best_threshold, pmi_terms
from lm_eval_kprobe.wording import SLOTS, SentenceMaker, read_patterns


def word(method, *triple):
    return SentenceMaker(method, "judge", Inputs()).word([Triple(*triple)])[0]


def test_every_relation_has_several_templates_and_the_first_ends_in_the_tail():
    patterns = read_patterns(Inputs())
    assert len(patterns) == 36
    for options in patterns.values():
        assert len(options) > 1
        assert options[0][-2:] in (SLOTS["tail"] + ".", SLOTS["bare_tail"] + ".")
        for pattern in options:
            for role in ("head", "tail"):
                assert pattern.count(SLOTS[role]) + pattern.count(SLOTS[f"bare_{role}"]) == 1


def test_the_published_relations_are_those_with_templates(published):
    assert {t.relation for t in read_known_triples(Inputs())} == set(read_patterns(Inputs()))


@pytest.mark.parametrize(
    ("method", "triple", "text"),
    [
        ("concat", ("UsedFor", "oven", "bake bread"), "Oven used for bake bread."),
        ("template", ("UsedFor", "oven", "bake bread"), "Oven is used for bake bread."),
        ("grammar", ("UsedFor", "oven", "bake bread"), "An oven is used for baking bread."),
        ("grammar", ("HasA", "spider", "eight leg"), "A spider has eight legs."),
        ("grammar", ("CapableOf", "you", "swim"), "You can swim."),
        ("grammar", ("IsA", "{{ 1 + 1 }}", "sum"), "{{ 1 + 1 }} is a kind of sum."),
    ],
)
def test_the_ways_to_make_a_sentence(method, triple, text):
    assert word(method, *triple).text == text


def test_an_entity_s_span_is_its_own_words_even_if_the_template_has_them():
    wording = word("grammar", "AtLocation", "place", "map")
    assert wording.text == "A good place to find a place is the map."
    assert (wording.span("head"), wording.span("tail")) == ((23, 28), (36, 39))


def test_coherency_picks_the_likeliest_wording_once_per_model(monkeypatch, tmp_path):
    favourite = "You can find an owl in the barn."
    judge = ScriptedModel(lambda _, text: -1 if text == favourite else -2)
    monkeypatch.setenv("KPROBE_CACHE", str(tmp_path))
    monkeypatch.setattr(
        "lm_eval_kprobe.wording.load_coherency_model", lambda _: AuxiliaryModel(judge, "weights")
    )
    assert word("coherency", "AtLocation", "owl", "barn").text == favourite
    asked = len(judge.queries)
    assert word("coherency", "AtLocation", "owl", "barn").text == favourite
    assert len(judge.queries) == asked
    monkeypatch.setattr(
        "lm_eval_kprobe.wording.load_coherency_model", lambda _: AuxiliaryModel(judge, "retrained")
    )
    word("coherency", "AtLocation", "owl", "barn")
    assert len(judge.queries) == 2 * asked


def test_causal_pmi_follows_its_formula():
    lm = tiny.lm("gpt2")

    def likelihood(head, tail):
        return naive.causal_sentence(lm, f"{head} is used for {tail}.").sum()

    both, head = likelihood("An oven", "baking"), likelihood("An oven", "something")
    tail, neither = likelihood("Something", "baking"), likelihood("Something", "something")
    terms = pmi_terms(open_model(lm), [word("grammar", "UsedFor", "oven", "baking")])
    expected = [((both - head) + (both - tail)) / 2, ((tail - neither) + (head - neither)) / 2]
    assert np.ravel(terms[:2]) == pytest.approx(expected, abs=1e-3)


def test_masked_pmi_follows_its_formula():
    lm, wording = tiny.lm("bert"), word("grammar", "AtLocation", "place", "old atlas")
    head, tail = wording.span("head"), wording.span("tail")
    expected = [
        np.mean([naive.greedy_unmasking(lm, wording.text, *spans) for spans in directions])
        for directions in ([(tail,), (head,)], [(tail, head), (head, tail)])
    ]
    assert np.ravel(pmi_terms(open_model(lm), [wording])[:2]) == pytest.approx(expected, abs=1e-3)


def test_lambda_weighs_the_conditional_term():
    result = run_task("kprobex_mini_pmi", ScriptedModel(noise), **{"lambda": 3})
    label, conditional, marginal = (
        np.array([outcome.values[name] for outcome in result.outcomes])
        for name in ("label", "conditional", "marginal")
    )
    assert values(result)["auc"] == pytest.approx(roc_auc_score(label, 3 * conditional - marginal))
    assert values(result)["auc_pmi"] == pytest.approx(roc_auc_score(label, conditional - marginal))


def test_the_mixture_splits_the_scores_without_their_labels():
    probe = load_task("kprobex_mini_pmi").probe
    outcomes = [
        item.outcome(values={"conditional": 9 * (i < 20) + noise(i) / 5, "marginal": 0})
        for i, item in enumerate(probe.items)
    ]
    finished, _ = probe.finish(outcomes)
    assert [o.prediction for o in finished] == ["true"] * 20 + ["false"] * 44


def test_the_aic_search_keeps_the_largest():
    probe = load_task("kprobex_mini_pmi", **{"lambda": "aic"}).probe
    # Two clusters fit well and so have a low AIC, except at lambda 2, where they cancel out.
    outcomes = [
        item.outcome(values={"conditional": 500 * (i % 2), "marginal": 1000 * (i % 2) + noise(i)})
        for i, item in enumerate(probe.items)
    ]
    assert probe.finish(outcomes)[1].chosen() == {"lambda": 2}


def test_equal_scores_leave_f1_undefined_and_auc_at_chance():
    result = run_task("kprobex_mini_pmi", ScriptedModel(lambda *_: -1))
    assert math.isnan(values(result)["f1"])
    assert (values(result)["auc"], result.record.counts) == (0.5, {"unclassified": 64})


def test_a_limit_mixes_labels_and_relations():
    items = load_task("kprobex_mini_pmi").plan(limit=6).items
    assert [item.gold for item in items] == ["true", "false"] * 3
    assert len({item.group for item in items}) == 3


def test_the_threshold_comes_from_the_dev_triples_alone():
    setup, options = Likelihood.setup_type(data="mini"), Likelihood.options_type(sentences="concat")
    probe = Likelihood(setup, options, Inputs())
    true_in_dev = [item.record for item in probe.training_items("all") if item.record.is_true]
    texts = {word("concat", t.relation, t.head, t.tail).text for t in true_in_dev}
    outcomes, fits = run_probe(probe, ScriptedModel(lambda _, text: -1 if text in texts else -3))
    assert fits["all"].chosen() == {"threshold": -2, "dev_triples": 16}
    assert {outcome.prediction for outcome in outcomes.values()} == {"false"}


@pytest.fixture
def known(monkeypatch):
    rows = [("Synonym", "big", "w00"), ("Synonym", "big", "w05"), ("Synonym", "big", "w15")]
    rows += [("Synonym", "big", "very large"), ("Antonym", "big", "w19"), ("Antonym", "hot", "w01")]
    rows += [("Synonym", "big", "big")]
    rows += [("IsA", f"head{i}", f"w{i:02}") for i in range(20)]
    monkeypatch.setattr(tails, "read_known_triples", lambda _: [Triple(*row) for row in rows])


def in_order_unless_opposite(before, answer):
    return int(answer[1:]) * (1 if "opposite" in before else -1) - 20


def test_hits_are_the_share_of_gold_tails_in_the_top_k(known):
    result = run_task("kprobe_commonsense_hits", ScriptedModel(in_order_unless_opposite))
    big = next(outcome for outcome in result.outcomes if outcome.id == "Synonym/big")
    logp = np.mean([in_order_unless_opposite(big.question, gold) for gold in big.golds])
    hits = {"hits1": 1 / 3, "hits10": 2 / 3, "hits100": 1}
    assert big.values == pytest.approx(hits | {"logp": logp})
    assert (len(big.golds), big.answers["hits10"]) == (3, [f"w{n:02}" for n in range(10)])
    assert values(result)["hits10"] == pytest.approx((2 / 3 + 1 / 2 + 1 / 2) / 3)
    assert values(result)["hits10_micro"] == pytest.approx((2 / 3 + 1 + 10) / 23)
    assert result.record.counts == {"tails_equal_to_head": 1, "tails_of_several_words": 1}


def test_tails_outside_the_candidates_are_counted_and_ties_go_by_spelling(known, monkeypatch):
    monkeypatch.setattr(tails, "_CANDIDATES", 2)
    probe = load_task("kprobe_commonsense_hits").probe
    (query,) = next(item for item in probe.items if item.id == "Synonym/big").record
    assert query.gap.answers == query.golds == ("w00", "w05")
    assert probe.counts["gold_not_a_candidate"] == 1


def test_opposites_compare_the_two_rankings_of_heads_that_have_both(known):
    result = run_task("kprobe_commonsense_opposites", ScriptedModel(in_order_unless_opposite))
    assert [outcome.id for outcome in result.outcomes] == ["Synonym/Antonym/big"]
    assert {name: v for name, v in values(result).items() if name != "logp"} == pytest.approx(
        {"overlap1": 0, "overlap10": 0, "overlap100": 20 / 100, "wrong_hits10": (1 / 3 + 0) / 2}
    )


@pytest.mark.parametrize("rule", [lambda _, answer: -int(answer[1:]), lambda *_: -1])
def test_ignoring_the_relation_or_scoring_everything_alike_is_full_overlap(known, rule):
    result = values(run_task("kprobe_commonsense_opposites", ScriptedModel(rule)))
    assert (result["overlap1"], result["overlap10"]) == (1, 1)


@pytest.mark.parametrize(("longer_total", "winner"), [(-19, "A dog"), (-21, "Dog")])
def test_coherency_divides_by_the_fifth_root_of_the_length(
    monkeypatch, tmp_path, longer_total, winner
):
    table = {"Dog is a kind of pet.": (-10, 1), "A dog is a kind of pet.": (longer_total, 32)}

    def score_sentences(sentences):
        entries = (table.get(sentence.text, (-99, 1)) for sentence in sentences)
        return [Scores(np.array([total]), np.array([length])) for total, length in entries]

    judge = AuxiliaryModel(SimpleNamespace(score_sentences=score_sentences), "weights")
    monkeypatch.setenv("KPROBE_CACHE", str(tmp_path))
    monkeypatch.setattr("lm_eval_kprobe.wording.load_coherency_model", lambda _: judge)
    assert word("coherency", "IsA", "dog", "pet").text == f"{winner} is a kind of pet."
    next(filter(Path.is_file, tmp_path.rglob("*"))).write_text("")  # a damaged cache is made again
    assert word("coherency", "IsA", "dog", "pet").text == f"{winner} is a kind of pet."


@given(st.lists(st.tuples(st.integers(-5, 5), st.booleans()), min_size=1))
def test_the_threshold_is_the_lowest_of_the_best_cuts(pairs):
    scores, labels = (np.array(column) for column in zip(*pairs, strict=True))
    distinct = sorted(set(scores))
    cuts = [(low + high) / 2 for low, high in pairwise(distinct)] or distinct
    best = max(cuts, key=lambda cut: ((scores > cut) == labels).sum())
    assert best_threshold(scores.astype(float), labels) == best


def test_the_threshold_of_many_triples_needs_memory_in_proportion():
    scores = np.random.default_rng(0).normal(size=100_000)
    tracemalloc.start()
    threshold, (_, peak) = best_threshold(scores, scores > 0.5), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert threshold == pytest.approx(0.5, abs=1e-3)
    assert peak < 20 * scores.nbytes


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_pmi_s_logp_is_per_token_and_only_of_true_triples(tmp_path, family):
    (file := tmp_path / "t.csv").write_text("IsA,eagle,wild bird,yes\nIsA,eagle,fish,no")
    lm, options = tiny.lm(family), {"triples": str(file), "sentences": "template"}
    true, false = run_task("kprobe_commonsense_pmi", open_model(lm), **options).outcomes
    if family == "bert":
        expected = 2 * true.values["conditional"] / len(lm.tokenizer.tokenize("eagle wild bird"))
    else:
        expected = naive.causal_sentence(lm, true.details["sentence"]).mean()
    assert (true.values["logp"], "logp" in false.values) == (
        pytest.approx(expected, abs=1e-3),
        False,
    )
