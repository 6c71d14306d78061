"""Embeds edit records, once per data and encoder."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lm_eval_kprobe.common import digest, log
from lm_eval_kprobe.data.cache import (
    array_from_bytes,
    array_to_bytes,
    cache_folder,
    read_cached,
    write_atomically,
)
from lm_eval_kprobe.data.edits import EditRecord
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.models.auxiliary import load_encoder


class Embeddings:
    """All records are embedded together, so a vector does not depend on which ones are tested."""

    def __init__(self, records: Sequence[EditRecord], encoder: str, inputs: Inputs) -> None:
        helper = load_encoder(encoder)
        inputs.record("encoder", helper.weights_hash)
        texts = [f"{record.prompt} {record.old} {record.new}" for record in records]
        path = cache_folder() / "embeddings" / f"v1-{digest([helper.weights_hash, texts])}.npy"
        vectors = read_cached(path, array_from_bytes)
        if vectors is None:
            log.info("Embedding %d records with %s. This is done once.", len(texts), encoder)
            vectors = helper.model.encode(
                texts, batch_size=128, normalize_embeddings=True, show_progress_bar=True
            )
            write_atomically(path, array_to_bytes(vectors))
        self._vectors: NDArray[np.float32] = vectors
        self._row = {record.id: row for row, record in enumerate(records)}

    def nearest_first(self, record: EditRecord, others: Sequence[EditRecord]) -> list[EditRecord]:
        """Sort `others` by cosine similarity to `record`."""
        cosines = self._vectors @ self._vectors[self._row[record.id]]
        order = np.argsort(-cosines[[self._row[other.id] for other in others]], kind="stable")
        return [others[place] for place in order]
