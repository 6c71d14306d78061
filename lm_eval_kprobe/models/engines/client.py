"""Talks JSON to a server, with several requests in flight."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.engines.base import BadReplyError

T = TypeVar("T")
U = TypeVar("U")

_PASSING_ERRORS = (408, 429, 500, 502, 503, 504)


@dataclass
class Client:
    root: str
    """The address before /v1."""
    headers: Mapping[str, str] = field(default_factory=dict)
    verify: bool | str = True
    timeout: float = 300
    retries: int = 5
    in_flight: int = 8

    def __post_init__(self) -> None:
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

    def get(self, path: str) -> Any:
        return self._send("GET", self.root + path, None)

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        return self._send("POST", path if "://" in path else self.root + path, body)

    def each(self, work: Callable[[T], U], jobs: Sequence[T]) -> list[U]:
        pool = ThreadPoolExecutor(self.in_flight)
        try:
            return list(pool.map(work, jobs))
        finally:
            pool.shutdown(cancel_futures=True)  # after an error, the other jobs would wait in vain

    def _send(self, method: str, url: str, body: Mapping[str, Any] | None) -> Any:
        try:
            reply = self._session.request(
                method,
                url,
                json=body,
                headers=self.headers,
                verify=self.verify,
                timeout=self.timeout,
            )
        except requests.RequestException as error:
            raise self._lost(url, type(error).__name__) from error
        problem = f"HTTP {reply.status_code}: {reply.text[:200].strip()}"
        if reply.status_code in (*_PASSING_ERRORS, 401, 403):
            raise self._lost(url, problem)
        if not reply.ok:
            raise BadReplyError(f"{url} answers {problem}")
        try:
            return reply.json()
        except ValueError as error:
            raise BadReplyError(f"{url} does not answer in JSON") from error

    def _lost(self, url: str, problem: str) -> KprobeError:
        return KprobeError(
            f"No answer from {url} ({problem}). Check the server, its address and its key; a "
            "busy one may need a higher timeout or max_retries in --model_args. With --use_cache, "
            "the same command goes on where this one stopped."
        )
