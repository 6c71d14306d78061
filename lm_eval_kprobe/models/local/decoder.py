"""A left-to-right model in this process."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import pad

from lm_eval_kprobe.common import log
from lm_eval_kprobe.models.answers import ScoreRequest
from lm_eval_kprobe.models.base import Capability, Origin
from lm_eval_kprobe.models.causal import CausalModel
from lm_eval_kprobe.models.local.forward import Readout
from lm_eval_kprobe.models.local.network import Network, RowTooLongError
from lm_eval_kprobe.models.local.prefix_tree import (
    Packing,
    PrefixTree,
    assess_packing,
    branching_obstacle,
)
from lm_eval_kprobe.models.local.weights import Weights, why_unchangeable
from lm_eval_kprobe.models.queries import Bools, Floats, Gap, Ints
from lm_eval_kprobe.models.score_cache import no_score_cache
from lm_eval_kprobe.models.tokens import Tokens, TransformersEncoder

ReadOut = Callable[[Sequence[ScoreRequest]], list[Readout]]

_LONG_ROW_TOKENS = 2048


class LongRope:
    def __init__(self, model: nn.Module) -> None:
        self._encoders: list[Any] = [
            part for part in model.modules() if getattr(part, "rope_type", None) == "longrope"
        ]

    def read_out(self, requests: Sequence[ScoreRequest], read_out: ReadOut) -> list[Readout]:
        """Read the tokens of short and of long texts apart, if the model has LongRoPE."""
        if not self._encoders:
            return read_out(requests)
        limit = self._encoders[0].config.rope_parameters["original_max_position_embeddings"]
        are_long = [_text_lengths(request) > limit for request in requests]
        short = _read_chosen(requests, [~is_long for is_long in are_long], read_out)
        with self._reaching(limit):
            long = _read_chosen(requests, are_long, read_out)
        return [
            Readout.join(first + second).take(is_long.argsort(kind="stable").argsort())
            for first, second, is_long in zip(short, long, are_long, strict=True)
        ]

    @contextmanager
    def _reaching(self, position: int) -> Iterator[None]:
        """Show the encoders one far position, since a pass may hold only a long text's start."""

        def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            states, positions = *args, *kwargs.values()
            return (states, pad(positions, (0, 1), value=position)), {}

        def after(_: nn.Module, __: object, tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(table[:, :-1] for table in tables)

        with ExitStack() as hooks:
            for encoder in self._encoders:
                hooks.enter_context(encoder.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(encoder.register_forward_hook(after))
            yield


def _text_lengths(request: ScoreRequest) -> Ints:
    """For each token that is asked for, the length of the input that scores its whole answer."""
    lengths = request.answers.lengths
    return np.repeat(len(request.context) + lengths - 1, lengths)[request.places]


def _read_chosen(
    requests: Sequence[ScoreRequest], chosen: Sequence[Bools], read_out: ReadOut
) -> list[list[Readout]]:
    """Return for each request the readout of its chosen tokens, in a list that may be empty."""
    narrowed = (
        request._replace(places=np.arange(len(request.answers.flat))[request.places][own])
        for request, own in zip(requests, chosen, strict=True)
    )
    is_asked = [own.any() for own in chosen]
    found = iter(read_out(list(compress(narrowed, is_asked))))
    return [[next(found)] if asked else [] for asked in is_asked]


class LocalCausalModel(CausalModel):
    """Computes each token that texts share once: in packed rows, or else through its cache."""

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
        self._plain_encoder = encoder
        self._long_rope = LongRope(network.module)
        self._notes: dict[str, str] = {}
        self._has_warned = False
        self._longest_row_in_memory = sys.maxsize

    @property
    def weights(self) -> Weights:
        self.require(["weights"], "This call")
        self._score_cache = no_score_cache()  # whoever has the weights may change them
        limit = 0 if self._packing.obstacle else self._packing.window or _LONG_ROW_TOKENS
        return Weights(self, self.network, self._plain_encoder.decode, min(limit, _LONG_ROW_TOKENS))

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
        return self.network.weights_hash(causal=True)

    def parameters(self) -> int:
        return self.network.parameters()

    def read(self, requests: Sequence[ScoreRequest]) -> list[Floats]:
        return [readout.logprobs for readout in self.read_out(requests)]

    def read_out(self, requests: Sequence[ScoreRequest]) -> list[Readout]:
        return self._long_rope.read_out(requests, self._read_tree)

    def _read_tree(self, requests: Sequence[ScoreRequest]) -> list[Readout]:
        if not requests:
            return []
        tree = PrefixTree(requests)
        obstacle, window = self._packing.obstacle, self._packing.window
        if not obstacle and window and tree.longest_path > window:
            obstacle = f"some texts are longer than its attention window of {window} tokens"
        if not obstacle:
            return self._read_packed(tree, window or sys.maxsize)
        if not self._branching_obstacle:
            self._notes["cached_prefixes_because"] = obstacle
            return tree.read_branching(self.network)
        obstacle += f", and {self._branching_obstacle}"
        if not self._has_warned:
            log.warning("Scoring this model in plain batches (exact, but slower): %s.", obstacle)
        self._notes["plain_batches_because"], self._has_warned = obstacle, True
        return tree.read_plain(self.network)

    def _read_packed(self, tree: PrefixTree, window: int) -> list[Readout]:
        wanted = min(window, max(_LONG_ROW_TOKENS, 2 * tree.longest_path))
        while True:
            row_limit = max(tree.longest_path, min(wanted, self._longest_row_in_memory))
            try:
                return tree.read_packed(self.network, row_limit)
            except RowTooLongError as error:
                if error.length <= tree.longest_path:
                    raise
                self._longest_row_in_memory = error.length // 2
                log.warning("Out of memory. Going on with rows of %d tokens.", error.length // 2)

    @cached_property
    def _packing(self) -> Packing:
        return assess_packing(self.network, self._plain_encoder)

    @cached_property
    def _branching_obstacle(self) -> str | None:
        return branching_obstacle(self.network, self._plain_encoder)
