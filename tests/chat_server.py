"""A chat API on loopback, in OpenAI's and Anthropic's formats, that replies as a test tells it."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lm_eval.api.registry import get_model

PATHS = {"anthropic-chat": "/v1/messages"}


@dataclass
class Raw:
    """A response that is sent as it is."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def completion(content, finish="stop", **more):
    choice = {"index": 0, "finish_reason": finish, "message": {"content": content, **more}}
    return Raw({"choices": [choice]})


class ChatServer:
    """`rule(prompt, request)` gives a text or a `Raw`. None stands for a greeting."""

    def __init__(self):
        self.rule, self.requests, self.root = lambda prompt, request: None, [], ""

    def lm(self, backend="local-chat-completions", model="m", **more):
        return get_model(backend)(**{"model": model, "base_url": self.url(backend), **more})

    def url(self, backend="local-chat-completions"):
        return self.root + PATHS.get(backend, "/v1/chat/completions")

    def name(self, model):
        return f"local-chat-completions:{model},base_url={self.url()},max_retries=1"

    def asked(self, part="?"):
        return [request for request in self.requests if part in prompt_of(request)]

    def respond(self, path, request):
        self.requests.append(request)
        reply = self.rule(prompt_of(request), request)
        if isinstance(reply, Raw):
            return reply
        text = "Hello." if reply is None else reply
        if path == "/v1/messages":
            return Raw({"content": [{"type": "text", "text": text}], "stop_reason": "end_turn"})
        return completion(text)


def prompt_of(request):
    content = request["messages"][-1]["content"]
    return content if isinstance(content, str) else content[0]["text"]


@contextmanager
def chat_server():
    server = ChatServer()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            raw = server.respond(self.path, request)
            body = (raw.body if isinstance(raw.body, str) else json.dumps(raw.body)).encode()
            self.send_response(raw.status)
            for name, value in {"Content-Length": len(body), **raw.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        server.root = f"http://127.0.0.1:{http.server_port}"
        try:
            yield server
        finally:
            http.shutdown()
