"""Edits that hold together: at once and in sequence, in the weights and in context."""

import weakref
from types import SimpleNamespace

import naive
import numpy as np
import pytest
import tiny
from editing import EDITORS, FACT, OPTIONS, OTHER_FACT, edit, logprob, state
from probing import ScriptedModel, load_task, noise, run_task

import lm_eval_kprobe as kprobe
from lm_eval_kprobe.editors import context, ike
from lm_eval_kprobe.editors.base import NewFact
from lm_eval_kprobe.editors.finetuning import FineTuning
from lm_eval_kprobe.editors.weights import find_projection
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.harness.catalog import find_task
from lm_eval_kprobe.results.notes import cautions
from lm_eval_kprobe.running.runner import Runner

TASK = "kprobex_counterfact"
FT = OPTIONS | {"editor": "ft", "learning_rate": 0.01}
IKE = {"editor": "ike", "k": 4, "selection": "random", "order": "random"}

pytestmark = pytest.mark.usefixtures("no_download")


@pytest.fixture(autouse=True)
def _word_encoder(monkeypatch):
    """Texts are as near as the words that they share make them."""

    def embed(text):
        vector = np.bincount([int(-200 * noise(word)) for word in text.split()], minlength=1000)
        return vector / np.linalg.norm(vector)

    def encode(texts, **_):
        return embed(texts) if isinstance(texts, str) else np.array(list(map(embed, texts)))

    helper = SimpleNamespace(model=SimpleNamespace(encode=encode), weights_hash="words")
    for module in (context, ike):
        monkeypatch.setattr(module, "load_encoder", lambda _: helper)
    context.nearest_facts.cache_clear()
    yield
    context.nearest_facts.cache_clear()


def run(model, limit, store=None, **options):
    return Runner(model, store).run([load_task(TASK, **options).plan(limit=limit)])[0]


@pytest.mark.parametrize("name", EDITORS)
@pytest.mark.parametrize("sequential", [False, True])
def test_each_case_is_asked_under_exactly_its_companions_edits(name, sequential):
    lm, options = (
        tiny.lm("gpt2"),
        OPTIONS | {"editor": name, "edits_at_once": 2, "sequential": sequential},
    )
    weights = state(lm.model)
    result, probe = run(open_model(lm), 3, **options), load_task(TASK, **options).probe
    assert state(lm.model) == weights
    facts = [NewFact.of(item.record) for item in probe.items[:3]]
    for companions in [facts] if sequential else [facts[:2], facts[2:]]:
        with probe.editor.applied(open_model(lm), edit(*companions, at_once=2)):
            for fact in companions:
                expected = naive.causal_answer(lm, f"{fact.prompt} ", fact.answer).mean()
                outcome = result.outcomes[facts.index(fact)]
                assert outcome.values["logp"] == pytest.approx(expected, abs=1e-3)
    note = f"{3 if sequential else 2} edits held together"
    assert any(note in caution for caution in cautions(result.record, result.outcomes))


@pytest.mark.parametrize("name", EDITORS)
def test_facts_that_are_learnt_at_once_all_gain(name):
    scorer = tiny.scorer("gpt2")
    before = [logprob(scorer, fact) for fact in (FACT, OTHER_FACT)]
    with EDITORS[name]().applied(scorer, edit(FACT, OTHER_FACT, at_once=2)) as edited:
        assert logprob(edited, FACT) > before[0] + 0.3
        assert logprob(edited, OTHER_FACT) > before[1] + 0.3


def test_a_long_sequence_keeps_only_its_last_matrix(monkeypatch):
    scorer, seen, learn = tiny.scorer("gpt2"), [], FineTuning.edited_weights

    def noting(self, weights, facts):
        seen.append(weakref.ref(self.projections(weights)[0].module.weight))
        return learn(self, weights, facts)

    monkeypatch.setattr(FineTuning, "edited_weights", noting)
    with EDITORS["ft"]().applied(scorer, edit(*[FACT, OTHER_FACT] * 2)):
        assert [matrix() is not None for matrix in seen] == [True, False, False, False]


@pytest.mark.parametrize("options", [{"edits_at_once": 3}, {"sequential": True}])
def test_a_broken_run_a_shorter_one_and_stages_all_leave_the_result_alone(options, monkeypatch):
    scorer, options = tiny.scorer("gpt2"), FT | options
    unbroken, store = run(scorer, 5, **options).outcomes, {}
    assert run(scorer, 4, store, **options).outcomes[3] != unbroken[3]

    class FullDisk(dict):
        def __setitem__(self, key, value):
            if len(self) == len(store) + 1:
                raise KeyboardInterrupt
            super().__setitem__(key, value)

    with pytest.raises(KeyboardInterrupt):
        run(scorer, 5, partial := FullDisk(store), **options)
    assert run(scorer, 5, resumed := dict(partial), **options).outcomes == unbroken

    plan = load_task(TASK, **options).plan(samples=[4, 2, 0, 1, 3])
    staged = Runner(scorer).start(plan)
    assert staged.score(plan.items[:1]) == staged.result().outcomes == [unbroken[4]]

    monkeypatch.setattr(FineTuning, "edited_weights", None)
    assert run(scorer, 5, resumed, **options).outcomes == unbroken


def test_the_defaults_leave_the_signature_as_it_was():
    def signed(**options):
        return find_task("kprobe_counterfact_ike", options).scoring_options()

    assert signed() == signed(edits_at_once=1, sequential=False, measures="all")
    assert signed() != signed(edits_at_once=2) != signed(edits_at_once=2, sequential=True)


class Narrow(ScriptedModel):
    def __init__(self, lines):
        super().__init__(noise)
        self._lines = lines

    def fits(self, gap):
        return gap.before.count("New Fact:") <= self._lines


def asked_in_context(model):
    return [gap.before for gap in model.queries if "New Fact:" in gap.before]


def test_in_context_every_edit_is_a_line():
    model = Narrow(99)
    result = run(model, 6, **OPTIONS | {"editor": "prompt", "edits_at_once": 3})
    stated = {text.partition("Prompt:")[0] for text in asked_in_context(model)}
    assert [text.count("New Fact:") for text in stated] == [3, 3]
    assert "facts_dropped" not in result.record.counts
    assert "encoder" in result.record.signature.inputs


def test_where_they_do_not_fit_each_question_gets_its_nearest():
    model = Narrow(2)
    result = run(model, 12, **OPTIONS | {"editor": "prompt", "sequential": True})
    assert result.record.counts["facts_dropped"] == 12 * 10
    assert {text.count("New Fact:") for text in asked_in_context(model)} == {2}
    for outcome in result.outcomes:
        asked = outcome.question.removesuffix("___")
        (text,) = (t for t in asked_in_context(model) if t.endswith(f"Prompt: {asked}"))
        assert f"New Fact: {asked}{outcome.gold}" in text


@pytest.mark.parametrize(("edits", "shown", "dropped"), [(3, 4, 0), (5, 2, 0), (9, 2, 4)])
def test_facts_displace_at_most_half_of_the_demonstrations(edits, shown, dropped):
    outcome, *_ = run(Narrow(7), edits, **OPTIONS | IKE | {"edits_at_once": edits}).outcomes
    assert len(outcome.details["demonstrations"]) == shown
    assert outcome.counts.get("facts_dropped", 0) == dropped


def test_edits_that_contradict_each_other_are_counted():
    edits = [{"prompt": p, "old": "oak", "new": new} for p, new in ["Ab", "Ac", "Dc"]]
    options = {"edits": edits, "editor": "prompt", "edits_at_once": 3}
    result = kprobe.evaluate(Narrow(9), TASK, options=options)
    assert [outcome.counts.get("contradicted", 0) for outcome in result.outcomes] == [1, 1, 0]


@pytest.mark.parametrize(
    ("options", "sizes"),
    [({}, [3]), ({"sequential": True}, [1, 1, 1]), ({"edits_at_once": 2}, [2, 1])],
)
def test_edit_makes_its_edits_at_once_unless_told_otherwise(options, sizes, monkeypatch):
    batches = []

    def noting(self, weights, facts):
        batches.append(len(facts))
        return [self.projections(weights)[0].weight + 1]

    monkeypatch.setattr(FineTuning, "edited_weights", noting)
    lm, edits = tiny.lm("gpt2"), [{"prompt": p, "new": "Asia"} for p in ("Peru", "Lyon", "Rome")]
    before = find_projection(lm.model, 0).weight
    with kprobe.edit(lm, edits, editor="ft", options=options):
        gained = (find_projection(lm.model, 0).weight - before).mean()
    assert (batches, gained) == (sizes, pytest.approx(len(sizes)))


def test_the_report_draws_score_against_the_number_of_edits(tmp_path):
    scorer, options = tiny.scorer("gpt2"), FT | {"measures": ["ns_primed"]}
    more = [{}, {"edits_at_once": 4}, {"sequential": True}, {"editor": "ft_l"}]
    runs = [run(scorer, 4, **options | own) for own in more]
    page = kprobe.report(runs, tmp_path / "page.html").read_text()
    editors = page.partition('<section id="editors">')[2].partition("</section>")[0]
    assert editors.count("<svg") == 3
    assert editors.count('class="whiskers trend"') == 2
    for result, label in zip(runs[1:3], ["ft, at once", "ft, in sequence"], strict=True):
        assert f"{label}, 4: {result.metrics['score'].value:.3f} on 4 items" in editors
    assert "its model was an object in Python" in page
    with pytest.raises(kprobe.KprobeError, match="both hold kprobex_counterfact \\(ft\\)"):
        kprobe.report([*runs, run(scorer, 3, **options)], tmp_path / "page.html")


def test_a_line_of_the_chart_joins_only_runs_that_differ_in_their_number_of_edits(tmp_path):
    model, options = Narrow(99), OPTIONS | IKE
    single, other = (
        run_task(t, model, limit=3, **options | more)
        for t, more in [(TASK, {}), ("kprobex_ike_k8", {"k": 2})]
    )
    several = run(model, 3, **options | {"edits_at_once": 3})
    unedited = [run(model, 3, **OPTIONS | {"editor": "none", "edits_at_once": n}) for n in (1, 3)]
    assert single.metrics["score"].value != other.metrics["score"].value
    page = kprobe.report([single, other, several, *unedited], tmp_path / "page.html").read_text()
    assert f"ike, at once, 1: {single.metrics['score'].value:.3f}" in page
