"""Answers in words, on each kind of backend."""

import itertools
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from harness_run import docs, harness, record
from lm_eval.api.registry import get_model
from probing import load_task
from servers import serving
from typer.testing import CliRunner

from lm_eval_kprobe import (
    Item,
    KprobeError,
    Metric,
    Probe,
    compare,
    edit,
    evaluate,
    load_model,
    register,
    report,
)
from lm_eval_kprobe.cli import app
from lm_eval_kprobe.harness.adapters import open_model

TASK = "kprobex_mini_generate"
TEMPLATE = "{{ bos_token }}Q {{ messages[0].content }}{% if add_generation_prompt %} R{% endif %}"


@pytest.fixture
def api(monkeypatch):
    """OpenAI's APIs. `rule` turns a prompt into a text, a (text, finish reason) or an error."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    api = SimpleNamespace(rule=lambda prompt: "France", requests=[])

    def answer(path, request):
        if not path.endswith("completions"):
            return 404
        api.requests.append(request)
        reply = api.rule(request["messages"][0]["content"] if "chat" in path else request["prompt"])
        if isinstance(reply, int | dict):
            return reply
        text, reason = reply if isinstance(reply, tuple) else (reply, "stop")
        choice = {"index": 0, "finish_reason": reason, "text": text, "message": {"content": text}}
        return {"choices": [choice]}

    with serving(answer) as api.root:
        yield api


def chat_lm(api, **more):
    address = f"{api.root}/v1/chat/completions"
    return get_model("local-chat-completions")(model="m", base_url=address, max_retries=1, **more)


def questions(api):
    return [request for request in api.requests if "fill in" in str(request)]


def replies(result):
    return [reply for outcome in result.outcomes for reply in outcome.details["replies"]]


@pytest.mark.parametrize("concurrent", [1, 4])
def test_a_chat_api_gets_one_greedy_user_turn_and_says_what_was_cut(api, logged, concurrent):
    api.rule = lambda prompt: "France" if "city of" in prompt else ("It is hard to", "length")
    results = harness(chat_lm(api, num_concurrent=concurrent), [TASK], {"max_tokens": 5}, limit=8)
    asked = questions(api)
    assert {(r["max_tokens"], r["temperature"], len(r["messages"])) for r in asked} == {(5, 0, 1)}
    assert f"; {len(asked)} requests, with roughly" in logged.text
    assert "up to 40 to write" in logged.text
    assert record(results, TASK)["counts"]["cut_off"] == 7
    for doc in docs(results, TASK):
        assert doc["details"]["replies"] == ["France" if doc["group"] == "P17" else "It is hard to"]


def test_a_chat_api_is_refused_for_ranking_before_any_request(api):
    with pytest.raises(KprobeError, match=r"kprobex_mini_lama ranks.*kprobex_generate"):
        harness(chat_lm(api), [TASK, "kprobex_mini_lama"])
    assert api.requests == []


def test_a_model_that_only_thinks_is_stopped_before_the_task_is_paid_for(api):
    api.rule = lambda prompt: (None, "length")
    with pytest.raises(KprobeError, match="spent all its 32 tokens on thinking"):
        evaluate(chat_lm(api), TASK)
    assert questions(api) == []


def test_the_cache_resumes_a_run_and_tells_two_models_of_one_name_apart(api, tmp_path):
    def run():
        api.requests.clear()
        results = harness(chat_lm(api), [TASK], limit=8, use_cache=str(tmp_path / "cache"))
        return {doc["prediction"] for doc in docs(results, TASK)}, len(questions(api))

    api.rule = lambda prompt: 500 if len(questions(api)) > 5 else "France"
    with pytest.raises(KprobeError, match=r"no reply.*500.*use_cache"):
        run()
    api.rule = lambda prompt: "France"
    assert [run(), run()] == [({"France"}, 3), ({"France"}, 0)]
    api.rule = lambda prompt: "Spain"
    assert run() == ({"Spain"}, 8)


@pytest.mark.parametrize("concurrent", [1, 4])
def test_an_error_with_the_status_200_is_not_scored_as_an_empty_reply(api, concurrent):
    api.rule = lambda prompt: {"error": "no credit"} if len(questions(api)) > 2 else "France"
    with pytest.raises(KprobeError, match=r"no reply.*no credit"):
        evaluate(chat_lm(api, num_concurrent=concurrent), TASK, limit=8)


def test_a_reply_in_parts_is_read_without_its_thinking(api):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Spain?"}]}
    api.rule = lambda prompt: [thinking, {"type": "text", "text": "France"}]
    assert replies(evaluate(chat_lm(api), TASK, limit=1)) == ["France"]


def test_an_api_that_samples_still_resumes_and_says_what_that_risks(api, tmp_path, logged):
    numbers = itertools.count()
    api.rule = lambda prompt: f"France {next(numbers)}"
    for _ in range(2):
        harness(chat_lm(api), [TASK], limit=4, use_cache=str(tmp_path / "cache"))
    assert len(questions(api)) == 4
    assert "knows it by its name alone" in logged.text


def test_runs_in_words_are_compared_and_reported(api, tmp_path):
    lm = chat_lm(api)
    golds = {o.question: o.gold for o in evaluate(lm, TASK).outcomes}
    api.rule = lambda prompt: golds.get(prompt.split("Sentence: ")[-1].split("\n")[0], "Hello")
    evaluate(lm, [TASK]).save(good := tmp_path / "good")
    api.rule = lambda prompt: "I don't know"
    evaluate(lm, [TASK], options={"max_tokens": 64}).save(bad := tmp_path / "bad")
    assert compare(good, bad).verdict == "fail"
    report([good, bad], page := tmp_path / "page.html")
    assert "Models that answer in words" in page.read_text("utf-8")


def test_a_check_of_two_chat_apis_says_its_cost_and_fails_the_worse(api, logged):
    golds = {item.question: item.gold for item in load_task(TASK).probe.items}

    def rule(prompt):
        is_good = api.requests[-1]["model"] == "good"
        return golds.get(prompt.split("Sentence: ")[-1].split("\n")[0], "Hi") if is_good else "No"

    api.rule, address = rule, f"base_url={api.root}/v1/chat/completions"
    models = [f"local-chat-completions:{name},{address}" for name in ("good", "bad")]
    assert CliRunner().invoke(app, ["check", *models, "--tasks", TASK]).exit_code == 1
    assert logged.text.count("requests, with roughly") == len(models)


class Greeting(Probe):
    needs, metrics = ("generation",), (Metric("acc"),)

    def __init__(self, setup, options, inputs):
        self.items = [Item("1", "", "Greet me", "Hello", None)]

    def score(self, model, items, fit):
        (reply,) = model.generate(items[0].question, max_tokens=999)
        return [items[0].outcome(reply, {"acc": reply == "Hello"})]


def test_a_plugin_that_only_generates_runs_on_a_chat_api_with_its_own_limit(api):
    api.rule = lambda prompt: "Hello" if api.requests[-1]["max_tokens"] == 999 else (None, "length")
    result = evaluate(chat_lm(api), Greeting)
    assert (result.metrics["acc"].value, result.record.model.kind) == (1, "generative")


def test_a_completions_server_needs_no_scores_and_gets_one_bos(api, tmp_path):
    (words := tiny.tokenizer("pieces")).save_pretrained(tmp_path)
    lm = get_model("local-completions")(
        model=str(tmp_path), base_url=f"{api.root}/v1/completions", tokenizer_backend="huggingface"
    )
    for template in (None, TEMPLATE):
        lm.tokenizer.chat_template = template
        assert replies(evaluate(lm, TASK, limit=1)) == ["France"]
        (tokens,) = api.requests[-1]["prompt"]
        assert [place for place, t in enumerate(tokens) if t == words.bos_token_id] == [0]
        assert words.decode(tokens).endswith("R" if template else ":")


def test_a_gguf_server_is_held_to_the_limit(api):
    api.rule = lambda prompt: ("It is", "length")
    result = evaluate(get_model("gguf")(api.root), TASK, limit=2, options={"max_tokens": 2})
    assert {(r["max_tokens"], r["temperature"], *r["stop"]) for r in api.requests} == {(2, 0, "\n")}
    assert result.record.counts["cut_off"] == 2


def test_a_chat_api_can_be_edited_in_context(api):
    edits = [{"prompt": f"{town} lies in", "new": "Peru"} for town in ("Lyon", "Bonn")]
    options = {"k": 1, "selection": "random", "order": "random"}
    with edit(chat_lm(api), edits, editor="ike", options=options) as edited:
        assert edited.generate("Lyon is in") == ["France"]
    (turn,) = api.requests[0]["messages"]
    assert turn["content"].endswith("New Fact: Bonn lies in Peru\nPrompt: Lyon is in")


def test_a_server_without_a_tokenizer_endpoint_names_the_flag(api):
    register()
    with pytest.raises(KprobeError, match=r"404.*--enable-tokenizer-info-endpoint"):
        get_model("local-completions")(f"{api.root}/v1/completions", "remote", model="m")


def greedy(lm, text, count):
    tokens = lm.tokenizer.encode(text, add_special_tokens=False)
    for _ in range(count):
        tokens.append(int(lm.model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return lm.tok_decode(tokens[-count:])


def test_a_local_model_writes_greedily_in_its_template_whatever_its_config_says(monkeypatch):
    lm = tiny.lm("llama", batch_size=4)
    lm.model.generation_config.update(repetition_penalty=5.0, num_beams=2)
    monkeypatch.setattr(lm.tokenizer, "chat_template", TEMPLATE)
    probe = load_task(TASK).probe
    prompts = [probe.prompts(open_model(lm), item).texts[0] for item in probe.items[:4]]
    result = evaluate(lm, TASK, limit=4, options={"max_tokens": 8})
    assert replies(result) == [greedy(lm, f"<s>Q {prompt} R", 8) for prompt in prompts]
    ranked = evaluate(lm, "kprobex_mini_dual", limit=1)
    assert result.record.model.fingerprint == ranked.record.model.fingerprint


def tiny_t5():
    words = tiny.tokenizer("pieces")
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    torch.manual_seed(0)
    network = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=len(words), decoder_start_token_id=300, **sizes)
    )
    return network, words


@pytest.mark.parametrize("backend", ["hf", "kprobe"])
def test_a_t5_with_an_output_layer_of_its_own_keeps_it(tmp_path, backend):
    register()
    network, words = tiny_t5()
    network.lm_head.weight = torch.nn.Parameter(torch.randn_like(network.lm_head.weight))
    for part in (network, words):
        part.save_pretrained(tmp_path)
    lm = get_model(backend)(str(tmp_path), device="cpu")
    evaluate(lm, TASK, limit=1, options={"max_tokens": 1})
    assert torch.equal(lm.model.lm_head.weight, network.lm_head.weight)
    assert torch.equal(lm.model.shared.weight, network.shared.weight)
    given = get_model(backend)(type(network).from_pretrained(tmp_path), tokenizer=words)
    if backend == "kprobe":
        assert torch.equal(given.model.lm_head.weight, network.lm_head.weight)
    else:
        with pytest.raises(KprobeError, match="tie_word_embeddings = False"):
            evaluate(given, TASK)


def test_a_sequence_to_sequence_model_writes_within_the_limit_and_is_not_ranked():
    network, words = tiny_t5()
    lm = load_model(network, tokenizer=words)
    with pytest.raises(KprobeError, match=r"sequence-to-sequence.*kprobex_generate"):
        evaluate(lm, "kprobex_mini_lama")
    result = evaluate(lm, TASK, limit=2, options={"max_tokens": 3})
    assert [len(words.tokenize(reply)) for reply in replies(result)] == [3, 3]
    assert result.record.model.parameters == network.num_parameters()


def test_a_masked_model_is_refused():
    with pytest.raises(KprobeError, match="needs a model that writes text"):
        evaluate(tiny.lm("bert"), TASK)
