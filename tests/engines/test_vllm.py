"""Our adapters on replies recorded from vLLM 0.32, and on the real one where there is one."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import naive
import numpy as np
import pytest
from engines.vllm_questions import ENGINE_ARGS, GAPS, MODEL, SENTENCE, ask, request_key
from harness_run import QUICK_OPTIONS
from lm_eval.api.model import TemplateLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from probing import pretrained
from servers import serving, started
from support import ROOT

from lm_eval_kprobe import KprobeError, evaluate
from lm_eval_kprobe.common import digest
from lm_eval_kprobe.harness import loading
from lm_eval_kprobe.models.engines import vllm
from lm_eval_kprobe.results.store import read_run

pytestmark = pytest.mark.slow

REPLIES = json.loads((Path(__file__).parent / "files" / "vllm_replies.json").read_text())


class VLLM(TemplateLM):
    """Has what we use of the harness's class, and replays the engine."""

    eot_token_id = loglikelihood_rolling = generate_until = _loglikelihood_tokens = None
    max_length, prefix_token_id, data_parallel_size, lora_request = 1024, 50256, 1, None

    def __init__(self):
        super().__init__()
        self.tokenizer, self.calls = pretrained(MODEL).tokenizer, 0
        engine = SimpleNamespace(model_config=SimpleNamespace(dtype="torch.float32"))
        self.model = SimpleNamespace(generate=self._replay, llm_engine=engine)

    def tok_encode(self, text, **_):
        return self.tokenizer.encode(text)

    def _replay(self, prompts, settings, **_):
        def entries(positions):
            return [
                own and {int(token): SimpleNamespace(logprob=s) for token, s in own.items()}
                for own in positions or ()
            ]

        self.calls += 1
        return [
            SimpleNamespace(
                outputs=[SimpleNamespace(logprobs=entries(reply["logprobs"]))],
                prompt_logprobs=entries(reply["prompt_logprobs"]),
            )
            for reply in map(REPLIES["in_process"].get, map(request_key, prompts, settings))
        ]


def assert_equals_naive(scored):
    lm, (*answers, sentence) = pretrained(MODEL), scored
    for gap, scores in zip(GAPS, answers, strict=True):
        for place in (0, 1, -1):
            expected = naive.causal_answer(lm, gap.before, gap.answers[place]).sum()
            assert scores.totals[place] == pytest.approx(expected, abs=3e-4)
    tokens = naive.causal_sentence(lm, SENTENCE.text)
    naive.assert_matches(sentence, [tokens[:3], tokens[3:]])


def test_in_process_on_recorded_replies(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(SamplingParams=dict))
    monkeypatch.setattr(vllm, "version", lambda _: "0.32.0")
    scored, model = ask(lm := VLLM())
    assert_equals_naive(scored)
    assert (model.settings()["scorer"], model.settings()["engine"]) == (
        "chosen_tokens",
        "vllm 0.32.0",
    )
    # Two calls check the engine. Three nodes and two requests, then two, then one sentence.
    assert (lm.calls, model.requests_sent) == (4, 6)


@pytest.mark.parametrize("logprobs", [None, [{}]])
def test_in_process_scores_that_vllm_leaves_out_are_marked(logprobs, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(SamplingParams=dict))
    monkeypatch.setattr(vllm, "version", lambda _: "0.32.0")
    replies = [logprobs, [{7: SimpleNamespace(logprob=-2.0)}]]
    llm = SimpleNamespace(
        generate=lambda *_, **__: [
            SimpleNamespace(outputs=[SimpleNamespace(logprobs=own)]) for own in replies
        ],
        llm_engine=SimpleNamespace(model_config=SimpleNamespace(dtype="float32")),
    )
    found = vllm.Vllm(llm).next_logprobs([((1,), (7,)), ((2,), (7, 8))])
    np.testing.assert_equal(found, [[np.nan], [-2, np.nan]])


def test_a_command_lets_vllm_spawn_its_workers(monkeypatch):
    def backend(**_):
        return SimpleNamespace(method=os.environ.get("VLLM_WORKER_MULTIPROC_METHOD"))

    monkeypatch.setattr(loading, "get_model", lambda _: backend)
    monkeypatch.delenv("VLLM_WORKER_MULTIPROC_METHOD", raising=False)
    assert loading.NamedModel.parse("vllm:any", "").load().method == "spawn"


def test_a_server_on_recorded_replies():
    with serving(lambda path, body: REPLIES["served"][digest([path, body])]) as address:
        scored, model = ask(LocalCompletionsAPI(f"{address}/v1/completions", model=MODEL))
    assert_equals_naive(scored)
    assert (model.settings()["scorer"], model.settings()["window"]) == ("chosen_tokens", "1023")
    assert model.settings()["engine"].startswith("vllm 0.32")


def test_a_set_up_that_would_load_the_model_for_each_call_is_refused():
    (lm := VLLM()).data_parallel_size = 2
    with pytest.raises(KprobeError, match="vllm serve MODEL --data-parallel-size"):
        evaluate(lm, "kprobex_mini_dual")


@pytest.mark.skipif("KPROBE_TEST_VLLM" not in os.environ, reason="KPROBE_TEST_VLLM is not set")
@pytest.mark.parametrize("is_served", [False, True])
@pytest.mark.parametrize(
    ("tasks", "limit", "options"), [("kprobe_*", 2, QUICK_OPTIONS), ("kprobe-core", 20, {})]
)
def test_real_vllm_gives_the_predictions_of_transformers(
    published, is_served, tasks, limit, options, tmp_path
):
    programs = Path(os.environ["KPROBE_TEST_VLLM"]) / "bin"
    # Else vLLM reports its use, and looks for its address by way of an outside host.
    at_home = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environment = os.environ | at_home | {"PYTHONPATH": str(ROOT)}
    command = [programs / "lm_eval", "--tasks", tasks, "--limit", str(limit), "--log_samples"]
    command += ["--metadata", json.dumps({"kprobe": options}), "--output_path", tmp_path / "run"]
    with ExitStack() as stack:
        if is_served:
            flags = [
                f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
                for name, value in ENGINE_ARGS.items()
            ]
            serve = [programs / "vllm", "serve", MODEL, *flags]
            address = stack.enter_context(started(serve, tmp_path / "log", environment))
            arguments = f"model={MODEL},base_url={address}/v1/completions"
            command += ["--model", "local-completions", "--model_args", arguments]
        else:
            arguments = ",".join(f"{name}={value}" for name, value in ENGINE_ARGS.items())
            command += ["--model", "vllm", "--model_args", f"pretrained={MODEL},{arguments}"]
        subprocess.run(command, check=True, env=environment)
    run = read_run(tmp_path / "run")
    for task, result in evaluate(pretrained(MODEL), tasks, limit=limit, options=options).items():
        assert run.tasks[task].model.settings["scorer"] == "chosen_tokens"
        expected = {outcome.id: outcome.prediction for outcome in result.outcomes}
        assert {outcome.id: outcome.prediction for outcome in run.outcomes(task)} == expected
