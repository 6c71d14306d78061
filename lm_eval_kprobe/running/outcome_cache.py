"""Remembers work between runs, in the file of `--use_cache`, keyed by all that shapes it."""

import json
import pickle
import sqlite3
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any, Generic, TypeVar

from lm_eval_kprobe.common import digest, unusable_cache
from lm_eval_kprobe.data.cache import array_from_bytes, array_to_bytes
from lm_eval_kprobe.plugins import source_hash
from lm_eval_kprobe.probes.base import Fit, Measurement
from lm_eval_kprobe.results.format import FORMAT_VERSION, ModelRecord
from lm_eval_kprobe.running.plan import Plan
from lm_eval_kprobe.stats.metrics import Outcome

T = TypeVar("T")
Store = MutableMapping[str, Any]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, ValueError, pickle.UnpicklingError, sqlite3.Error) as error:
        raise unusable_cache(error) from error


@dataclass(frozen=True)
class CacheSection(Generic[T]):
    """The part of a store that holds one kind of value. Without a store, it forgets at once."""

    store: Store | None
    scope: object
    encode: Callable[[T], str | bytes]
    decode: Callable[[Any], T]

    def get(self, name: object) -> T | None:
        with _explained():
            stored = None if self.store is None else self.store.get(self._key(name))
            return None if stored is None else self.decode(stored)

    def put(self, name: object, value: T) -> None:
        if self.store is not None:
            encoded = self.encode(value)
            with _explained():
                self.store[self._key(name)] = encoded

    def discard(self, name: object) -> None:
        if self.store is not None:
            with _explained(), suppress(KeyError):  # another run on the same cache was quicker
                del self.store[self._key(name)]

    def _key(self, name: object) -> str:
        return f"kprobe/{digest(self.scope)}/{digest(name)}"


class TaskCache:
    """What one model did on one task."""

    def __init__(self, store: Store | None, plan: Plan, model: ModelRecord) -> None:
        self._store, probe = store, plan.task.probe
        self._fit_type = probe.fit_type
        # Without the item hash, so that a longer run reuses what a shorter one found.
        asked = plan.signature().model_dump(exclude={"items"})
        code = [version("lm-eval-kprobe"), *map(source_hash, probe.plugins())]
        metrics = [metric.name for metric in probe.metrics]
        self._scope = digest([FORMAT_VERSION, code, asked, metrics, model.model_dump()])

    def measurements(self, part: str) -> CacheSection[Measurement]:
        """By the training item's id."""
        scope = [self._scope, "measurements", part]
        return CacheSection(self._store, scope, array_to_bytes, array_from_bytes)

    def fits(self, part: str) -> CacheSection[Fit]:
        """By the number of training items."""
        return CacheSection(
            self._store,
            [self._scope, "fits", part],
            encode=lambda fit: fit.model_dump_json(exclude_unset=True),
            decode=self._fit_type.model_validate_json,
        )

    def outcomes(self, fit: Fit, linked: Sequence[str] = ()) -> CacheSection[Outcome]:
        """By the item's id. `linked` are the ids of the items on which the outcomes depend."""
        return CacheSection(
            self._store,
            digest([self._scope, "outcomes", fit.chosen(), *linked]),
            encode=lambda outcome: json.dumps(asdict(outcome)),
            decode=lambda text: Outcome(**json.loads(text)),
        )
