"""`--model local-completions`, against stand-ins on loopback."""

import copy
import json
import math
import re
from functools import partial

import naive
import pytest
import tiny
from harness_run import assert_same_numbers, docs, harness, record
from lm_eval.models.openai_completions import LocalCompletionsAPI
from servers import Completions, serving
from urllib3.util import Retry

from lm_eval_kprobe import KprobeError, evaluate, load_model
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.engines.client import Client
from lm_eval_kprobe.models.queries import Gap

DUAL, LAMA = "kprobex_mini_dual", "kprobex_mini_lama"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its tokenizer adds BOS, and so does its chat template."""
    network, words = tiny.model("llama")
    (words := copy.deepcopy(words)).chat_template = TEMPLATE
    for part in (network, words):
        part.save_pretrained(tmp_path_factory.getbasetemp() / "served")
    return str(tmp_path_factory.getbasetemp() / "served")


@pytest.fixture(scope="module")
def lm(checkpoint):
    return load_model(checkpoint)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(Retry, "sleep", lambda *_: None)


def client(address, checkpoint, **more):
    return LocalCompletionsAPI(
        f"{address}/v1/completions", model=checkpoint, max_length=1024, **more
    )


@pytest.mark.parametrize(
    ("features", "options", "path"),
    [
        ({"has_chosen_tokens": True}, {}, "chosen_tokens"),
        ({"has_chosen_tokens": True}, {"chat": True}, "chosen_tokens"),
        ({}, {}, "echo"),
        ({}, {"scorer": "harness", "chat": True}, "harness"),
    ],
)
def test_a_server_gets_the_tokens_and_gives_the_metrics_of_the_local_model(
    lm, checkpoint, features, options, path
):
    run = (["kprobex_mini"], {"k": 1, "relations": ["P30"], **options})
    with serving(server := Completions(lm, **features)) as address:
        served = harness(client(address, checkpoint, batch_size=8), *run, limit=2)
    local = harness(lm, *run, limit=2)
    assert_same_numbers(served, local)
    settings, at_home = (record(results, LAMA)["model"]["settings"] for results in (served, local))
    assert (settings["scorer"], settings["bos"]) == (path, "yes")
    assert settings["tokenizer"] == at_home["tokenizer"]
    bos = lm.tokenizer.bos_token_id
    assert {(prompt[0], prompt.count(bos)) for prompt in server.prompts} == {(bos, 1)}


@pytest.mark.parametrize(
    ("features", "reason"),
    [
        ({}, "ignores logprob_token_ids"),
        ({"has_chosen_tokens": True, "chosen_shift": -1}, "off by 1"),
    ],
)
def test_a_fast_call_that_fails_its_check_is_left_aside_with_a_warning(
    lm, checkpoint, features, reason, logged
):
    with serving(Completions(lm, **features)) as address:
        result = evaluate(client(address, checkpoint), DUAL, limit=1)
    assert result.record.model.settings["scorer"] == "echo"
    assert re.search(f"one request per answer, since .*{reason}.*million requests", logged.text)


@pytest.mark.parametrize("options", [{}, {"scorer": "harness"}])
def test_a_server_that_ignores_echo_is_refused_at_the_start(lm, checkpoint, options):
    server = Completions(lm, has_echo=False)
    with serving(server) as address, pytest.raises(KprobeError, match=r"cannot score.*`echo`"):
        evaluate(client(address, checkpoint), LAMA, options=options)
    assert len(server.prompts) <= 2


@pytest.mark.parametrize("options", [{}, {"scorer": "harness"}])
def test_the_printed_cost_of_a_dual_test_is_the_real_one(lm, checkpoint, options, logged):
    with serving(server := Completions(lm)) as address:
        remote = client(address, checkpoint, batch_size=8)
        evaluate(remote, DUAL, limit=1, options=options)
        logged.clear(), server.prompts.clear()
        evaluate(remote, DUAL, limit=4, options=options)
    printed, sent = (
        int(re.search(rf"{word} (\d+) ", logged.text)[1]) for word in ("about", "sent")
    )
    assert sent == len(server.prompts) - 23  # those identify the model
    assert 0.5 * printed <= sent <= printed
    assert options or sent == 16


def test_a_vllm_server_gets_many_prompts_in_a_call_whatever_the_batch_size(lm, checkpoint):
    with serving(server := Completions(lm, has_chosen_tokens=True)) as address:
        result = evaluate(client(address, checkpoint), LAMA, options={"relations": ["P30"]})
    assert len(server.prompts) > 8 * server.calls
    assert result.record.model.settings["engine"] == "vllm 9"


def test_a_server_that_limits_its_rate_or_dies_loses_nothing(lm, checkpoint, tmp_path):
    server, asked, last_call = Completions(lm, has_chosen_tokens=True), set(), [40]

    def unreliable(path, body):
        if server.calls >= last_call[0]:
            return 503
        if (request := json.dumps([path, body])) not in asked:
            asked.add(request)
            return 429
        return server(path, body)

    with serving(unreliable) as address:
        run = partial(harness, tasks=[DUAL], use_cache=str(tmp_path / "cache"))
        last_call[0] = 24
        with pytest.raises(KprobeError, match=r"HTTP 503.*--use_cache"):
            run(client(address, checkpoint, tokenizer_backend="huggingface"))
        last_call[0], before = math.inf, len(server.prompts)
        resumed = run(client(address, checkpoint, tokenizer_backend="huggingface"))
    assert len(server.prompts) - before < before + 16 * 4 - 8
    assert [doc["values"] for doc in docs(resumed, DUAL)] == [
        pytest.approx(doc["values"], abs=1e-4) for doc in docs(harness(lm, [DUAL]), DUAL)
    ]


def test_a_remote_tokenizer_gives_the_same_tokens(lm, checkpoint):
    server = Completions(lm, has_chosen_tokens=True)

    def with_tokenizer(path, body):
        if path == "/tokenize":
            special = body["add_special_tokens"]
            return {"tokens": lm.tokenizer.encode(body["prompt"], add_special_tokens=special)}
        if path == "/tokenizer_info":
            return lm.tokenizer.special_tokens_map
        return server(path, body)

    with serving(with_tokenizer) as address:
        remote = client(address, checkpoint, tokenizer_backend="remote")
        served = harness(remote, [LAMA], limit=2)
    assert_same_numbers(served, harness(lm, [LAMA], limit=2))


def test_another_tokenizer_than_the_server_s_is_refused(lm, checkpoint):
    server, other = Completions(lm, has_chosen_tokens=True), tiny.tokenizer("bytes")

    def with_tokenizer(path, body):
        return (
            {"tokens": other.encode(body["prompt"])} if path == "/tokenize" else server(path, body)
        )

    with serving(with_tokenizer) as address, pytest.raises(KprobeError, match="tokenizer=NAME"):
        evaluate(client(address, checkpoint), DUAL)


@pytest.mark.parametrize("reply", [403, 500, {"data": ["a"]}, ["a"]])
def test_a_server_need_not_describe_itself(lm, checkpoint, reply):
    server = Completions(lm)
    with serving(lambda path, body: server(path, body) if body else reply) as address:
        result = evaluate(
            client(address, checkpoint, tokenizer_backend="huggingface"), DUAL, limit=1
        )
    assert result.record.model.settings["engine"] == "unknown"


def test_a_wrong_address_names_the_right_one(lm, checkpoint):
    with serving(Completions(lm)) as address, pytest.raises(KprobeError, match="ends in /v1/compl"):
        evaluate(LocalCompletionsAPI(address, model=checkpoint), DUAL)


def test_scores_that_go_wrong_after_the_self_check_stop_the_run(lm, checkpoint):
    with serving(server := Completions(lm, has_chosen_tokens=True)) as address:
        open_model(remote := client(address, checkpoint))
        server.chosen_shift = 30
        with pytest.raises(KprobeError, match=r"no longer gives scores.*above 0"):
            evaluate(remote, LAMA)


def test_chosen_tokens_that_a_server_drops_in_mid_run_get_the_plain_call(lm, checkpoint, logged):
    gap = Gap("Peru, which is far from Kenya, is in ", ("Asia", "South America", "Europe", "Paris"))
    server, echoed = Completions(lm, has_chosen_tokens=True), []

    def dropping(path, body):
        reply = server(path, body)
        if body and body.get("echo"):
            echoed.extend(body["prompt"])
        elif is_dropping:
            reply["choices"][0]["logprobs"]["top_logprobs"] = [{"best": -1.0}]
        return reply

    is_dropping = False
    with serving(dropping) as address:
        model = open_model(client(address, checkpoint))
        is_dropping = True
        echoed.clear()
        (scores,) = model.score_answers([gap])
    naive.assert_matches(scores, [naive.causal_answer(lm, gap.before, a) for a in gap.answers])
    assert 0 < len(echoed) < scores.lengths.sum()
    assert "leaves out the scores of some chosen tokens" in logged.text


def test_a_reply_that_is_cut_off_is_asked_for_again():
    replies = iter([b"{", {"whole": True}])
    with serving(lambda *_: next(replies)) as address:
        assert Client(address).request("/") == {"whole": True}
