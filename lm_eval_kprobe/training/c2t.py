"""Trains C2T's layers on top of a reader, which stays as it is."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from more_itertools import chunked, map_reduce
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.cache import cached
from lm_eval_kprobe.data.squad import Question
from lm_eval_kprobe.data.triples import Triple
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Passage, Span
from lm_eval_kprobe.models.reading.c2t import KnowledgeLayers
from lm_eval_kprobe.models.reading.reader import ReaderModel, Window
from lm_eval_kprobe.training.loop import Settings, minimise


@dataclass(frozen=True)
class Example:
    """One window of a question's passage, with the tokens at which its answer starts and ends."""

    passage: Passage
    window: Window
    target: Span


def train(
    reader: Model,
    questions: Sequence[Question],
    triples: Sequence[Triple] | None,
    settings: Settings,
    folder: Path,
) -> list[float]:
    """Train layers that let a frozen QA model attend to commonsense triples. Return the losses.

    They are saved with the model in `folder`. If `triples` is None, they get none, as a control.
    """
    reader.require(["reading"], "--method c2t")
    assert isinstance(reader, ReaderModel)
    if reader.knowledge:
        raise KprobeError(
            f"{reader.name} has C2T's layers already. Start from a reader without them."
        )
    layers = new_layers(reader, triples or [], settings.seed)
    batches = _into_batches(reader, questions, settings.batch_size)
    matches = (layers.match(example.passage) for batch in batches for example in batch)
    if triples is not None and not any(matches):  # the training would only repeat the control
        raise KprobeError(
            "No triple has both its head and its tail in a question or its passage. Give triples "
            "that suit the questions."
        )
    steps, generator = settings.steps or len(batches), random.Random(settings.seed)
    shuffled = (batch for _ in count() for batch in generator.sample(batches, len(batches)))
    reader_hash = reader.weights_hash()
    losses = (
        _loss(layers, batch, _reader_output(reader, reader_hash, batch))
        for batch in islice(shuffled, steps)
    )
    values = minimise(losses, steps, torch.optim.Adam(layers.parameters(), settings.learning_rate))
    layers.save(folder, reader.module)
    reader.tokenizer.save_pretrained(folder)
    return values


def new_layers(reader: ReaderModel, triples: Sequence[Triple], seed: int) -> KnowledgeLayers:
    """Build untrained layers that let a QA model attend to commonsense triples, from a seed."""
    torch.manual_seed(seed % 2**64)
    return KnowledgeLayers(reader.module, reader.tokenizer, triples)


def _into_batches(
    reader: ReaderModel, questions: Sequence[Question], size: int
) -> list[Sequence[Example]]:
    """Cut the passages into windows, and return batches of up to `size` equally long ones."""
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
    """Return the (start, end) offsets of the first answer found in the passage, or None."""
    for answer in question.answers:
        start = answer.answer_start
        if start is None or not question.passage.startswith(answer.text, max(0, start)):
            start = question.passage.find(answer.text)
        if start >= 0:
            start += len(answer.text) - len(answer.text.lstrip())
            return start, start + len(answer.text.strip())
    return None


def _loss(layers: KnowledgeLayers, batch: Sequence[Example], output: Tensor) -> Tensor:
    """Return the mean cross-entropy of the answers' starts and ends, given the reader's output."""
    states, logits = output[..., :-2].to(layers.sentinel), output[..., -2:].to(layers.sentinel)
    logits = logits + layers(states, [layers.match(example.passage) for example in batch])
    losses = [
        cross_entropy(own[example.window.places].T, torch.tensor(example.target, device=own.device))
        for example, own in zip(batch, logits, strict=True)
    ]
    return torch.stack(losses).mean()


def _reader_output(reader: ReaderModel, reader_hash: str, batch: Sequence[Example]) -> Tensor:
    """Return the reader's states and its two logits for each token of a batch, cached on disk."""
    windows = [example.window for example in batch]

    def run_model() -> NDArray[np.float16]:
        joined = [torch.cat(own, dim=-1) for own in reader.encode(windows)]
        return torch.stack(joined).half().cpu().numpy()

    return torch.from_numpy(
        cached("readings", [reader_hash, [w.inputs for w in windows]], run_model)
    )
