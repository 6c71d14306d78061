"""What every model can be asked, whatever runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.memory import Memory, no_memory
from lm_eval_kprobe.models.queries import (
    NO_TOKENIZER,
    Floats,
    Gap,
    HiddenSpan,
    ModelKind,
    Pll,
    Ranking,
    Scores,
    Sentence,
)
from lm_eval_kprobe.models.tokens import TextEncoder

if TYPE_CHECKING:
    from lm_eval_kprobe.models.local.weights import Weights

Capability = Literal["scores", "tokenizer", "generation", "weights"]
Generate = Callable[[Sequence[str], int, Sequence[str]], list[str]]
"""From prompts, the most new tokens and stop texts, to greedy continuations."""


@dataclass(frozen=True)
class Origin:
    """What the backend that loaded a model knows of it."""

    name: str = ""
    backend: str = ""
    generate: Generate | None = None


class Model(ABC):
    """A language model. It never cuts a text, and it says what it cannot do."""

    kind: ModelKind
    asks_piece_by_piece = False
    """Whether each piece of a sentence costs a request of its own."""
    requests_sent = 0

    def __init__(self, encoder: TextEncoder | None, origin: Origin) -> None:
        self.encoder = encoder
        self.origin = origin
        self._memory = no_memory()

    def __repr__(self) -> str:
        return f"<{self.kind} model {self.name}>"

    @property
    def name(self) -> str:
        return self.origin.name

    @abstractmethod
    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        """Score each answer in its gap."""

    @abstractmethod
    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        """Score left to right behind the prefix token, or by pseudo-log-likelihood if masked."""

    @abstractmethod
    def fits(self, gap: Gap) -> bool:
        """Tell whether the gap, with its longest answer, fits the model's window."""

    def rank(self, rankings: Sequence[Ranking]) -> list[Scores]:
        """Score the gaps of all rankings, in their order. A model may leave out what they allow."""
        return self.score_answers([gap for ranking in rankings for gap in ranking.gaps])

    def unmask(self, queries: Sequence[HiddenSpan]) -> Floats:
        """Hide the span's tokens; reveal the likeliest until none is left; sum their scores."""
        raise KprobeError(f"Only a masked model restores hidden words, and {self.name} is none.")

    def generate(
        self, prompts: Sequence[str], *, max_tokens: int = 32, stop: Sequence[str] = ()
    ) -> list[str]:
        """Continue each prompt greedily, up to the first of the texts `stop`."""
        self.require(["generation"], "This call")
        assert self.origin.generate
        return self.origin.generate(as_list(prompts), max_tokens, as_list(stop))

    @property
    def weights(self) -> "Weights":
        """The weights, to be differentiated or changed."""
        raise self.refusal("weights", "This call")

    def lacks(self, capability: Capability) -> str | None:
        """Return why the model does not have a capability, and what to do. None if it has it."""
        if capability == "tokenizer" and self.encoder is None:
            return NO_TOKENIZER
        if capability == "generation" and self.origin.generate is None:
            return "this one cannot write text. Use a causal model."
        if capability == "weights" and self.kind == "masked":
            return "this one is masked. Use a causal model, such as GPT-2."
        if capability == "weights":
            return (
                "this backend only answers requests. Load a causal model with --model hf or "
                '--model kprobe, and without scorer: "harness".'
            )
        return None

    def require(self, needs: Iterable[Capability], user: str) -> None:
        """Refuse, in the name of `user`, unless the model has all that is needed."""
        for capability in needs:
            if self.lacks(capability):
                raise self.refusal(capability, user)

    def refusal(self, capability: Capability, user: str) -> KprobeError:
        return KprobeError(f"{user} {_USES[capability]}, but {self.lacks(capability)}")

    def settings(self) -> dict[str, str]:
        """Describe what shapes the scores besides the weights, for the results file."""
        settings = {"backend": self.origin.backend}
        if self.encoder:
            settings |= self.encoder.settings()
        return settings

    def take_notes(self) -> dict[str, str]:
        """Return, and forget, the detours that were taken since the last call."""
        return {}

    @contextmanager
    def remembering(self, memory: Memory | None) -> Iterator[None]:
        """Answer from a memory, and fill it. With None, ask everything anew."""
        usual, self._memory = self._memory, memory or no_memory()
        try:
            yield
        finally:
            self._memory = usual

    def weights_hash(self) -> str | None:
        """Hash the weights as they are now, if they can be seen."""
        return None

    def parameters(self) -> int | None:
        return None

    def one_token(self, words: Sequence[str]) -> list[bool]:
        """Tell for each word whether the model's vocabulary has it whole, behind a space."""
        self.require(["tokenizer"], "This task")
        assert self.encoder
        return [tokens is not None and len(tokens) == 1 for tokens in self.encoder.spell(words)]


def as_list(texts: Sequence[str]) -> list[str]:
    # A lone text would else be taken letter by letter.
    return [texts] if isinstance(texts, str) else list(texts)


_USES: dict[Capability, str] = {
    "scores": "ranks texts by their log-probabilities",
    "tokenizer": "counts tokens",
    "generation": "needs a model that writes text",
    "weights": "changes the weights of a local causal model",
}
