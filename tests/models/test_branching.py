"""Models that cannot be packed go on from their cached state."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import naive
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from probing import run_task, values
from transformers import DynamicCache

from lm_eval_kprobe import load_model
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.answers import AnswerTokens, ScoreRequest
from lm_eval_kprobe.models.local.prefix_tree import PrefixTree
from lm_eval_kprobe.models.queries import Gap

BRANCHING = ["qwen3_next", "nemotron_h", "gpt_oss", "gemma3_text", "bloom"]
TRUNK = "The city of Lyon lies in France. " * 6
GAPS = [Gap(f"{TRUNK}{n} men are in ", ("Asia", "South Africa", "Ouagadougou")) for n in range(12)]

shared_lm = cache(tiny.lm)


def assert_equals_naive(lm, gaps, scored):
    for gap, scores in zip(gaps, scored, strict=True):
        naive.assert_matches(scores, [naive.causal_answer(lm, gap.before, a) for a in gap.answers])


def assert_reads_as_naive(lm, requests, found):
    for (context, answers, places), scores in zip(requests, found, strict=True):
        expected = [naive.causal_tokens(lm, list(context), list(a)) for a in answers.answers]
        np.testing.assert_allclose(scores, np.concatenate(expected)[places], atol=1e-4)


@contextmanager
def counting_tokens(lm):
    open_model(lm).score_answers(GAPS[:1])  # runs the self-checks
    counts = []
    embeddings = lm.model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, args, __: counts.append(args[0].numel())):
        yield counts


@cache
def tokens_for(task, family):
    lm = tiny.lm(family, style="bytes", max_length=4096, config={"max_position_embeddings": 4096})
    with counting_tokens(lm) as counts:
        result = run_task(task, open_model(lm), limit=2 if "ike" in task else 12)
    return sum(counts), result.record.model.settings


@pytest.mark.parametrize("family", BRANCHING)
def test_ike_costs_about_the_tokens_of_a_packed_model(family):
    tokens, settings = tokens_for("kprobex_mini_ike", family)
    assert "cached_prefixes_because" in settings
    assert tokens <= 1.5 * tokens_for("kprobex_mini_ike", "llama")[0]


def test_short_prompts_with_many_answers_share_their_prefix_too():
    packed, branching = (tokens_for("kprobex_mini_lama", f)[0] for f in ("llama", "qwen3_next"))
    assert branching <= 1.5 * packed


def test_pruned_rounds_give_the_result_of_plain_requests():
    lm = shared_lm("qwen3_next")
    with patch.object(model := open_model(lm), "read", wraps=model.read) as read:
        pruned = run_task("kprobex_mini_lama", model, limit=6)
    assert any(isinstance(r.places, np.ndarray) for call in read.mock_calls for r in call.args[0])
    plain = run_task("kprobex_mini_lama", open_model(lm, force_harness=True), limit=6)
    assert values(pruned) == pytest.approx(values(plain), abs=1e-4, nan_ok=True)


_TOKENS = st.lists(st.integers(5, 7), min_size=1, max_size=4).map(tuple)


@st.composite
def _requests(draw):
    answers = AnswerTokens(draw(st.lists(_TOKENS, min_size=1, max_size=3)))
    places = draw(st.sets(st.integers(0, len(answers.flat) - 1), min_size=1))
    context = tuple(range(10, draw(st.sampled_from([10, 12, 40])))) + draw(_TOKENS)
    return ScoreRequest(context, answers, np.array(sorted(places)))


@pytest.mark.parametrize("family", ["qwen3_next", "gemma3_text"])
@given(requests=st.lists(_requests(), min_size=1, max_size=4), saving=st.sampled_from([0, 3, 16]))
def test_any_tokens_of_any_tree_equal_the_naive_loop(family, requests, saving):
    lm = shared_lm(family)
    tree = PrefixTree(requests)
    found = tree.read(open_model(lm).network, tree.paths(tree.forks(saving)))
    assert_reads_as_naive(lm, requests, [readout.logprobs for readout in found])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(DynamicCache.reset, "are off by"), (lambda _: [][0], "rejects rows that go on")],
)
def test_a_cache_that_fails_the_self_check_is_not_used(fault, reason, monkeypatch, logged):
    reorder = DynamicCache.reorder_cache
    monkeypatch.setattr(DynamicCache, "reorder_cache", lambda c, to: (reorder(c, to), fault(c)))
    lm = tiny.lm("nemotron_h")
    for gaps in (GAPS[:2], GAPS[2:3]):
        assert_equals_naive(lm, gaps, open_model(lm).score_answers(gaps))
    assert reason in open_model(lm).take_notes()["plain_batches_because"]
    assert logged.text.count("plain batches") == 1


def test_a_state_that_the_model_forgets_shows_in_half_precision_too():
    """transformers' Mamba starts afresh for several tokens. This one's scores move little."""
    network, words = tiny.model("mamba")
    model = open_model(load_model(network.bfloat16(), tokenizer=words))
    model.score_answers(GAPS[:1])
    assert "forgets its cached state" in model.take_notes()["plain_batches_because"]


def test_out_of_memory_among_the_branches_leaves_the_state_whole(logged):
    lm = tiny.lm("qwen3_next")
    open_model(lm).score_answers(GAPS[:1])

    def allocate(_, args):
        if len(args[0]) > 2:
            raise torch.OutOfMemoryError

    # By then, the first layer has written to its cache.
    with lm.model.model.layers[1].register_forward_pre_hook(allocate):
        scored = open_model(lm).score_answers(GAPS)
    assert "tokens per pass" in logged.text
    assert_equals_naive(lm, GAPS, scored)


@pytest.mark.parametrize("window", [None, 8], ids=["packed", "branching"])
def test_longrope_scores_follow_each_text_s_own_length(window):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    config = {"rope_parameters": rope, "original_max_position_embeddings": 32}
    lm = tiny.lm("phi3", config=config | {"sliding_window": window})
    answers = AnswerTokens([(5, 6, 7, 8), (5, 9), (5, 6, 7), (9,)])
    # The second straddles the limit. Of the third, only tokens before the limit are asked.
    requests = [ScoreRequest(tuple(range(10, 10 + length)), answers) for length in (4, 30, 31, 60)]
    requests[2] = requests[2]._replace(places=np.array([0, 4]))
    for together in (requests, *([request] for request in requests)):
        assert_reads_as_naive(lm, together, open_model(lm).read(together))
