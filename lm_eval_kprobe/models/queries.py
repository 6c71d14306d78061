"""The questions that a model is asked, and the scores that it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lm_eval_kprobe.common import KprobeError

ModelKind = Literal["causal", "masked", "reader"]
Pll = Literal["original", "word_l2r"]
Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]
Span = tuple[int, int]
Makeup = dict[str, dict[str, Any]]
"""What a model is made of besides its weights: the settings of each part that can be seen."""

NO_TOKENIZER = (
    "the backend has no tokenizer. Give it one, for example with "
    "--model_args tokenizer_backend=huggingface,tokenizer=NAME."
)


class UnscorableTextError(KprobeError):
    """A text cannot be scored correctly. The runner adds the item that it belongs to."""

    def __init__(self, text: str, problem: str) -> None:
        shown = text if len(text) <= 120 else f"...{text[-117:]}"
        super().__init__(f"Cannot score {shown!r}: {problem}")


def as_tuple(texts: Sequence[str]) -> tuple[str, ...]:
    """Return texts as a tuple. A lone string is one text."""
    return (texts,) if isinstance(texts, str) else tuple(texts)


@dataclass(frozen=True)
class Gap:
    """A text with a gap, and the answers to try in it. A causal model does not see `after`."""

    before: str
    answers: tuple[str, ...]
    after: str = ""

    def __post_init__(self) -> None:
        """Make `answers` a tuple, even if it was given as a list or a single string."""
        object.__setattr__(self, "answers", as_tuple(self.answers))


PruningRule = Callable[[Floats, Bools], Bools]
"""Takes upper bounds and which are exact, both [gap, answer]. Marks those that must be exact."""


@dataclass(frozen=True)
class Ranking:
    """Gaps with the same answers, where only some of the answers need their exact scores.

    The others may get an upper bound in its place.
    """

    gaps: Sequence[Gap]
    always: Sequence[int]
    """The answers whose scores are needed in any case."""
    unsettled: PruningRule


@dataclass(frozen=True)
class Sentence:
    """A text whose consecutive `pieces` each get a score. `given` comes first and gets none."""

    pieces: tuple[str, ...]
    given: str = ""

    def __post_init__(self) -> None:
        """Make `pieces` a tuple, even if it was given as a list or a single string."""
        object.__setattr__(self, "pieces", as_tuple(self.pieces))

    @property
    def text(self) -> str:
        """The whole text: the unscored context, followed by all the scored segments."""
        return self.given + "".join(self.pieces)

    def prefixes(self) -> list[str]:
        """Return the growing text: the unscored context, then with each segment added in turn."""
        return list(accumulate(self.pieces, initial=self.given))


@dataclass(frozen=True)
class HiddenSpan:
    """Characters of a text for a masked model to restore, while others may stay hidden."""

    text: str
    span: Span
    also_hidden: Span | None = None

    def behind(self, start: str) -> "HiddenSpan":
        """Return the same query with `start` put before its text."""

        def shifted_by_prefix_length(span: Span) -> Span:
            return span[0] + len(start), span[1] + len(start)

        also_hidden = self.also_hidden and shifted_by_prefix_length(self.also_hidden)
        return HiddenSpan(start + self.text, shifted_by_prefix_length(self.span), also_hidden)


@dataclass(frozen=True)
class Passage:
    """A text in which a reader is to mark the answer to a question."""

    question: str
    text: str
    may_lack_answer: bool = False


@dataclass(frozen=True)
class Extract:
    """The answer that a reader marked in a passage."""

    text: str | None
    """Empty if the reader finds no answer. None if the question leaves no room for the passage."""
    confidence: float = 0.0
    """The log-probability of its start and its end."""
    counts: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Scores:
    """Log-probabilities, with one entry per answer of a gap or per piece of a sentence."""

    totals: Floats
    """Log-probabilities, summed over tokens."""
    token_counts: Ints | None
    """None if the backend has no tokenizer."""

    @staticmethod
    def join(parts: Sequence["Scores"]) -> "Scores":
        """Join several `Scores` end to end."""
        counts = [part.token_counts for part in parts if part.token_counts is not None]
        totals = np.concatenate([part.totals for part in parts])
        return Scores(totals, np.concatenate(counts) if counts else None)

    @property
    def means(self) -> Floats:
        """Each entry's mean token log-probability."""
        return self.totals / self.lengths

    @property
    def overall_mean(self) -> float:
        """The log-probability per token of all the scored text together."""
        return float(self.totals.sum() / self.lengths.sum())

    @property
    def lengths(self) -> Ints:
        """The number of tokens behind each score. It raises if the backend has no tokenizer."""
        if self.token_counts is None:
            raise KprobeError(f"This task counts tokens, but {NO_TOKENIZER}")
        return self.token_counts


def checked(text: str, totals: Floats, token_counts: Ints | None) -> Scores:
    """Wrap log-probabilities as `Scores`, or raise an error naming `text` if one is not finite."""
    if not np.isfinite(totals).all():
        raise UnscorableTextError(
            text,
            "the model returned a score that is not finite. Check the checkpoint; "
            "if it runs in float16, try dtype=bfloat16 or float32.",
        )
    return Scores(totals, token_counts)


def by_piece(sentence: Sentence, logprobs: Floats, bounds: Sequence[int]) -> Scores:
    """Sum token log-probabilities into a score per segment of a sentence, cut at `bounds`."""
    sums = np.concatenate([[0.0], logprobs.cumsum()])
    edges = np.array(bounds, dtype=np.intp) - bounds[0]
    return checked(sentence.text, np.diff(sums[edges]), np.diff(edges))


def require_tokens(text: str, count: int) -> None:
    """Refuse a text whose part to be scored has no tokens."""
    if not count:
        raise UnscorableTextError(text, "the part to score has no tokens. Correct or remove it.")


def require_fit(text: str, length: int, window: int | None) -> None:
    """Refuse a text whose `length` in tokens exceeds the model's window, if that is known."""
    if window is not None and length > window:
        raise UnscorableTextError(
            text,
            f"it needs {length} tokens and the model's window holds {window}. Shorten it, "
            "or raise max_length in --model_args, up to the model's or server's limit.",
        )
