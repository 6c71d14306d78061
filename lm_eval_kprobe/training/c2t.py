"""Trains C2T's layers on top of a reader, which stays as it is."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from more_itertools import chunked, map_reduce
from numpy.typing import NDArray
from torch import Tensor

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.cache import cached
from lm_eval_kprobe.data.squad import Question
from lm_eval_kprobe.data.triples import Triple
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Passage, Span
from lm_eval_kprobe.models.reading.c2t import KnowledgeLayers
from lm_eval_kprobe.models.reading.reader import ReaderModel, Window

_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Example:
    passage: Passage
    window: Window
    target: Span


def trainable(model: Model) -> ReaderModel:
    """Return the model as a reader that can take C2T's layers, or refuse it."""
    model.require(["reading"], "--method c2t")
    assert isinstance(model, ReaderModel)
    if model.knowledge:
        raise KprobeError(
            f"{model.name} has C2T's layers already. Start from a reader without them."
        )
    return model


def new_layers(reader: ReaderModel, triples: Sequence[Triple], seed: int) -> KnowledgeLayers:
    """Make untrained C2T layers for a reader, from a seed."""
    torch.manual_seed(seed % 2**64)
    return KnowledgeLayers(reader.module, reader.tokenizer, triples)


def require_matches(layers: KnowledgeLayers, batches: Sequence[Sequence[Example]]) -> None:
    """Refuse triples that match no question: the training would only repeat the control."""
    if not any(layers.match(example.passage).triples for batch in batches for example in batch):
        raise KprobeError(
            "No triple has both its head and its tail in a question or its passage. Give triples "
            "that suit the questions."
        )


def into_batches(
    reader: ReaderModel, questions: Sequence[Question], size: int
) -> list[Sequence[Example]]:
    """Batch the questions' windows by length, since padding would disturb the backward LSTM."""
    examples, left_out = [], 0
    for question in questions:
        passage, answer = Passage(question.text, question.passage), _answer_span(question)
        windows = reader.windows(passage) if answer or not question.answers else []
        left_out += not windows
        examples += [Example(passage, window, window.target(answer)) for window in windows]
    if not examples:
        raise KprobeError("No question has its answer in its passage. Check the file's answers.")
    megabytes = 2e-6 * reader.module.config.hidden_size * sum(len(e.window) for e in examples)
    log.info(
        f"Training on {len(questions) - left_out} questions. Left out: {left_out} that are too "
        "long, or whose answer is not in the passage. The reader's output takes up to "
        f"{int(megabytes)} MB in the cache."
    )
    if all(question.answers for question in questions):
        log.info(
            "All these questions have an answer. A reader of SQuAD 2.0 that is trained on them "
            "will unlearn saying that a passage has none."
        )
    alike = map_reduce(examples, lambda example: len(example.window)).values()
    return [batch for own in alike for batch in chunked(own, size)]


def _answer_span(question: Question) -> Span | None:
    for answer in question.answers:
        start = answer.answer_start
        if start is None or not question.passage.startswith(answer.text, max(0, start)):
            start = question.passage.find(answer.text)
        if start >= 0:
            start += len(answer.text) - len(answer.text.lstrip())
            return start, start + len(answer.text.strip())
    return None


def train(
    reader: ReaderModel,
    layers: KnowledgeLayers,
    batches: Sequence[Sequence[Example]],
    *,
    steps: int,
    learning_rate: float,
    seed: int,
) -> Iterator[float]:
    """Take one step per batch, in a new order each pass, and yield each step's loss."""
    optimiser = torch.optim.Adam(layers.parameters(), learning_rate)
    generator, reader_hash = random.Random(seed), reader.weights_hash()
    order = (batch for _ in range(steps) for batch in generator.sample(batches, len(batches)))
    for _, batch in zip(range(steps), order, strict=False):
        read = _read(reader, reader_hash, [example.window for example in batch])
        states, logits = read[..., :-2].to(layers.sentinel), read[..., -2:].to(layers.sentinel)
        triples = [layers.match(example.passage).triples for example in batch]
        logits = logits + layers(states, triples)
        loss = torch.stack(list(map(_loss, batch, logits))).mean()
        if not loss.isfinite():
            raise KprobeError("The loss is not finite any more. Lower --learning-rate.")
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(layers.parameters(), _MAX_GRADIENT_NORM)
        optimiser.step()
        optimiser.zero_grad()
        yield loss.item()


def _read(reader: ReaderModel, reader_hash: str, windows: Sequence[Window]) -> Tensor:
    """Return the reader's states and its two logits for some windows, cached on disk."""

    def read() -> NDArray[np.float16]:
        joined = [torch.cat([own.states, own.logits], dim=-1) for own in reader.encode(windows)]
        return torch.stack(joined).half().cpu().numpy()

    return torch.from_numpy(cached("readings", [reader_hash, [w.inputs for w in windows]], read))


def _loss(example: Example, logits: Tensor) -> Tensor:
    target = torch.tensor(example.target, device=logits.device)
    return torch.nn.functional.cross_entropy(logits[example.window.places].T, target)
