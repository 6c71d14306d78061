"""Generates text through a provider's API, so that one bad response never ends a paid run."""

import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from typing import Any

import requests
from lm_eval.api.model import LM
from lm_eval.models.api_models import JsonChatStr, TemplateAPI
from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from lm_eval_kprobe.common import KprobeError, first_line, warn_once
from lm_eval_kprobe.models.generation import Decoding, Reply

Body = dict[str, Any]

# Fields that we add, and leave out again for a provider that refuses them.
_VLLM_FIELDS = ("repetition_penalty", "skip_special_tokens")
_OPTIONAL_FIELDS = ("temperature", "seed", "stop", *_VLLM_FIELDS)
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
_PROMPT_FIELDS = ("messages", "prompt", "system", "model")

_BAD_REQUEST = (400, 413, 422)
_NO_ACCESS = (401, 402, 403, 404, 405)
_FILTERED = re.compile(
    r"content[ _-]?(?:filter|policy|management)|moderation|flagged|safety|inappropriate", re.I
)
_BACKOFF = wait_exponential(multiplier=0.5, min=1, max=10)
_LONGEST_WAIT = 300
_ATTEMPTS_WHEN_TOLD_TO_WAIT = 6
_FAILURES_BEFORE_CHECKING = 3


class _RequestError(Exception):
    """An API request failed. `status` is the HTTP status, or None if there was no usable reply."""

    def __init__(self, cause: str, status: int | None = None, wait: float | None = None) -> None:
        super().__init__(cause)
        self.status, self.wait = status, wait

    @property
    def may_pass(self) -> bool:
        """Whether the same request may succeed if it is sent again."""
        return self.status not in (*_BAD_REQUEST, *_NO_ACCESS)


def is_chat_api(lm: LM) -> bool:
    """Tell whether a backend sends chat messages to a server."""
    # Anthropic's does not derive from the others' class.
    return isinstance(lm, LocalChatCompletion) or hasattr(lm, "anthropic_version")


class ApiSender:
    """Sends one request for each prompt, `num_concurrent` at a time.

    The harness's class builds and posts a request. Retrying and reading the response are done
    here, since the harness takes errors for empty replies and stops at a filtered prompt.
    """

    def __init__(self, lm: TemplateAPI, *, keeps_special_tokens: bool = False) -> None:
        self._lm, self._keeps_special_tokens = lm, keeps_special_tokens
        self._refused: frozenset[str] = frozenset()
        self._has_replied = False
        self._failures_in_a_row = 0
        self._fatal: KprobeError | None = None

    def __call__(self, texts: Sequence[str], decoding: Decoding) -> Iterator[Reply]:
        """Send the prompts to the API and yield the replies. A fatal error is raised only after."""
        self._fatal = None
        with ThreadPoolExecutor(max(1, self._lm._concurrent, self._lm._batch_size)) as pool:
            yield from pool.map(lambda text: self._reply_or_fault(text, decoding), texts)
        if self._fatal:
            raise self._fatal

    def describe(self, decoding: Decoding) -> dict[str, str]:
        """Return the fields that are sent with each prompt, and those that were refused."""
        body = self._body("?", decoding, self._refused)
        sent = {name: value for name, value in body.items() if name not in _PROMPT_FIELDS}
        refused = {"refused": ", ".join(sorted(self._refused))} if self._refused else {}
        return {"request": json.dumps(sent, sort_keys=True), **refused}

    def _reply_or_fault(self, text: str, decoding: Decoding) -> Reply:
        """Return one prompt's reply, or an empty one with a fault. Record any fatal error."""
        if self._fatal:
            return Reply("", fault="failed")
        try:
            reply = self._ask(text, decoding)
        except _RequestError as error:
            cause = self._without_key(str(error))
            if not error.may_pass and _FILTERED.search(cause):
                return Reply("", fault="filtered", error=cause)
            self._failures_in_a_row += 1
            if error.status in _NO_ACCESS or self._is_down(decoding):
                self._fatal = KprobeError(
                    f"The API gave no reply ({cause}). Check base_url, the key, the model's name "
                    "and any gen_kwargs. With --use_cache, a new run goes on from here."
                )
            return Reply("", fault="failed", error=cause)
        self._has_replied, self._failures_in_a_row = True, 0
        return reply

    def _without_key(self, text: str) -> str:
        """Return `text` with the API key replaced by "...", so that it is safe to log."""
        for name, value in self._lm.header.items():
            if re.search("auth|key", name, re.I) and len(key := value.split(" ")[-1]) > 3:
                text = text.replace(key, "...")
        return text

    def _is_down(self, decoding: Decoding) -> bool:
        """After several failures in a row, tell whether the API also fails on a harmless prompt."""
        if self._failures_in_a_row < _FAILURES_BEFORE_CHECKING or self._fatal:
            return False
        self._failures_in_a_row = 0
        try:
            self._ask("Say hello.", decoding)
        except _RequestError:
            return True
        return False

    def _ask(self, text: str, decoding: Decoding) -> Reply:
        """Return the reply to a prompt, with retries, dropping optional fields that are refused."""
        refused = self._refused
        retrying = Retrying(
            retry=retry_if_exception(lambda e: isinstance(e, _RequestError) and e.may_pass),
            stop=self._gives_up,
            wait=lambda state: _told_to_wait(state) or _BACKOFF(state),
            reraise=True,
        )
        while True:
            body = self._body(text, decoding, refused)
            try:
                reply = retrying(self._post, body)
                break
            except _RequestError as error:
                # Another thread may have learnt more since this request was built.
                more = (self._blamed_fields(error, body, decoding) | self._refused) - refused
                if not more or (refused | more).issuperset(_LIMIT_FIELDS):
                    raise
                refused |= more
        # Only a request that then succeeds shows that those fields were to blame.
        for name in refused - self._refused - {*_VLLM_FIELDS, *_LIMIT_FIELDS}:
            warn_once(f"{self._lm.model} refuses the field {name}, so its own default applies.")
        self._refused |= refused
        return reply

    def _gives_up(self, state: RetryCallState) -> bool:
        """Tell whether to stop retrying. A server that says when to retry gets more attempts."""
        least = _ATTEMPTS_WHEN_TOLD_TO_WAIT if _told_to_wait(state) else 1
        return state.attempt_number >= max(self._lm.max_retries, least)

    def _blamed_fields(self, error: _RequestError, body: Body, decoding: Decoding) -> set[str]:
        """Return the request's fields that an error rejects, and that may be left out.

        Those are only fields that we added, never the user's own.
        """
        if error.status not in _BAD_REQUEST or _FILTERED.search(str(error)):
            return set()
        named, ours = set(re.findall(r"\w+", str(error))), body.keys() - decoding.gen_kwargs.keys()
        blamed = ours & named & set(_OPTIONAL_FIELDS)
        if "max_completion_tokens" in named and not self._has_replied:  # it wants the other name
            blamed |= ours & set(_LIMIT_FIELDS)
        return blamed or (set() if self._has_replied else ours & set(_VLLM_FIELDS))

    def _body(self, text: str, decoding: Decoding, refused: frozenset[str]) -> Body:
        """Build the request for one prompt, without the `refused` fields."""
        lm = copy(self._lm)
        message: object = text
        if is_chat_api(lm):
            message = JsonChatStr(json.dumps(decoding.turns(text)))
        elif lm.tokenized_requests:
            # As under `hf`: raw text gets the tokenizer's BOS, and a chat template writes its own.
            lm.add_bos_token = not decoding.chat
            message = lm.tok_encode(text, add_special_tokens=lm.add_bos_token)
        settings = {"max_gen_toks": decoding.max_tokens, "until": list(decoding.stop)}
        body: Body = lm._create_payload(
            lm.create_message([message]),
            generate=True,
            gen_kwargs=settings,
            seed=lm._seed,
            eos=None,
        )
        # The harness guesses temperature and stop texts from the model's name.
        stop_field = "stop_sequences" if "stop_sequences" in body else "stop"
        body |= {"temperature": 0, stop_field: list(decoding.stop) or None}
        if type(lm) in (LocalCompletionsAPI, LocalChatCompletion):
            body["repetition_penalty"] = 1.0  # or vLLM applies the checkpoint's own
            body["skip_special_tokens"] = False if self._keeps_special_tokens else None
        for name in refused & body.keys():
            if (value := body.pop(name)) and name in _LIMIT_FIELDS:
                body[_LIMIT_FIELDS[name == "max_tokens"]] = value
        return {
            name: v for name, v in decoding.with_user_settings(body).items() if name != "do_sample"
        }

    def _post(self, body: Body) -> Reply:
        """Send one request through the harness's class, and read the reply from its response."""
        lm = copy(self._lm)
        lm._create_payload, lm.eos_string = lambda *_, **__: body, None
        try:
            lm.header  # noqa: B018 (it reads the key)
        except ValueError as error:
            raise KprobeError(first_line(error)) from error
        try:
            response = lm.model_call(["unused"], generate=True)
        except requests.HTTPError as error:
            answer = error.response
            raise _http_error(answer.status_code, answer.text, answer) from error
        except requests.Timeout as error:
            raise _RequestError(f"it timed out after {lm.timeout} s") from error
        except requests.JSONDecodeError as error:
            raise _RequestError(f"the response is not JSON: {error.doc[:100]}") from error
        except OSError as error:
            raise _RequestError(f"the connection failed with {type(error).__name__}") from error
        except Exception as error:  # LiteLLM has error types of its own, each with a status
            if not isinstance(status := getattr(error, "status_code", None), int):
                raise
            raise _http_error(status, str(error), getattr(error, "response", None)) from error
        try:
            return _read_response(lm, response)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise _RequestError(f"the response holds no reply: {response!r:.200}") from error


def _http_error(status: int, text: str, response: Any) -> _RequestError:
    """Build the error for an HTTP status, with the wait that Retry-After asks for."""
    header, wait = getattr(response, "headers", {}).get("Retry-After", ""), None
    with suppress(InvalidHeader):
        wait = min(Retry().parse_retry_after(header.partition(".")[0]), _LONGEST_WAIT)
    return _RequestError(f"HTTP {status}: {' '.join(text.split())[:500]}", status, wait)


def _told_to_wait(state: RetryCallState) -> float | None:
    """Return the Retry-After seconds of the last failed attempt, or None if it had none."""
    error = state.outcome and state.outcome.exception()
    return error.wait if isinstance(error, _RequestError) else None


def _read_response(lm: TemplateAPI, response: Body) -> Reply:
    """Parse a response in OpenAI's, Anthropic's or a plugin's format, or raise an error."""
    if not type(lm).parse_generations.__module__.startswith("lm_eval."):  # a plugin's own format
        return Reply(lm.parse_generations(outputs=response)[0] or "")
    if response.get("error"):
        raise ValueError
    if "choices" in response:
        choice = response["choices"][0]
        reason = choice.get("finish_reason")
        message = choice.get("message") or {"content": choice.get("text")}
        if not choice.keys() & {"message", "text"} and reason != "content_filter":
            raise ValueError
    else:
        reason, message = response.get("stop_reason"), {"content": list(response["content"])}
    content = message.get("content") or ""
    # In a reply that comes in parts, the thinking has no `text`.
    text = content if isinstance(content, str) else "".join(p.get("text", "") for p in content)
    if reason == "error":
        raise ValueError
    if reason == "content_filter":
        return Reply(text, fault="filtered")
    if reason == "refusal" or message.get("refusal"):
        return Reply(message.get("refusal") or text, fault="refused")
    if end := getattr(lm, "think_end_token", None):
        text = text.rpartition(end)[2].lstrip()
    return Reply(text, cut_off=reason in ("length", "max_tokens"))
