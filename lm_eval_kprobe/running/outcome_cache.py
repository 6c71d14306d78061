"""Caches outcomes and fits between runs, under a key of everything that shapes them."""

import hashlib
import json
import pickle
import sqlite3
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from lm_eval_kprobe.common import KprobeError, digest, unusable_cache
from lm_eval_kprobe.data.cache import array_from_bytes, array_to_bytes, cache_folder
from lm_eval_kprobe.plugins import source_hash
from lm_eval_kprobe.probes.base import Fit, Measurement
from lm_eval_kprobe.results.format import FORMAT_VERSION, ModelRecord
from lm_eval_kprobe.running.plan import Plan
from lm_eval_kprobe.stats.metrics import Outcome

T = TypeVar("T")
Store = MutableMapping[str, Any]

_PACKAGE = Path(__file__).parents[1]


@contextmanager
def open_store(path: Path | None = None) -> Iterator[Store]:
    """Open or create the SQLite cache of outcomes at `path`, and yield it as a mapping.

    By default, it is the file that `kprobe run` and `kprobe check` share.
    """
    from sqlitedict import SqliteDict

    path = path or cache_folder() / "checks.db"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # SqliteDict would meet a damaged file in a thread, which prints a traceback.
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA schema_version")
        # By default it would record the call stack at every read and write, for its error log.
        store = SqliteDict(str(path), autocommit=True, outer_stack=False)
    except (OSError, sqlite3.Error) as error:
        raise KprobeError(
            f"Cannot use {path} ({error}). Delete it, or set KPROBE_CACHE to a writable folder."
        ) from error
    with store:
        yield store


@cache
def _package_hash() -> str:
    """Hash this package's Python files, so that any code change invalidates cached outcomes."""
    sources = (file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


@contextmanager
def _reporting_damage() -> Iterator[None]:
    """Turn the errors of a damaged or full cache file into one message."""
    try:
        yield
    except (EOFError, OSError, ValueError, pickle.UnpicklingError, sqlite3.Error) as error:
        raise unusable_cache(error) from error


@dataclass(frozen=True)
class CacheSection(Generic[T]):
    """The part of a store that holds one kind of value. Without a store, it keeps nothing."""

    store: Store | None
    scope: object
    encode: Callable[[T], str | bytes]
    decode: Callable[[Any], T]

    def get(self, name: object) -> T | None:
        """Return the stored value, or None if there is none."""
        with _reporting_damage():
            stored = None if self.store is None else self.store.get(self._key(name))
            return None if stored is None else self.decode(stored)

    def put(self, name: object, value: T) -> None:
        if self.store is not None:
            encoded = self.encode(value)
            with _reporting_damage():
                self.store[self._key(name)] = encoded

    def discard(self, name: object) -> None:
        if self.store is not None:
            # Another run on the same cache may have been quicker.
            with _reporting_damage(), suppress(KeyError):
                del self.store[self._key(name)]

    def _key(self, name: object) -> str:
        """Return the store's key for an entry: hashes of this section's scope and of `name`."""
        return f"kprobe/{digest(self.scope)}/{digest(name)}"


def dataclass_section(store: Store | None, scope: object, kind: type) -> CacheSection[Any]:
    """Return a key-value cache, under the namespace `scope`, of dataclasses stored as JSON."""
    return CacheSection(
        store, scope, lambda value: json.dumps(asdict(value)), lambda text: kind(**json.loads(text))
    )


class TaskCache:
    """Caches one model's work on one task: training scores, learnt parameters and outcomes."""

    def __init__(self, store: Store | None, plan: Plan, model: ModelRecord) -> None:
        self._store, probe = store, plan.task.probe
        self._fit_type = probe.fit_type
        # Without the item hash, so that a longer run reuses what a shorter one found.
        asked = plan.signature().model_dump(exclude={"items"})
        code = [_package_hash(), *map(source_hash, probe.plugins())]
        metrics = [metric.name for metric in probe.metrics]
        identity = model.model_dump(exclude={"source"})
        self._scope = digest([FORMAT_VERSION, code, asked, metrics, identity])

    def measurements(self, part: str) -> CacheSection[Measurement]:
        """Return the cache of the model's scores on one subset's training items, by item id."""
        scope = [self._scope, "measurements", part]
        return CacheSection(self._store, scope, array_to_bytes, array_from_bytes)

    def fits(self, part: str) -> CacheSection[Fit]:
        """Return the cache of one subset's learnt parameters, by the number of training items."""
        return CacheSection(
            self._store,
            [self._scope, "fits", part],
            encode=lambda fit: fit.model_dump_json(exclude_unset=True),
            decode=self._fit_type.model_validate_json,
        )

    def outcomes(self, fit: Fit, linked: Sequence[str] = ()) -> CacheSection[Outcome]:
        """Return the cache of item outcomes that were scored with the learnt parameters `fit`."""
        scope = digest([self._scope, "outcomes", fit.chosen(), *linked])
        return dataclass_section(self._store, scope, Outcome)
