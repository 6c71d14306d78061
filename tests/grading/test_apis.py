"""What providers' APIs do besides replying, and that a paid run loses nothing by it."""

import asyncio
import json
import sys
import threading
from types import SimpleNamespace

import pytest
from chat_server import Raw, completion
from harness_run import harness, record
from lm_eval.api.registry import get_model

from lm_eval_kprobe import KprobeError, evaluate

QA = "kprobex_qa"


def refusal(message):
    return Raw({"error": {"message": message}}, 400)


def on_one_question(api, *responses):
    """Give these responses to one question, repeating the last, and greet otherwise."""
    waiting = list(responses)
    api.rule = lambda prompt, _: (
        (waiting.pop(0) if waiting[1:] else waiting[0]) if "plus 3" in prompt else None
    )


def outcome_of_that(result):
    return next(outcome for outcome in result.outcomes if "plus 3" in outcome.id)


def test_a_model_that_refuses_the_temperature_is_asked_without_it(api, sums, logged):
    api.rule = lambda _, request: (
        refusal("`temperature` is deprecated for this model.") if "temperature" in request else None
    )
    result = evaluate(api.lm("anthropic-chat"), QA, options=sums | {"system": "Be brief."})
    assert ["temperature" in request for request in api.requests].count(True) == 1
    assert api.requests[-1].keys() == {"model", "messages", "system", "max_tokens"}
    settings = result.record.model.settings
    assert (settings["request"], settings["refused"]) == ('{"max_tokens": 256}', "temperature")
    assert "refuses the field temperature" in logged.text


@pytest.mark.parametrize(
    ("content", "reason", "verdict"),
    [
        ([{"thinking": "12?"}, {"text": "It is "}, {"text": "13."}], "end_turn", "right"),
        ([], "end_turn", "no_reply"),
        ([{"thinking": "13"}], "max_tokens", "no_reply"),
        ([], "refusal", "declined"),
    ],
)
def test_anthropic_s_blocks_are_joined_without_the_thinking(api, sums, content, reason, verdict):
    on_one_question(api, Raw({"content": content, "stop_reason": reason}))
    result = evaluate(api.lm("anthropic-chat"), QA, options=sums)
    assert outcome_of_that(result).details["verdicts"] == [verdict]


def test_what_is_sent_does_not_depend_on_the_model_s_name(api, sums):
    options = sums | {"gen_kwargs": {"reasoning_effort": "low", "seed": None}}
    for name in ("gpt-4.1", "gpt-4.1-2025-04-14"):
        result = evaluate(api.lm("openai-chat-completions", name), QA, options=options, limit=1)
        sent = {"max_completion_tokens": 256, "reasoning_effort": "low", "temperature": 0}
        assert api.requests[-1] == sent | {"model": name, "messages": api.requests[-1]["messages"]}
        assert json.loads(result.record.model.settings["request"]) == sent


def test_each_refused_field_is_dropped_or_renamed_but_never_the_user_s_own(api, sums):
    def strict(_, request):
        if "max_tokens" in request:
            return refusal("'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        if "repetition_penalty" in request:
            return refusal("Bad request")
        return next(
            (refusal(f"Unknown: {f}") for f in ("seed", "temperature") if f in request), None
        )

    api.rule = strict
    evaluate(api.lm(), QA, options=sums, limit=1)
    assert api.requests[-1].keys() == {"model", "messages", "max_completion_tokens"}
    with pytest.raises(KprobeError, match=r"Unknown: temperature.*gen_kwargs"):
        evaluate(api.lm(), QA, options=sums | {"gen_kwargs": {"temperature": 0.7}})


def test_an_error_that_quotes_a_question_does_not_drop_a_field(api, sums):
    on_one_question(api, refusal("Cannot process 'At which temperature does it melt?'"))
    result = evaluate(api.lm(), QA, options=sums)
    assert all("temperature" in request for request in api.asked() if "plus 3" not in str(request))
    assert (result.record.counts["failed"], "refused" in result.record.model.settings) == (1, False)


@pytest.mark.parametrize(
    "response",
    [
        Raw({}),
        Raw({"detail": "overloaded"}),
        Raw({"object": "error", "message": "overloaded"}),
        Raw({"error": "no credit"}),
        Raw({"choices": []}),
        Raw([]),
        completion("13", "error"),
        Raw("<html>Bad gateway</html>"),
        Raw("down", 503),
    ],
    ids=lambda response: str(response.body)[:30],
)
def test_a_response_without_a_reply_is_tried_again_and_then_counted(api, sums, response):
    on_one_question(api, response)
    outcome = outcome_of_that(evaluate(api.lm(), QA, options=sums))
    assert (outcome.counts, len(api.asked("plus 3"))) == ({"no_reply": 1, "failed": 1}, 3)
    assert (outcome.values["wrong"], len(outcome.details["errors"])) == (0, 1)
    on_one_question(api, response, "13")
    assert outcome_of_that(evaluate(api.lm(), QA, options=sums)).values["acc"] == 1


def test_a_filtered_prompt_is_counted_and_the_run_goes_on(api, sums):
    on_one_question(api, Raw({"error": {"code": "content_filter"}}, 400))
    result = evaluate(api.lm(), QA, options=sums)
    assert (result.record.counts, len(api.asked())) == ({"filtered": 1, "no_reply": 1}, 8)


def test_a_key_that_a_server_repeats_is_not_stored(api, sums, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    on_one_question(api, Raw("Bad key sk-secret", 400))
    (error,) = outcome_of_that(evaluate(api.lm(), QA, options=sums)).details["errors"]
    assert error == "HTTP 400: Bad key ..."


def test_a_rate_limit_is_waited_out(api, sums):
    on_one_question(api, *[Raw("slow down", 429, {"Retry-After": 8})] * 4, "13")
    assert outcome_of_that(evaluate(api.lm(), QA, options=sums)).values["acc"] == 1
    assert api.waits == [8] * 4


def test_a_time_out_is_named(api, sums):
    release = threading.Event()
    api.rule = lambda prompt, _: "late" if "plus 3" in prompt and release.wait() else None
    try:
        outcome = outcome_of_that(evaluate(api.lm(timeout=1, max_retries=1), QA, options=sums))
    finally:
        release.set()
    assert outcome.details["errors"] == ["it timed out after 1 s"]


def test_litellm_s_null_is_no_reply_and_its_errors_are_counted(sums, monkeypatch):
    def complete(messages, **_):
        prompt = messages[-1]["content"]
        if "plus 4" in prompt:
            raise type("BadRequestError", (Exception,), {"status_code": 400})("too long")
        return SimpleNamespace(model_dump=lambda: completion(None if "3" in prompt else "Hi").body)

    monkeypatch.setitem(sys.modules, "litellm", SimpleNamespace(completion=complete))
    result = evaluate(get_model("litellm")(model="m", num_concurrent=2), QA, options=sums)
    assert result.record.counts == {"empty": 1, "failed": 1, "no_reply": 2}


def test_concurrent_requests_work_inside_an_event_loop(api, sums):
    async def in_a_notebook():
        await asyncio.sleep(0)
        return evaluate(api.lm(num_concurrent=4), QA, options=sums)

    assert asyncio.run(in_a_notebook()).record.tested == 8


def test_a_vllm_server_is_told_to_apply_no_repetition_penalty(api, sums):
    evaluate(api.lm(), QA, options=sums, limit=1)
    assert (api.requests[-1]["repetition_penalty"], api.requests[-1]["temperature"]) == (1, 0)


def test_a_rerun_asks_only_for_what_is_missing(api, sums, tmp_path):
    def run():
        api.requests.clear()
        results = harness(api.lm(), [QA], sums, use_cache=str(tmp_path / "cache"))
        return record(results, QA)["counts"].get("no_reply", 0), len(api.asked())

    faults = {"plus 1": completion(None), "plus 2": completion("It is", "length")}
    faults |= {"plus 3": Raw({"error": "content_filter"}, 400), "brick": completion(None)}
    api.rule = lambda prompt, _: next((r for key, r in faults.items() if key in prompt), None)
    assert run() == (3, 8)
    faults.clear()
    assert [run(), run()] == [(0, 3), (0, 0)]


def test_prompts_that_always_fail_do_not_stop_a_rerun(api, sums):
    api.rule = lambda prompt, _: Raw("", 500) if "plus" in prompt and "8" not in prompt else None
    assert evaluate(api.lm(), QA, options=sums).record.counts["failed"] == 7


@pytest.mark.parametrize("status", [401, 500])
def test_an_api_that_goes_down_stops_the_run_and_keeps_what_was_paid_for(
    api, sums, tmp_path, status
):
    api.rule = lambda *_: Raw("gone", status) if len(api.asked()) > 3 else None
    with pytest.raises(KprobeError, match=rf"HTTP {status}: gone.*use_cache"):
        harness(api.lm(), [QA], sums, use_cache=str(tmp_path / "cache"))
    api.rule, api.requests = lambda *_: None, []
    harness(api.lm(), [QA], sums, use_cache=str(tmp_path / "cache"))
    assert len(api.asked()) == 5
