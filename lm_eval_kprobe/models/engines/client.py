"""Talks JSON to a server, with several requests in flight."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import requests
from requests.adapters import HTTPAdapter
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt
from urllib3.util import Retry

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.engines.base import BadReplyError

T = TypeVar("T")
U = TypeVar("U")

_PASSING_ERRORS = (408, 429, 500, 502, 503, 504)


@dataclass
class Client:
    """Sends JSON requests to one server, and retries those that fail for a passing reason."""

    root: str
    """The address before /v1."""
    headers: Mapping[str, str] = field(default_factory=dict)
    verify: bool | str = True
    timeout: float = 300
    retries: int = 5
    in_flight: int = 8
    model: str | None = None
    """Named in every request, for a server that routes them to one of its models."""

    def __post_init__(self) -> None:
        """Open the HTTP session, with retries and a pool of `in_flight` connections."""
        # Every call only reads, so a POST may be repeated too.
        retry = Retry(
            self.retries,
            allowed_methods=None,
            status_forcelist=_PASSING_ERRORS,
            backoff_factor=1,
            raise_on_status=False,
        )
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=retry, pool_maxsize=self.in_flight))

    def request(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """POST `body` to a path or a whole URL, or GET it, and return the response's JSON."""
        url = path if "://" in path else self.root + path
        reply = self._send(url, body)
        problem = f"HTTP {reply.status_code}: {reply.text[:200].strip()}" if not reply.ok else ""
        if reply.status_code == 401:
            raise self._key_error()
        if reply.status_code in (*_PASSING_ERRORS, 403):
            raise self._unreachable_error(url, problem)
        if reply.status_code in (404, 405):
            raise KprobeError(
                f"{url} answers {problem}. Check the model's name, and base_url: under "
                "local-completions it ends in /v1/completions."
            )
        if not reply.ok:
            raise BadReplyError(f"{url} answers {problem}")
        try:
            return reply.json()
        except ValueError as error:
            raise BadReplyError(f"{url} does not answer in JSON") from error

    def each(self, work: Callable[[T], U], jobs: Sequence[T]) -> list[U]:
        """Do jobs in parallel, `in_flight` at a time, and return their results in order."""
        with ThreadPoolExecutor(self.in_flight) as pool:
            return list(pool.map(work, jobs))  # after an error, it cancels the jobs that wait

    def optional(self, path: str, body: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Request an endpoint that may not exist. Return its JSON object, or {} on HTTP errors."""
        reply = self._send(self.root + path, body)
        with suppress(ValueError):
            if reply.ok and isinstance(found := reply.json(), dict):
                return found
        return {}

    def require_access(self, path: str) -> None:
        """Raise an error if the server wants a key, and ours is missing or wrong."""
        if self._send(self.root + path, None).status_code == 401:
            raise self._key_error()

    def _send(self, url: str, body: Mapping[str, Any] | None) -> requests.Response:
        """Send a request with retries, and return the response whatever its status."""
        # The session's own retries end with the headers, and a dying server cuts the body.
        retrying = Retrying(
            stop=stop_after_attempt(self.retries + 1),
            retry=retry_if_exception_type(requests.exceptions.ChunkedEncodingError),
            reraise=True,
        )
        send = partial(self._session.request, headers=self.headers, verify=self.verify)
        named = {"model": self.model} if self.model else {}
        method = "GET" if body is None else "POST"
        content = {"params": named} if body is None else {"json": {**body, **named}}
        try:
            return retrying(send, method, url, **content, timeout=self.timeout)
        except requests.RequestException as error:
            raise self._unreachable_error(url, type(error).__name__) from error

    def _key_error(self) -> KprobeError:
        """Build the error for a missing or wrong API key."""
        return KprobeError(
            f"{self.root} answers HTTP 401, so it needs its key. Put that into the environment "
            "variable LLAMA_API_KEY for the backend gguf, or OPENAI_API_KEY for local-completions."
        )

    def _unreachable_error(self, url: str, problem: str) -> KprobeError:
        return KprobeError(
            f"No answer from {url} ({problem}). Check the server, its address and its key. "
            "With --use_cache, the same command goes on where this one stopped."
        )
