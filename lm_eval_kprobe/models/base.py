"""What every model can be asked, whatever runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.answers import ScoreCache
from lm_eval_kprobe.models.generation import DEFAULT_MAX_TOKENS, Decoding, Generator
from lm_eval_kprobe.models.queries import (
    NO_TOKENIZER,
    Bools,
    Extract,
    Floats,
    Gap,
    HiddenSpan,
    Makeup,
    ModelKind,
    Passage,
    Pll,
    Ranking,
    Scores,
    Sentence,
    as_tuple,
)
from lm_eval_kprobe.models.tokens import TextEncoder

if TYPE_CHECKING:
    from lm_eval_kprobe.models.local.weights import Weights

Capability = Literal["scores", "tokenizer", "token_ranks", "generation", "reading", "weights"]


@dataclass(frozen=True)
class Origin:
    """Where a model comes from, and its backend's means of generating text."""

    name: str = ""
    backend: str = ""
    generator: Generator | None = None
    arguments: dict[str, Any] | None = None
    """The backend's arguments that load it again, without secrets. None if none would."""
    describe: Callable[[], Makeup] = dict
    """Returns the model's makeup as it is now."""


class Model(ABC):
    """A language model, to be asked for scores or for text. It never truncates a text."""

    kind: ModelKind
    asks_piece_by_piece = False
    """Whether each piece of a sentence costs a request of its own."""
    is_dry_run = False
    """Whether it only records the questions, as `kprobe show` needs."""
    requests_sent = 0
    tokens_per_call = 0
    """How many tokens a call should bring, to fill the passes of a model in this process."""

    def __init__(self, encoder: TextEncoder | None, origin: Origin) -> None:
        self.encoder = encoder
        self.origin = origin
        self._score_cache = ScoreCache(takes_more=False)

    def __repr__(self) -> str:
        return f"<{self.kind} model {self.name}>"

    @property
    def name(self) -> str:
        """The model's name, as runs record it."""
        return self.origin.name

    @abstractmethod
    def score_answers(self, gaps: Sequence[Gap]) -> list[Scores]:
        """For each text with a blank (`Gap`), return each candidate answer's log-probability."""

    @abstractmethod
    def score_sentences(self, sentences: Sequence[Sentence], pll: Pll = "original") -> list[Scores]:
        """Return the log-probability of each of a sentence's `pieces`, such as its words.

        A masked model gives the kind of pseudo-log-likelihood that `pll` names.
        """

    @abstractmethod
    def fits(self, gap: Gap) -> bool:
        """Tell whether the gap, with its longest answer, fits the model's window."""

    def score_statements(self, groups: Sequence[Sequence[str]], pll: Pll) -> list[Scores]:
        """Return one `Scores` per group, with the log-probability of each whole text in it."""
        sentences = [Sentence((text,)) for texts in groups for text in texts]
        scored = iter(self.score_sentences(sentences, pll))
        return [Scores.join(list(islice(scored, len(texts)))) for texts in groups]

    def rank(self, rankings: Sequence[Ranking]) -> list[Scores]:
        """Return `Scores` per cloze text. Answers that cannot rank high get only an upper bound."""
        return self.score_answers([gap for ranking in rankings for gap in ranking.gaps])

    def unmask(self, queries: Sequence[HiddenSpan]) -> Floats:
        """Score each hidden span by revealing its tokens one by one, the likeliest first."""
        raise KprobeError(f"Only a masked model restores hidden words, and {self.name} is none.")

    def ranks_first(self, gaps: Sequence[Gap]) -> list[Bools]:
        """Given texts with one answer each, tell which answer tokens are the model's top choice."""
        raise self.refusal("token_ranks", "This call")

    def extract(self, passages: Sequence[Passage]) -> list[Extract]:
        """Return the answer span that a reader extracts from each passage for its question."""
        raise self.refusal("reading", "This call")

    def generate(
        self,
        prompts: Sequence[str],
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        stop: Sequence[str] = (),
    ) -> list[str]:
        """Continue each prompt greedily, up to the first of the texts `stop`.

        A chat API continues nothing: it replies to the prompt.
        """
        decoding = Decoding(max_tokens, as_tuple(stop), chat=self.generator.only_chats)
        return [reply.text for reply in self.generator.write(as_tuple(prompts), decoding)]

    @property
    def generator(self) -> Generator:
        """The `Generator` that writes text with this model. It raises if the model cannot."""
        if self.origin.generator is None:
            raise self.refusal("generation", "This call")
        return self.origin.generator

    @property
    def writer(self) -> Generator:
        """An alias of `generator`, kept for code written for earlier releases."""
        return self.generator

    @property
    def weights(self) -> "Weights":
        """The weights, to be differentiated or changed."""
        raise self.refusal("weights", "This call")

    def lacks(self, capability: Capability) -> str | None:
        """Return why the model does not have a capability, and what to do. None if it has it."""
        if capability == "tokenizer" and self.encoder is None:
            return NO_TOKENIZER
        if capability == "reading":
            return "this one is no question-answering checkpoint under --model kprobe."
        if capability == "token_ranks":
            return "this model or backend does not tell. Use a causal model under hf or vLLM."
        if capability == "generation" and self.origin.generator is None:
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
        """Raise unless the model has every capability in `needs`. The error names `user`."""
        for capability in needs:
            if self.lacks(capability):
                raise self.refusal(capability, user)

    def refusal(self, capability: Capability, user: str) -> KprobeError:
        """Return the error that says why the model lacks what `user`, such as a task, needs."""
        return KprobeError(f"{user} {_USES[capability]}, but {self.lacks(capability)}")

    def settings(self) -> dict[str, str]:
        """Return the settings that affect scores, such as backend and dtype, for the results."""
        settings = {"backend": self.origin.backend}
        if self.encoder:
            settings |= self.encoder.settings()
        return settings

    def take_notes(self) -> dict[str, str]:
        """Return and clear the recorded reasons why a slower way of scoring had to be used."""
        return {}

    @contextmanager
    def remembering(self, memory: ScoreCache | None) -> Iterator[None]:
        """Reuse and fill the score cache `memory` in a `with` block. None turns it off."""
        usual, self._score_cache = self._score_cache, memory or ScoreCache(takes_more=False)
        try:
            yield
        finally:
            self._score_cache = usual

    def weights_hash(self) -> str | None:
        """Return a hash of the current weights, or None if they are not accessible."""
        return None

    def parameters(self) -> int | None:
        """Return the number of parameters, or None if the weights are not accessible."""
        return None

    def one_token(self, words: Sequence[str]) -> list[bool]:
        """Tell for each word whether it is a single known token when a space precedes it."""
        self.require(["tokenizer"], "This task")
        assert self.encoder
        return [tokens is not None and len(tokens) == 1 for tokens in self.encoder.spell(words)]


_USES: dict[Capability, str] = {
    "scores": "ranks texts by their log-probabilities",
    "tokenizer": "counts tokens",
    "token_ranks": "asks which token is the likeliest",
    "generation": "needs a model that writes text",
    "reading": "needs a model that marks answers in a passage",
    "weights": "changes the weights of a local causal model",
}
