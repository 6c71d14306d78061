"""Pruned against unpruned, and questions that tasks share."""

import math
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from probing import load_task, noise, relation, run_probe

from lm_eval_kprobe import evaluate
from lm_eval_kprobe.common import digest
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.harness.adapters import runner_for
from lm_eval_kprobe.models.base import Origin
from lm_eval_kprobe.models.engines.base import Engine, token_by_token
from lm_eval_kprobe.models.engines.model import EngineModel
from lm_eval_kprobe.models.tokens import TextEncoder
from lm_eval_kprobe.probes.facts.ensemble import LamaEnsemble
from lm_eval_kprobe.probes.facts.lama_bear import Lama

WORDS = st.lists(st.sampled_from("abcde"), min_size=1, max_size=4).map(" ".join)
PROMPTS = [f"[X] {word} [Y]." for word in ("is", "was", "has", "does", "may", "can")]


class Words(TextEncoder):
    def encode(self, texts):
        return [tuple(int(digest(word), 16) % 10**6 for word in text.split()) for text in texts]


class CoarseEngine(Engine):
    """Gives each token one of a few scores, 0 among them, so that many answers tie."""

    def __init__(self, levels):
        self._levels = levels

    def next_logprobs(self, questions):
        self.requests_sent += len(questions)
        return [np.array([self._score(prefix, t) for t in tokens]) for prefix, tokens in questions]

    def reference_logprobs(self, questions):
        return [np.concatenate(self.next_logprobs(token_by_token(q))) for q in questions]

    def _score(self, prefix, token):
        is_self_check = len(prefix) > 30
        return -1.0 if is_self_check else math.ceil(noise(prefix, token) * self._levels) / 4


def coarse_model(levels, keeps_context=True, small_round=0):
    model = EngineModel(CoarseEngine(levels), Words(), Origin(), prefix=(0,), length=100)
    model.keeps_context, model.small_round = keeps_context, small_round
    return model


@settings(suppress_health_check=["function_scoped_fixture"])
@pytest.mark.parametrize("probe", [Lama, LamaEnsemble])
@given(
    objects=st.lists(WORDS, min_size=1, max_size=40, unique=True),
    levels=st.sampled_from([0.5, 1, 40]),
    prompts=st.integers(1, len(PROMPTS)),
    keeps_context=st.booleans(),
    small_round=st.sampled_from([0, 30]),
    has_aliases=st.booleans(),
)
def test_pruning_changes_no_outcome_of_a_fact(
    fact_probe, probe, objects, levels, prompts, keeps_context, small_round, has_aliases
):
    # Each answer's beginning is an answer too, and some subjects have two objects.
    objects = sorted({*objects, *(text[:1] for text in objects)})
    test = [(f"S{n % 9}", text) for n, text in enumerate(objects)]
    train = [(f"T{n}", text) for n, text in enumerate(objects[:4])]
    facts = relation(test, prompts=PROMPTS[:prompts], train=train)
    if has_aliases:
        facts = replace(facts, aliases={text: (f"x {text}", f"y {text}") for text in objects[::2]})
    pruned, whole = (
        run_probe(
            fact_probe(probe, facts, scorer=scorer),
            coarse_model(levels, keeps_context, small_round),
        )
        for scorer in ("auto", "unpruned")
    )
    assert pruned == whole


@pytest.mark.parametrize("task", ["kprobe_commonsense_hits", "kprobe_commonsense_opposites"])
def test_pruning_changes_no_outcome_of_a_head(published, task):
    lm = tiny.lm("gpt2")
    results = {s: evaluate(lm, task, limit=2, options={"scorer": s}) for s in ("auto", "unpruned")}
    for pruned, whole in zip(*(result.outcomes for result in results.values()), strict=True):
        assert (pruned.prediction, pruned.answers) == (whole.prediction, whole.answers)
        assert pruned.values == pytest.approx(whole.values, abs=1e-5)
    assert results["auto"].record.signature == results["unpruned"].record.signature


def test_an_engine_is_asked_for_few_nodes(fact_probe):
    objects = [f"w{n} x{n} y" if n % 2 else f"w{n}" for n in range(200)]
    facts, sent = relation([(f"S{n}", text) for n, text in enumerate(objects)]), {}
    for scorer in ("auto", "unpruned"):
        model = coarse_model(40)
        run_probe(fact_probe(LamaEnsemble, facts, scorer=scorer, test_facts=10), model)
        sent[scorer] = model.requests_sent
    assert sent["auto"] < 0.1 * sent["unpruned"] == 0.1 * 10 * 201


@contextmanager
def counting_tokens(lm):
    counted = []
    layer = lm.model.get_input_embeddings()
    with layer.register_forward_pre_hook(lambda _, args: counted.append(args[0].numel())):
        yield counted


def test_a_larger_batch_makes_a_cpu_prune_no_less(fact_probe):
    objects = [f"{start}{end} river" for start in "BDKLMNPRST" for end in ("ana", "ovo", "ulu")]
    facts = relation([(f"Town {n}", text) for n, text in enumerate(objects * 2)])

    def tokens_scored(batch_size, small_round=None):
        model = tiny.scorer("gpt2", batch_size=batch_size, device="cpu")
        model.small_round = small_round or model.small_round
        with patch.object(model.network, "read", wraps=model.network.read) as read:
            run_probe(fact_probe(Lama, facts), model)
        return sum(len(row.targets) for call in read.mock_calls for row in call.args[0])

    assert tokens_scored(64) == tokens_scored(1) < tokens_scored(64, small_round=10**9)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_tasks_of_one_run_ask_a_question_once(family):
    lm, tokens = tiny.lm(family), []
    plan = load_task("kprobex_mini_lama", relations=["P30"]).plan()
    for plans in ([plan], [plan], [plan, plan]):
        with counting_tokens(lm) as counted:
            results = runner_for(lm).run(plans)
        tokens.append(sum(counted))
    assert tokens[2] == tokens[1]
    assert results[0].outcomes == results[1].outcomes


def test_an_edit_of_the_weights_is_never_answered_from_what_an_earlier_task_asked(published):
    edits = Inputs().mini("edits.jsonl").name
    lm, tasks = tiny.lm("gpt2"), ["kprobex_counterfact_ft", "kprobe_counterfact_base"]
    options = {"edits": edits, "steps": 3, "learning_rate": 0.01}
    alone = {task: evaluate(lm, task, limit=2, options=options) for task in tasks}
    for order in (tasks, tasks[::-1]):
        for task, result in evaluate(lm, order, limit=2, options=options).items():
            for found, expected in zip(result.outcomes, alone[task].outcomes, strict=True):
                assert found.values == pytest.approx(expected.values, abs=1e-4)
