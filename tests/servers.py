"""Servers on loopback: a stand-in that runs a model of ours, and real programs."""

import json
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests
import torch
from support import free_port


@contextmanager
def serving(answer):
    """Yield a server's address. It replies `answer(path, body)`: JSON, a code or cut bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            length = int(self.headers["Content-Length"] or 0)
            reply = answer(self.path, json.loads(self.rfile.read(length)) if length else None)
            is_cut = isinstance(reply, bytes)
            body = reply if is_cut else json.dumps(reply).encode()
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body) + is_cut))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{http.server_port}"
        finally:
            http.shutdown()


@dataclass
class Completions:
    """OpenAI's completions API on a local model. Like vLLM, it ignores fields that it lacks."""

    lm: object
    has_echo: bool = True
    has_chosen_tokens: bool = False
    chosen_shift: float = 0.0
    prompts: list = field(default_factory=list)
    calls: int = 0

    def __call__(self, path, body):
        if path != "/v1/completions":
            vllm = {"/v1/models": {"data": [{"owned_by": "vllm"}]}, "/version": {"version": "9"}}
            return vllm.get(path, 404) if self.has_chosen_tokens else 404
        self.prompts += body["prompt"]
        self.calls += 1
        scored = [self._logprobs(prompt, body) for prompt in body["prompt"]]
        return {"choices": [{"index": n, "logprobs": own} for n, own in enumerate(scored)]}

    @torch.no_grad()
    def _logprobs(self, prompt, body):
        table = self.lm.model(torch.tensor([prompt])).logits[0].log_softmax(dim=-1)
        scores = table[range(len(prompt)), [*prompt[1:], int(table[-1].argmax())]].tolist()
        best = [{"best": score} for score in table.max(dim=-1).values.tolist()]
        if self.has_chosen_tokens:
            for token in body.get("logprob_token_ids", ()):
                best[-1][f"token_id:{token}"] = table[-1, token].item() + self.chosen_shift
        if body.get("echo") and self.has_echo:
            return {"token_logprobs": [None, *scores], "top_logprobs": [None, *best]}
        return {"token_logprobs": scores[-1:], "top_logprobs": best[-1:]}


@contextmanager
def started(command, log, environment=None):
    """Run a real server on a free port, and yield its address once it is healthy."""
    port = free_port()
    address, where = f"http://127.0.0.1:{port}", ["--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        server = subprocess.Popen([*command, *where], stdout=output, stderr=output, env=environment)
    try:
        for _ in range(6000):
            assert server.poll() is None, log.read_text()[-2000:]
            with suppress(requests.ConnectionError):
                if requests.get(f"{address}/health", timeout=60).ok:
                    break
            time.sleep(0.1)
        yield address
    finally:
        server.terminate()
        server.wait()
