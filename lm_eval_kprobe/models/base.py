"""The questions that a scorer answers, and the interface that all scorers share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.tokens import TextEncoder

ModelKind = Literal["causal", "masked"]
Pll = Literal["original", "word_l2r"]
Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Bools = NDArray[np.bool_]
Span = tuple[int, int]

NO_TOKENIZER = (
    "This task counts tokens, and the backend has no tokenizer. Give it one, for example with "
    "--model_args tokenizer_backend=huggingface,tokenizer=NAME."
)


class UnscorableTextError(KprobeError):
    """A text has no honest score. The runner adds the item that it belongs to."""

    def __init__(self, text: str, problem: str) -> None:
        shown = text if len(text) <= 120 else f"...{text[-117:]}"
        super().__init__(f"Cannot score {shown!r}: {problem}")


@dataclass(frozen=True)
class Gap:
    """A text with a gap, and the answers to try in it. A causal model does not see `after`."""

    before: str
    answers: tuple[str, ...]
    after: str = ""


@dataclass(frozen=True)
class Sentence:
    """A text whose consecutive `pieces` each get a score. `given` comes first and gets none."""

    pieces: tuple[str, ...]
    given: str = ""

    @property
    def text(self) -> str:
        return self.given + "".join(self.pieces)

    def prefixes(self) -> list[str]:
        """Return the text before the first piece, and up to the end of each."""
        return list(accumulate(self.pieces, initial=self.given))


@dataclass(frozen=True)
class HiddenSpan:
    """Characters of a text for a masked model to restore, while others may stay hidden."""

    text: str
    span: Span
    also_hidden: Span | None = None


@dataclass(frozen=True)
class Scores:
    """One entry per answer of a gap, or per piece of a sentence."""

    totals: Floats
    """Log-probabilities, summed over tokens."""
    token_counts: Ints | None
    """None if the backend has no tokenizer."""

    @property
    def means(self) -> Floats:
        """Each entry's mean token log-probability."""
        return self.totals / self.lengths

    @property
    def overall_mean(self) -> float:
        """The mean token log-probability of all entries together."""
        return float(self.totals.sum() / self.lengths.sum())

    @property
    def lengths(self) -> Ints:
        if self.token_counts is None:
            raise KprobeError(NO_TOKENIZER)
        return self.token_counts


class Scorer(ABC):
    """Gives texts their log-probabilities under one model. It never cuts a text."""

    kind: ModelKind
    encoder: TextEncoder | None

    @abstractmethod
    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        """Score each answer in its gap."""

    @abstractmethod
    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        """Score left to right behind the prefix token, or by pseudo-log-likelihood if masked."""

    @abstractmethod
    def fits(self, gap: Gap) -> bool:
        """Tell whether the gap, with its longest answer, fits the model's window."""

    @abstractmethod
    def settings(self) -> dict[str, str]:
        """Describe how the scores were computed, for the results file."""

    def one_token(self, words: Sequence[str]) -> list[bool]:
        """Tell for each word whether the model's vocabulary has it whole, behind a space."""
        if self.encoder is None:
            raise KprobeError(NO_TOKENIZER)
        return [tokens is not None and len(tokens) == 1 for tokens in self.encoder.spell(words)]


class MaskedScoring(Scorer):
    """What only masked models can do."""

    kind: ModelKind = "masked"

    @abstractmethod
    def unmask(self, queries: Sequence[HiddenSpan]) -> Floats:
        """Hide the span's tokens; reveal the likeliest until none is left; sum their scores."""


def checked(text: str, totals: Floats, token_counts: Ints | None) -> Scores:
    """Build `Scores`, unless one of them is not finite."""
    if not np.isfinite(totals).all():
        raise UnscorableTextError(
            text,
            "the model returned a score that is not finite. Check the checkpoint; "
            "if it runs in float16, try dtype=bfloat16 or float32.",
        )
    return Scores(totals, token_counts)


def by_piece(sentence: Sentence, logprobs: Floats, bounds: Sequence[int]) -> Scores:
    """Sum token scores into pieces. `bounds` and `logprobs` both start at the first piece."""
    sums = np.concatenate([[0.0], logprobs.cumsum()])
    edges = np.array(bounds, dtype=np.intp) - bounds[0]
    return checked(sentence.text, np.diff(sums[edges]), np.diff(edges))


def require_tokens(text: str, count: int) -> None:
    if not count:
        raise UnscorableTextError(text, "the part to score has no tokens. Correct or remove it.")


def too_long(text: str, length: int, window: int) -> UnscorableTextError:
    return UnscorableTextError(
        text,
        f"it needs {length} tokens and the model's window holds {window}. "
        "Shorten it, or raise max_length in --model_args.",
    )
