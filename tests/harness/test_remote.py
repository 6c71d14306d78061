"""`--model local-completions`, against a server on loopback that runs a real model."""

import naive
import pytest
from completions_server import serving
from harness_run import assert_same_numbers, harness, record
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI
from probing import pretrained

pytestmark = pytest.mark.slow
MODEL = "distilbert/distilgpt2"


@pytest.fixture
def remote(monkeypatch):
    """The client's arguments, and the prompts that reach the server."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving(pretrained(MODEL)) as (address, asked):
        yield {"model": MODEL, "base_url": address, "max_length": 1024, "max_retries": 1}, asked


def test_the_harness_s_client_reads_from_the_server_what_the_model_says(remote):
    pairs = [("The United States of", " America"), ("Peru is in", " South Ossetia"), ("", "Hello")]
    client = LocalCompletionsAPI(**remote[0], batch_size=2)
    answers = client.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    expected = [naive.causal_answer(pretrained(MODEL), *pair).sum() for pair in pairs]
    assert [logprob for logprob, _ in answers] == pytest.approx(expected, abs=1e-4)
    assert [is_greedy for _, is_greedy in answers] == [True, False, False]


def test_a_server_gives_the_metrics_of_the_local_model(remote):
    arguments, asked = remote
    run = (["kprobex_mini"], {"k": 1})
    served = harness("local-completions", *run, model_args=arguments, batch_size=8, limit=2)
    assert_same_numbers(served, harness(pretrained(MODEL), *run, limit=2))
    model = record(served, "kprobex_mini_lama")["model"]
    assert (model["name"], model["settings"]["scorer"]) == (MODEL, "harness")
    assert len(asked) > 100
