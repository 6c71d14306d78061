"""What the tests ask of vLLM. As a script, it records the real one's replies.

python tests/engines/vllm_questions.py ADDRESS_OF_A_SERVER
"""

import json
import sys
from pathlib import Path

import requests

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.queries import Gap, Sentence

MODEL = "distilbert/distilgpt2"
ENGINE_ARGS = {"dtype": "float32", "enforce_eager": True, "max_model_len": 1024, "block_size": 32}
TRUNK = "New Fact: The city of Lyon lies in Japan.\n" * 6
GAPS = [
    Gap(f"{TRUNK}Lyon is in ", ("France", "Japan", "Papua New Guinea")),
    # More first tokens than one request takes.
    Gap("The answer is ", tuple(map(str, range(130)))),
]
SENTENCE = Sentence(("Peru is", " in South America."))


def ask(lm):
    model = open_model(lm)
    return [*model.score_answers(GAPS), *model.score_sentences([SENTENCE])], model


def request_key(prompt, settings):
    chosen = settings.get("logprob_token_ids")
    return digest([prompt["prompt_token_ids"], chosen, settings.get("prompt_logprobs")])


def record_in_process(replies):
    from lm_eval.models.vllm_causallms import VLLM

    lm = VLLM(MODEL, **ENGINE_ARGS)
    generate = lm.model.generate

    def plain(positions):
        return positions and [own and {t: e.logprob for t, e in own.items()} for own in positions]

    def recording(prompts, settings, **more):
        outputs = generate(prompts, settings, **more)
        for prompt, own, output in zip(prompts, settings, outputs, strict=True):
            asked = {name: getattr(own, name) for name in ("logprob_token_ids", "prompt_logprobs")}
            replies[request_key(prompt, asked)] = {
                "logprobs": plain(output.outputs[0].logprobs),
                "prompt_logprobs": plain(output.prompt_logprobs),
            }
        return outputs

    lm.model.generate = recording
    ask(lm)


def record_served(replies, address):
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from servers import serving

    def relay(path, body):
        reply = requests.request("POST" if body else "GET", address + path, json=body, timeout=60)
        replies[key := digest([path, body])] = reply.json() if reply.ok else reply.status_code
        return replies[key]

    with serving(relay) as relayed:
        ask(LocalCompletionsAPI(f"{relayed}/v1/completions", model=MODEL))


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent.parent))
    recorded = {"in_process": {}, "served": {}}
    record_served(recorded["served"], sys.argv[1])
    record_in_process(recorded["in_process"])
    (Path(__file__).parent / "files" / "vllm_replies.json").write_text(json.dumps(recorded) + "\n")
