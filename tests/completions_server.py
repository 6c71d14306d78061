"""A server on loopback that answers as OpenAI's completions API does with `echo` and `logprobs`."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch


@torch.no_grad()
def _choice(lm, index, prompt):
    """Echo the prompt's scores, of which the first is null, and then one generated token's."""
    table = lm.model(torch.tensor([prompt])).logits[0].log_softmax(dim=-1)
    tokens = [*prompt, int(table[-1].argmax())]
    scores = table[range(len(prompt)), tokens[1:]].tolist()
    best = [{lm.tokenizer.decode(line.argmax()): line.max().item()} for line in table]
    logprobs = {"token_logprobs": [None, *scores], "top_logprobs": [None, *best]}
    return {"index": index, "text": lm.tokenizer.decode(tokens), "logprobs": logprobs}


@contextmanager
def serving(lm):
    """Yield the address, and a list that fills with the prompts asked."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert (request["echo"], request["logprobs"], request["max_tokens"]) == (True, 1, 1)
            asked.extend(request["prompt"])
            choices = [_choice(lm, *numbered) for numbered in enumerate(request["prompt"])]
            body = json.dumps({"choices": choices}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{http.server_port}/v1/completions", asked
        finally:
            http.shutdown()
