"""llama.cpp's server. It echoes no prompt, but reports the raw score of a token that is forced."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, starmap, takewhile
from typing import Any

import numpy as np
from more_itertools import chunked
from scipy.special import logsumexp

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.engines.base import BadReplyError, Engine, TokenQuery, token_by_token
from lm_eval_kprobe.models.engines.client import Client
from lm_eval_kprobe.models.generation import Decoding, Generator, Reply, thinking_tokens
from lm_eval_kprobe.models.queries import Floats
from lm_eval_kprobe.models.tokens import ANCHOR, TextEncoder, Tokens

# One reply with the whole vocabulary costs about as much as this many with one token.
_MOST_FORCED_TOKENS = 6
_FORCE = 1000
# No token has this number, and the server passes numbers through its tokenizer unchanged.
_SEPARATOR = -1

# llama-server shows this template, its own, for a file that has none.
_STAND_IN_TEMPLATE = "{%- for message in messages -%}\n  {{- '<|im_start|>' + message.role"


def routed(client: Client, name: str | None) -> Client:
    """Return a client bound to model `name` if the server is a router, or else `client`."""
    client.require_access("/props")
    if client.optional("/props").get("role") != "router":
        return client
    cards = client.request("/v1/models")["data"]
    fitting = [c["id"] for c in cards if name in (None, c["id"], *c.get("aliases", ()))]
    if len(fitting) != 1:
        raise KprobeError(
            f"Name one of the models of {client.root} with model=NAME: "
            f"{', '.join(card['id'] for card in cards)}. The backend gguf of lm_eval 0.4.13 drops "
            "that name, so there use local-completions, or `kprobe run`."
        )
    chosen = replace(client, model=fitting[0])
    chosen.request("/props")  # loads the model, whose size the server lists only then
    return chosen


class LlamaEncoder(TextEncoder):
    """The tokenizer in the GGUF file."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.find_special_tokens(self._tokenise(ANCHOR, add_special=True))

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        content = [part for text in texts for part in (text, _SEPARATOR)]
        tokens = iter(self._tokenise(content, parse_special=False))
        return [tuple(takewhile(_SEPARATOR.__ne__, tokens)) for _ in texts]

    def encode_special(self, text: str) -> Tokens:
        return tuple(self._tokenise(text, parse_special=True))

    def render_chat(self, turns: list[dict[str, str]], template_args: Mapping[str, Any]) -> str:
        return str(self._client.request("/apply-template", {"messages": turns})["prompt"])

    def _tokenise(self, content: object, **flags: bool) -> list[int]:
        return list(self._client.request("/tokenize", {"content": content, **flags})["tokens"])


class LlamaServer(Engine):
    """Gets next-token log-probabilities from llama.cpp's HTTP server."""

    def __init__(self, client: Client, vocabulary_size: int) -> None:
        properties = client.request("/props")
        self._client = replace(client, in_flight=properties["total_slots"])
        self._vocabulary_size = vocabulary_size
        self._is_text: dict[int, bool] = {}
        self.settings = {"engine": f"llama.cpp {properties['build_info']}"}
        self.length: int = properties["default_generation_settings"]["n_ctx"]
        self.encoder = LlamaEncoder(client)
        self.prefix = self.encoder.encode_special(
            properties["bos_token"] or properties["eos_token"]
        )
        ((self._any_word,),) = self.encoder.encode([ANCHOR])

    def next_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        self._record_valid_tokens({token for _, tokens in questions for token in tokens})
        self.requests_sent += sum(len(t) if self._can_force(t) else 1 for _, t in questions)
        # Each slot remembers its last prompt, so each gets a run of neighbours.
        runs = list(chunked(questions, math.ceil(len(questions) / self._client.in_flight)))
        return list(chain(*self._client.each(lambda run: list(starmap(self._score, run)), runs)))

    def reference_logprobs(self, questions: Sequence[TokenQuery]) -> list[Floats]:
        """Score answers token by token from the full vocabulary's scores, for a self-check."""
        return [
            np.concatenate([self._score_by_listing(*step) for step in token_by_token(question)])
            for question in questions
        ]

    def _score(self, prefix: Tokens, tokens: Tokens) -> Floats:
        """Return the log-probability of each of `tokens` as the next token after `prefix`."""
        if not self._can_force(tokens):
            return self._score_by_listing(prefix, tokens)
        return np.array([self._force_token(prefix, token, 1)["logprob"] for token in tokens])

    def _score_by_listing(self, prefix: Tokens, tokens: Tokens) -> Floats:
        """Score some next tokens from a reply that lists the whole vocabulary."""
        entries = self._force_token(prefix, self._any_word, self._vocabulary_size)["top_logprobs"]
        scores = {entry["id"]: entry["logprob"] for entry in entries}
        if not scores.keys() >= set(tokens) or None in scores.values():
            raise BadReplyError("llama-server left out the scores of some tokens")
        if abs(logsumexp(list(scores.values()))) > 0.01:
            raise BadReplyError("llama-server's probabilities do not sum to 1")
        return np.array([scores[token] for token in tokens])

    def _force_token(self, prefix: Tokens, forced: int, listed: int) -> dict[str, Any]:
        """Make the server generate token `forced`. Return its score and the top `listed` ones."""
        body = {
            "prompt": prefix,
            "n_predict": 1,
            "n_probs": listed,
            "temperature": 0,
            "logit_bias": [[forced, _FORCE]],
            "cache_prompt": True,
            "response_fields": ["completion_probabilities"],
        }
        entries = self._client.request("/completion", body).get("completion_probabilities") or [{}]
        if entries[0].get("id") != forced or entries[0].get("logprob") is None:
            raise BadReplyError(f"llama-server gave no score for the token {forced}")
        return dict(entries[0])

    def _can_force(self, tokens: Tokens) -> bool:
        """Tell whether to score these tokens by a `logit_bias` request each: few, valid UTF-8."""
        return len(tokens) <= _MOST_FORCED_TOKENS and all(self._is_text[t] for t in tokens)

    def _record_valid_tokens(self, tokens: set[int]) -> None:
        """Record which tokens are valid UTF-8. Only those can be scored through `logit_bias`."""
        if new := sorted(tokens - self._is_text.keys()):
            pieces = self._client.request("/tokenize", {"content": new, "with_pieces": True})
            for entry in pieces["tokens"]:
                self._is_text[entry["id"]] = isinstance(entry["piece"], str)


def llama_generator(client: Client, properties: Mapping[str, Any]) -> Generator:
    """Build the generator of a GGUF server. Only llama-server has `properties`, from /props."""
    if not properties:
        return Generator(partial(_generate, client))
    encoder, template = LlamaEncoder(client), properties.get("chat_template") or ""
    # The server leaves special tokens out of a reply, unless it is told to preserve them.
    marks = sorted(thinking_tokens(re.findall(r"<[^<>\s]+>|\[/?\w+\]", template)))
    generator = Generator(
        partial(_generate, replace(client, in_flight=properties["total_slots"]), marks=marks),
        count_tokens=lambda text: len(encoder.opening + encoder.encode_special(text)),
        window=properties["default_generation_settings"]["n_ctx"],
        special_tokens=set(filter(None, (properties["bos_token"], properties["eos_token"]))),
    )
    if not template or template.startswith(_STAND_IN_TEMPLATE):
        return generator
    return generator.with_template(lambda turns: encoder.render_chat(turns, {}))


def _generate(
    client: Client, texts: Sequence[str], decoding: Decoding, marks: Sequence[str] = ()
) -> list[Reply]:
    """Generate a reply to each text. `marks` are the special tokens that are kept in it."""
    settings = decoding.with_user_settings(
        {
            "max_tokens": decoding.max_tokens,
            "stop": decoding.stop,
            "temperature": 0,
            "repeat_penalty": decoding.gen_kwargs.get("repetition_penalty", 1),
            "preserved_tokens": marks or None,
        }
    )

    def request_one_completion(text: str) -> Reply:
        try:
            (choice,) = client.request("/v1/completions", {"prompt": text, **settings})["choices"]
        except BadReplyError as error:
            return Reply("", fault="failed", error=str(error))
        return Reply(choice["text"], cut_off=choice["finish_reason"] == "length")

    return client.each(request_one_completion, texts)
