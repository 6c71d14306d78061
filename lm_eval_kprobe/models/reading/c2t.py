"""C2T (Kwon et al. 2019): layers on top of a reader that attend to commonsense triples."""

import json
import pickle
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.utils import cached_file

from lm_eval_kprobe.common import KprobeError, digest, first_line
from lm_eval_kprobe.data.triples import Triple, TripleIndex
from lm_eval_kprobe.models.local.checksum import checksum
from lm_eval_kprobe.models.queries import Passage

_FILE = "c2t.pt"
_FORMAT_VERSION = 1
# The key in the reader's config that says that the file is there, and in which format.
_MARK = "kprobe_c2t_format"
MOST_TRIPLES = 32
"""Of the triples that match a passage, the layers read only the first so many."""
_WIDTH = 128
_HEADS = 4
_PHRASES_REMEMBERED = 2**15


class KnowledgeLayers(nn.Module):
    """Layers that add to a reader's start and end logits. Before training they add zero."""

    def __init__(self, reader: PreTrainedModel, tokenizer: Any, triples: Sequence[Triple]) -> None:
        super().__init__()
        self.index = TripleIndex(triples)
        relations = sorted({triple.relation for triple in self.index.triples})
        self._relations = {relation: number for number, relation in enumerate(relations)}
        table = reader.get_input_embeddings().weight.detach()
        size, word_size = reader.config.hidden_size, table.shape[1]

        @lru_cache(_PHRASES_REMEMBERED)
        def summed_token_embeddings(phrase: str) -> Tensor:
            tokens = tokenizer(f" {phrase}", add_special_tokens=False)["input_ids"]
            return nn.functional.layer_norm(table[tokens].float().sum(dim=0), [word_size])

        self._embed = summed_token_embeddings
        self.head, self.tail = nn.Linear(word_size, _WIDTH), nn.Linear(word_size, _WIDTH)
        self.pooling = nn.Sequential(
            nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, 1, bias=False)
        )
        self.sentinel = nn.Parameter(torch.zeros(1, _WIDTH))
        self.query, self.key = nn.Linear(size, _WIDTH), nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.value = nn.Linear(_WIDTH, size)
        self.lstm = nn.LSTM(size, _WIDTH // 2, batch_first=True, bidirectional=True)
        self.attention = nn.MultiheadAttention(_WIDTH, _HEADS, batch_first=True)
        self.output = nn.Linear(_WIDTH, 2, bias=False)
        nn.init.zeros_(self.output.weight)
        # Last, so that all else starts as the control's does, whatever the number of relations.
        self.relation = nn.Embedding(max(1, len(self._relations)), _WIDTH)
        self.to(table.device)

    def match(self, passage: Passage) -> list[Triple]:
        """Find the triples whose words occur in a question and its passage."""
        return self.index.within(passage.question, passage.text)

    def forward(self, states: Tensor, triples: Sequence[Sequence[Triple]]) -> Tensor:
        """Return the amounts to add to the start and end logits, given states and triples."""
        vectors = [self._memory(own[:MOST_TRIPLES]) for own in triples]
        memory = pad_sequence(vectors, batch_first=True)
        sizes = torch.tensor(list(map(len, vectors)))
        is_there = (torch.arange(memory.shape[1]) < sizes[:, None, None]).to(memory.device)
        informed = states + scaled_dot_product_attention(
            self.query(states), self.key(memory), self.value(memory), is_there
        )
        mixed, _ = self.lstm(informed)
        attended, _ = self.attention(mixed, mixed, mixed, need_weights=False)
        gains: Tensor = self.output(mixed + attended)
        return gains

    def _memory(self, triples: Sequence[Triple]) -> Tensor:
        """Embed a window's triples, behind a sentinel vector that stands for "none applies"."""
        if not triples:
            return self.sentinel
        relations = [self._relations[triple.relation] for triple in triples]
        parts = torch.stack(
            [
                self.head(torch.stack([self._embed(triple.head) for triple in triples])),
                self.relation.weight[relations],
                self.tail(torch.stack([self._embed(triple.tail) for triple in triples])),
            ]
        )
        return torch.cat([self.sentinel, (self.pooling(parts).softmax(dim=0) * parts).sum(dim=0)])

    def content_hash(self) -> str:
        """Hash the layers' weights and their triples."""
        return digest([checksum(self), self._known_triples_as_json()])

    def save(self, folder: Path, reader: PreTrainedModel) -> None:
        """Save the QA model to `folder`, with these added layers and their commonsense triples."""
        setattr(reader.config, _MARK, _FORMAT_VERSION)
        reader.save_pretrained(folder)
        torch.save(
            {"layers": self.state_dict(), "triples": self._known_triples_as_json()}, folder / _FILE
        )

    @classmethod
    def saved_with(cls, reader: PreTrainedModel, tokenizer: Any) -> Self | None:
        """Load the layers that were saved with a reader, or return None if it has none."""
        if (version := getattr(reader.config, _MARK, None)) is None:
            return None
        name = reader.config.name_or_path
        if version != _FORMAT_VERSION:
            raise KprobeError(f"{name} is from a later release. Upgrade lm-eval-kprobe.")
        try:
            file = cached_file(name, _FILE, revision=getattr(reader.config, "_commit_hash", None))
            stored = torch.load(file, map_location="cpu", weights_only=True)
            layers = cls(reader, tokenizer, [Triple(*row) for row in json.loads(stored["triples"])])
            layers.load_state_dict(stored["layers"])
        except (EOFError, LookupError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise KprobeError(
                f"{name} was trained with C2T, and its {_FILE} cannot be read "
                f"({first_line(error)}). Copy the whole folder again."
            ) from error
        return layers.eval()

    def _known_triples_as_json(self) -> str:
        return json.dumps([(t.relation, t.head, t.tail) for t in self.index.triples])
