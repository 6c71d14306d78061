"""A question-answering checkpoint in this process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from more_itertools import chunked
from numpy.typing import NDArray
from scipy.special import log_softmax
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.base import Capability, Origin
from lm_eval_kprobe.models.local.checksum import checksum
from lm_eval_kprobe.models.local.forward import input_device
from lm_eval_kprobe.models.local.network import evaluating
from lm_eval_kprobe.models.queries import Extract, Gap, Passage, Span, checked
from lm_eval_kprobe.models.reading.c2t import MOST_TRIPLES, KnowledgeLayers
from lm_eval_kprobe.models.text_only import ModelWithoutScores

READER_HEAD = "ForQuestionAnswering"
"""What the name of a reader's class contains."""
WINDOW_TOKENS = 384
_OVERLAP = 128
_LONGEST_ANSWER = 30


@dataclass(frozen=True, eq=False)
class Window:
    """The question and a part of the passage, as the model reads them."""

    inputs: dict[str, list[int]]
    start: int
    """The place of the passage's first token."""
    characters: Sequence[Span]
    """Where each of the passage's tokens lies in the whole passage."""

    def __len__(self) -> int:
        return len(self.inputs["input_ids"])

    @property
    def places(self) -> list[int]:
        """The token positions where an answer may lie: 0 for no answer, then the passage's."""
        return [0, *range(self.start, self.start + len(self.characters))]

    def target(self, answer: Span | None) -> Span:
        """Return an answer's first and last token, from 1, or (0, 0) if not in this window."""
        own = self.characters
        if answer is None or answer[0] < own[0][0] or answer[1] > own[-1][1]:
            return 0, 0
        inside = [n for n, (a, b) in enumerate(own, start=1) if a < answer[1] and b > answer[0]]
        return (inside[0], inside[-1]) if inside else (0, 0)


def best_extract(
    passage: Passage, windows: Sequence[Window], logits: Sequence[NDArray[np.float32]]
) -> Extract:
    """Return the likeliest answer span in a passage, from its windows' start and end logits."""
    spans, no_answers = [], []
    for window, own in zip(windows, logits, strict=True):
        starts, ends = own[1:].T
        lengths = np.arange(len(ends)) - np.arange(len(starts))[:, None] + 1
        sums = np.where(
            (lengths > 0) & (lengths <= _LONGEST_ANSWER), starts[:, None] + ends, -np.inf
        )
        first, last = divmod(int(sums.argmax()), len(ends))
        text = passage.text[window.characters[first][0] : window.characters[last][1]]
        logprobs = log_softmax(own, axis=0)
        confidence = float(logprobs[first + 1, 0] + logprobs[last + 1, 1])
        spans.append((sums[first, last], Extract(text, confidence)))
        no_answers.append((own[0].sum(), Extract("", float(logprobs[0].sum()))))
    best, extract = max(spans, key=lambda pair: pair[0])
    lowest, no_answer = min(no_answers, key=lambda pair: pair[0])
    return no_answer if passage.may_lack_answer and lowest > best else extract


def is_reader(config: PretrainedConfig) -> bool:
    """Tell whether a checkpoint has a question-answering head."""
    return any(READER_HEAD in name for name in config.architectures or ())


def _why_unreadable(module: PreTrainedModel, tokenizer: Any) -> str | None:
    """Say why a question-answering model cannot be run, or return None if it can."""
    config = module.config
    if config.model_type == "xlnet":
        return "XLNet takes the passage before the question, and has no first token for no answer"
    classes = (type(module).__name__, *(config.architectures or ()))
    # XLM and FlauBERT have two heads, and the usual one's name ends in "Simple".
    if config.model_type in ("xlm", "flaubert") and any(c.endswith(READER_HEAD) for c in classes):
        return "its head finds an answer's end by a beam search"
    if getattr(config, "is_encoder_decoder", False):
        return "it is a sequence-to-sequence model"
    return None if tokenizer.is_fast else "its tokenizer gives no offsets"


class ReaderModel(ModelWithoutScores):
    """A question-answering checkpoint, which marks its answer in a passage."""

    kind = "reader"
    module: PreTrainedModel

    def __init__(
        self,
        module: PreTrainedModel,
        tokenizer: Any,
        origin: Origin,
        *,
        window: int,
        tokens_per_pass: int,
    ) -> None:
        if reason := _why_unreadable(module, tokenizer):
            raise KprobeError(
                f"{origin.name} cannot be run as a reader: {reason}. Use an encoder like BERT with "
                "a fast tokenizer, such as distilbert/distilbert-base-cased-distilled-squad."
            )
        super().__init__(None, origin)
        self.module, self.tokenizer = module, tokenizer
        self.knowledge = KnowledgeLayers.saved_with(module, tokenizer)
        self._window = min(WINDOW_TOKENS, window, tokenizer.model_max_length)
        self._tokens_per_pass = tokens_per_pass

    def windows(self, passage: Passage) -> list[Window]:
        """Cut a passage into overlapping model inputs. [] if empty or the question is too long."""
        pair = self.tokenizer(
            passage.question,
            passage.text,
            return_offsets_mapping=True,
            return_attention_mask=False,
            split_special_tokens=True,
            verbose=False,
        )
        offsets = pair.pop("offset_mapping")
        own = [place for place, part in enumerate(pair.sequence_ids()) if part == 1]
        room = self._window - (len(offsets) - len(own))
        if not own or room < min(len(own), 2 * _LONGEST_ANSWER):
            return []
        first, last, windows = own[0], own[-1] + 1, []
        for start in range(first, last, room - min(_OVERLAP, room // 2)):
            end = min(start + room, last)
            inputs = {name: ids[:first] + ids[start:end] + ids[last:] for name, ids in pair.items()}
            windows.append(Window(inputs, first, offsets[start:end]))
            if end == last:
                break
        return windows

    @torch.no_grad()
    def extract(self, passages: Sequence[Passage]) -> list[Extract]:
        each = list(map(self.windows, passages))
        matched = [self.knowledge.match(p) if self.knowledge else [] for p in passages]
        numbered = [(number, window) for number, own in enumerate(each) for window in own]
        numbered.sort(key=lambda pair: len(pair[1]))
        found = {}
        encoded = self.encode([window for _, window in numbered])
        for (number, window), (states, logits) in zip(numbered, encoded, strict=True):
            if self.knowledge:
                logits = logits + self.knowledge(states[None], [matched[number]])[0]
            found[window] = logits[window.places].cpu().numpy()
            checked(passages[number].question, found[window], None)
        extracts = []
        for passage, own, triples in zip(passages, each, matched, strict=True):
            extract = best_extract(passage, own, [found[w] for w in own]) if own else Extract(None)
            counts = {"windowed": int(len(own) > 1), "triples_dropped": len(triples[MOST_TRIPLES:])}
            extracts.append(replace(extract, counts=counts))
        return extracts

    def encode(self, windows: Sequence[Window]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each window's last hidden states and its start and end logits.

        Windows that are sorted by length need the least padding.
        """
        longest = max(map(len, windows), default=1)
        for batch in chunked(windows, max(1, self._tokens_per_pass // longest)):
            inputs = self.tokenizer.pad(
                [window.inputs for window in batch],
                padding_side="right",
                return_attention_mask=True,
                return_tensors="pt",
                verbose=False,
            )
            with torch.no_grad(), evaluating(self.module):
                output = self.module(
                    **inputs.to(input_device(self.module)), output_hidden_states=True
                )
            logits = torch.stack([output.start_logits, output.end_logits], dim=-1).float()
            for window, states, own in zip(batch, output.hidden_states[-1], logits, strict=True):
                yield states[: len(window)].float(), own[: len(window)]

    def lacks(self, capability: Capability) -> str | None:
        if capability == "reading":
            return None
        if capability == "weights":
            return f"{self.name} is a reader. `kprobe tune --method c2t` trains those."
        return (
            f"{self.name} only marks answers in a passage. Run kprobex_squad1 or kprobex_squad2, "
            "or use the language model that it was tuned from."
        )

    def fits(self, gap: Gap) -> bool:
        """Always raise an error, since a reader scores no gaps."""
        raise self.refusal("scores", "This call")

    def settings(self) -> dict[str, str]:
        return super().settings() | {"scorer": "reader", "window": str(self._window)}

    def weights_hash(self) -> str:
        return checksum(self.module) + (self.knowledge.content_hash() if self.knowledge else "")
