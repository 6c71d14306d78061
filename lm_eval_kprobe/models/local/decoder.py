"""A left-to-right model in this process."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import pad

from lm_eval_kprobe.common import log, warn_once
from lm_eval_kprobe.models.answers import ScoreCache, ScoreRequest
from lm_eval_kprobe.models.base import Capability, Origin
from lm_eval_kprobe.models.causal import CausalModel
from lm_eval_kprobe.models.local.forward import Readout, runs_ahead
from lm_eval_kprobe.models.local.network import DEFAULT_TOKENS_PER_PASS, Network, RowTooLongError
from lm_eval_kprobe.models.local.prefix_tree import (
    Cut,
    PrefixTree,
    attention_window,
    branching_obstacle,
    packing_obstacle,
)
from lm_eval_kprobe.models.local.weights import Weights, why_unchangeable
from lm_eval_kprobe.models.queries import Bools, Floats, Gap, Ints
from lm_eval_kprobe.models.tokens import Tokens, TransformersEncoder

ReadOut = Callable[[Sequence[ScoreRequest]], list[Readout]]

_LONG_ROW_TOKENS = 2048
# A call's last pass is half empty on average.
_PASSES_PER_CALL = 4


class LongRope:
    """Scores short and long texts apart on LongRoPE models, whose encodings depend on length."""

    def __init__(self, model: nn.Module) -> None:
        self.encoders: list[Any] = [
            part for part in model.modules() if getattr(part, "rope_type", None) == "longrope"
        ]

    def read_out(self, requests: Sequence[ScoreRequest], read_out: ReadOut) -> list[Readout]:
        """Score the tokens of short and of long texts in separate passes."""
        limit = self.encoders[0].config.rope_parameters["original_max_position_embeddings"]
        are_long = [_text_lengths(request) > limit for request in requests]
        short = read_out(_narrowed(requests, [~is_long for is_long in are_long]))
        with self._as_if_long(limit):
            long = read_out(_narrowed(requests, are_long))
        short_first = np.concatenate(are_long).argsort(kind="stable")
        in_order = Readout.join(short + long).take(short_first.argsort())
        return in_order.split(list(map(len, are_long)))

    @contextmanager
    def _as_if_long(self, position: int) -> Iterator[None]:
        """Make the rotary embeddings use their long-context scaling, inside a `with` block."""

        def add_position(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            """Pre-hook: append a large position id, which triggers long-context scaling."""
            states, positions = *args, *kwargs.values()
            return (states, pad(positions, (0, 1), value=position)), {}

        def drop_position(
            _: nn.Module, __: object, tables: tuple[Tensor, ...]
        ) -> tuple[Tensor, ...]:
            """Hook: remove the appended position from the rotary cosine and sine tables."""
            return tuple(table[:, :-1] for table in tables)

        with ExitStack() as hooks:
            for encoder in self.encoders:
                hooks.enter_context(
                    encoder.register_forward_pre_hook(add_position, with_kwargs=True)
                )
                hooks.enter_context(encoder.register_forward_hook(drop_position))
            yield


def _text_lengths(request: ScoreRequest) -> Ints:
    """For each token to score, return the input length of the full text that it belongs to."""
    lengths = request.answers.lengths
    return np.repeat(len(request.context) + lengths - 1, lengths)[request.places]


def _narrowed(requests: Sequence[ScoreRequest], chosen: Sequence[Bools]) -> list[ScoreRequest]:
    """Return the requests with only the tokens that a boolean mask selects. Drop empty ones."""
    return [
        request._replace(places=np.arange(len(request.answers.flat))[request.places][own])
        for request, own in zip(requests, chosen, strict=True)
        if own.any()
    ]


class LocalCausalModel(CausalModel):
    """A causal model in this process. Tokens that texts share are computed only once."""

    def __init__(
        self,
        network: Network,
        encoder: TransformersEncoder,
        origin: Origin,
        *,
        prefix: Tokens,
        window: int,
    ) -> None:
        super().__init__(encoder, origin, prefix=prefix, window=window)
        self.network = network
        self.tokens_per_call = _PASSES_PER_CALL * network.tokens_per_pass
        self.small_round = network.tokens_per_pass // 4
        if not runs_ahead(network.module):  # on a CPU, a larger batch makes no token cheaper
            self.small_round = min(self.small_round, DEFAULT_TOKENS_PER_PASS // 4)
        self._plain_encoder = encoder
        self._attention_window = attention_window(network.module)
        # Self-checks, run when first needed. Each tells why a faster way is ruled out, or None.
        self._packing_obstacle = cache(partial(packing_obstacle, network, encoder))
        self._branching_obstacle = cache(partial(branching_obstacle, network, encoder))
        self._long_rope = LongRope(network.module)
        self._notes: dict[str, str] = {}
        self._longest_row_in_memory = sys.maxsize

    @property
    def weights(self) -> Weights:
        self.require(["weights"], "This call")
        self._score_cache = ScoreCache(takes_more=False)  # the caller may change the weights
        limit = 0 if self._packing_obstacle() else self._attention_window or _LONG_ROW_TOKENS
        return Weights(
            self.network.module,
            self.encoder,
            self._plain_encoder.decode,
            self.prefix,
            self.window,
            self.network,
            self.tokenise,
            self.tokenise_sentence,
            min(limit, _LONG_ROW_TOKENS),
        )

    def ranks_first(self, gaps: Sequence[Gap]) -> list[Bools]:
        return [readout.is_greedy for readout in self.read_out(list(map(self.tokenise, gaps)))]

    def lacks(self, capability: Capability) -> str | None:
        if capability == "weights":
            return why_unchangeable(self.network.module)
        return None if capability == "token_ranks" else super().lacks(capability)

    def settings(self) -> dict[str, str]:
        return {"scorer": "prefix_tree", **super().settings(), **self.network.settings()}

    def take_notes(self) -> dict[str, str]:
        notes, self._notes = self._notes, {}
        return notes

    def weights_hash(self) -> str:
        return self.network.weights_hash()

    def parameters(self) -> int:
        return self.network.parameters()

    def read(self, requests: Sequence[ScoreRequest]) -> list[Floats]:
        return [readout.logprobs for readout in self.read_out(requests)]

    def read_out(self, requests: Sequence[ScoreRequest]) -> list[Readout]:
        """Score the requested tokens, and tell whether each is the model's first choice."""
        if requests and self._long_rope.encoders:
            return self._long_rope.read_out(requests, self._read_tree)
        return self._read_tree(requests)

    def _read_tree(self, requests: Sequence[ScoreRequest]) -> list[Readout]:
        """Score the requests with shared prefixes computed once, retrying if memory runs out."""
        if not requests:
            return []
        tree = PrefixTree(requests)
        while True:
            try:
                return tree.read(self.network, self._cheapest_rows(tree))
            except RowTooLongError as error:
                if error.length <= tree.longest_path:
                    raise
                self._longest_row_in_memory = error.length // 2
                log.warning("Out of memory. Going on with rows of %d tokens.", error.length // 2)

    def _cheapest_rows(self, tree: PrefixTree) -> Iterator[Cut]:
        """Split a prefix tree into input sequences, in the fastest way that this model supports."""
        obstacle, window = self._packing_obstacle(), self._attention_window or sys.maxsize
        if not obstacle and tree.longest_path > window:
            obstacle = f"some texts are longer than its attention window of {window} tokens"
        if not obstacle:
            wanted = min(window, max(_LONG_ROW_TOKENS, 2 * tree.longest_path))
            return tree.subtrees(max(tree.longest_path, min(wanted, self._longest_row_in_memory)))
        if not self._branching_obstacle():
            self._notes["cached_prefixes_because"] = obstacle
            self.network.has_sound_cache = True
            return tree.paths(tree.forks())
        obstacle += f", and {self._branching_obstacle()}"
        warn_once(f"Scoring this model in plain batches (exact, but slower): {obstacle}.")
        self._notes["plain_batches_because"] = obstacle
        return tree.paths()
