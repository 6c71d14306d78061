"""A batch spans relations, and is large enough to fill a local model's passes."""

from dataclasses import replace

import pytest
import tiny
from probing import ScriptedModel, load_task, noise, relation, run_probe

from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.probes.facts.lama_bear import Lama
from lm_eval_kprobe.running.runner import Runner
from lm_eval_kprobe.running.task_run import Ranks


def passes_of(task, lm, limit):
    """Run a task with a cache, and return its outcomes and the number of tokens in each pass."""
    plan, sizes = load_task(task).plan(limit=limit), []
    run = Runner(open_model(lm), store={}).start(plan)
    embeddings = lm.model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel())):
        return run.score(plan.items), sizes


@pytest.mark.parametrize("task", ["kprobe_bear", "kprobe_lama_manual"])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_sample_of_many_relations_fills_its_passes(published, task, batch_size):
    outcomes, sizes = passes_of(task, tiny.lm("gpt2", batch_size=batch_size), limit=60)
    assert len({outcome.group for outcome in outcomes}) > 40
    assert sum(sizes) / len(sizes) > 0.6 * 1024 * batch_size


@pytest.mark.parametrize("task", ["kprobex_mini_facts", "kprobex_mini_lama"])
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_fact_has_the_same_outcome_among_other_relations_as_alone(task, family):
    plan, model = load_task(task).plan(limit=8), tiny.scorer(family)
    together, run = Runner(model).start(plan).score(plan.items), Runner(model).start(plan)
    assert len({outcome.group for outcome in together}) > 1
    for item, outcome in zip(plan.items, together, strict=True):
        (alone,) = run.score([item])
        assert (alone.prediction, alone.counts) == (outcome.prediction, outcome.counts)
        assert alone.values == pytest.approx(outcome.values, abs=1e-4)


def test_a_relation_with_aliases_is_scored_whole_beside_a_pruned_one(fact_probe):
    facts = [(f"S{n}", f"{start} {n} Peru") for n in range(8) for start in ("Asia", "South")]
    aliased = replace(relation(facts, name="A"), aliases={"Asia 1 Peru": ("Kenya is in Africa",)})
    model = tiny.scorer("gpt2")
    pruned, whole = (
        run_probe(fact_probe(Lama, aliased, relation(facts, name="B"), scorer=scorer), model)[0]
        for scorer in ("auto", "unpruned")
    )
    for one, other in zip(pruned.values(), whole.values(), strict=True):
        assert one.prediction == other.prediction
        assert one.values == pytest.approx(other.values, abs=1e-4)


def test_a_progress_bar_moves_after_one_item_and_ends_whole():
    plan, shares = load_task("kprobex_mini_facts").plan(), []
    (watched,) = Runner(ScriptedModel(noise)).run([plan], shares.append)
    assert (*shares[:2], sum(shares)) == pytest.approx((0, 1 / len(plan.items), 1))
    assert watched.outcomes == Runner(ScriptedModel(noise)).run([plan])[0].outcomes


def test_processes_with_different_devices_take_batches_of_one_size(monkeypatch):
    plan, sizes = load_task("kprobex_mini_dual").plan(), []
    score = plan.task.probe.score
    monkeypatch.setattr(plan.task.probe, "score", lambda *a: sizes.append(len(a[1])) or score(*a))
    ranks = Ranks(gather=lambda mine: [*mine, 3] if mine and isinstance(mine[0], int) else mine)
    Runner(tiny.scorer("gpt2"), ranks=ranks).run([plan])
    assert max(sizes) == 3


def test_a_linked_set_is_scored_whole_even_if_it_spans_parts(monkeypatch):
    plan, calls = load_task("kprobex_mini_dual").plan(limit=4), []
    probe, score = plan.task.probe, plan.task.probe.score
    monkeypatch.setattr(probe, "part", lambda item: item.id)
    monkeypatch.setattr(probe, "linked", lambda items: [items])
    monkeypatch.setattr(probe, "score", lambda *a: calls.append(len(a[1])) or score(*a))
    Runner(ScriptedModel(noise)).run([plan])
    assert calls == [4]
