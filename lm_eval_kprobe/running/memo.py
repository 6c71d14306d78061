"""Remembers fits and outcomes between runs, keyed by everything that shapes them."""

import json
from collections.abc import MutableMapping
from dataclasses import asdict
from typing import TypeVar

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.probes.base import Fit
from lm_eval_kprobe.results.format import FORMAT_VERSION, ModelRecord, Signature
from lm_eval_kprobe.scoring.base import Gap, Scorer
from lm_eval_kprobe.stats.outcome import Outcome

T = TypeVar("T", Fit, Outcome)

# The second gap has no context, so its score depends on the prefix token.
_FINGERPRINT_GAPS = (
    Gap("The ferry to the island leaves at ", ("noon", "half past six"), "."),
    Gap("", ("Boats",), " float."),
)


def fingerprint(scorer: Scorer) -> str:
    """Identify a model by what it does, since paths and server names get reused."""
    scored = scorer.score_answers(_FINGERPRINT_GAPS)
    return digest([scores.totals.round(5).tolist() for scores in scored])


class Memo:
    def __init__(
        self, store: MutableMapping[str, str] | None, signature: Signature, model: ModelRecord
    ) -> None:
        self._store = store
        # Without the item hash, so that a longer run reuses what a shorter one found.
        asked = signature.model_dump(exclude={"items"})
        # Packed and plain rows give the same scores, and which is used can change within a run.
        answered = model.model_dump(exclude={"settings": {"plain_batches_because"}})
        self._scope = digest([FORMAT_VERSION, asked, answered])

    def get(self, kind: type[T], *key: object) -> T | None:
        stored = None if self._store is None else self._store.get(self._key(kind, key))
        return None if stored is None else kind(**json.loads(stored))

    def put(self, value: T, *key: object) -> None:
        if self._store is not None:
            self._store[self._key(type(value), key)] = json.dumps(asdict(value))

    def _key(self, kind: type, key: object) -> str:
        return f"kprobe/{self._scope}/{kind.__name__}/{digest(key)}"
