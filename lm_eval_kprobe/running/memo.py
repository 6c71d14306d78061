"""Remembers work between runs, keyed by everything that shapes it."""

import json
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.data.cache import array_from_bytes, array_to_bytes
from lm_eval_kprobe.probes.base import Fit, Measurement
from lm_eval_kprobe.results.format import FORMAT_VERSION, ModelRecord
from lm_eval_kprobe.results.signature import Signature
from lm_eval_kprobe.stats.outcome import Outcome

T = TypeVar("T")
Store = MutableMapping[str, Any]


@dataclass(frozen=True)
class Shelf(Generic[T]):
    """The part of a store that holds one kind of value. Without a store, it forgets at once."""

    store: Store | None
    key: Callable[[object], str]
    encode: Callable[[T], str | bytes]
    decode: Callable[[Any], T]

    def get(self, name: object) -> T | None:
        stored = None if self.store is None else self.store.get(self.key(name))
        return None if stored is None else self.decode(stored)

    def put(self, name: object, value: T) -> None:
        if self.store is not None:
            self.store[self.key(name)] = self.encode(value)

    def discard(self, name: object) -> None:
        if self.store is not None:
            with suppress(KeyError):  # another run on the same cache was quicker
                del self.store[self.key(name)]


class Memo:
    def __init__(self, store: Store | None, signature: Signature, model: ModelRecord) -> None:
        self._store = store
        # Without the item hash, so that a longer run reuses what a shorter one found.
        asked = signature.model_dump(exclude={"items"})
        # Packed and plain rows give the same scores, and which is used can change within a run.
        answered = model.model_dump(exclude={"settings": {"plain_batches_because"}})
        self._scope = digest([FORMAT_VERSION, asked, answered])

    def measurements(self, part: str) -> Shelf[Measurement]:
        """By the training item's id."""

        def key(name: object) -> str:
            return self._key("Measurement", [part, name])

        return Shelf(self._store, key, array_to_bytes, array_from_bytes)

    def fits(self, part: str) -> Shelf[Fit]:
        """By the number of training items."""
        return self._records(Fit, lambda fitted_on: [[part, fitted_on]])

    def outcomes(self, part: str, fitted_on: int) -> Shelf[Outcome]:
        """By the item's id."""
        return self._records(Outcome, lambda name: [[part, fitted_on], name])

    def _records(self, kind: type[Any], path: Callable[[object], object]) -> Shelf[Any]:
        return Shelf(
            self._store,
            key=lambda name: self._key(kind.__name__, path(name)),
            encode=lambda value: json.dumps(asdict(value)),
            decode=lambda text: kind(**json.loads(text)),
        )

    def _key(self, kind: str, path: object) -> str:
        return f"kprobe/{self._scope}/{kind}/{digest(path)}"
