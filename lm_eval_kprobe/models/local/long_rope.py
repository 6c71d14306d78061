"""LongRoPE, as in Phi-3, encodes all positions of a pass in another way if any is far out.

A text's scores would thus depend on its neighbours. Here they follow its own length alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import pad

from lm_eval_kprobe.models.answers import Request
from lm_eval_kprobe.models.local.rows import Readout
from lm_eval_kprobe.models.queries import Bools, Ints

ReadOut = Callable[[Sequence[Request]], list[Readout]]


class LongRope:
    def __init__(self, model: nn.Module) -> None:
        self._encoders: list[Any] = [
            part for part in model.modules() if getattr(part, "rope_type", None) == "longrope"
        ]

    def read_out(self, requests: Sequence[Request], read_out: ReadOut) -> list[Readout]:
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


def _text_lengths(request: Request) -> Ints:
    """For each token that is asked for, the length of the input that scores its whole answer."""
    lengths = request.answers.lengths
    return np.repeat(len(request.context) + lengths - 1, lengths)[request.places]


def _read_chosen(
    requests: Sequence[Request], chosen: Sequence[Bools], read_out: ReadOut
) -> list[list[Readout]]:
    """Return for each request the readout of its chosen tokens, in a list that may be empty."""
    narrowed = (
        request._replace(places=np.arange(len(request.answers.flat))[request.places][own])
        for request, own in zip(requests, chosen, strict=True)
    )
    is_asked = [own.any() for own in chosen]
    found = iter(read_out(list(compress(narrowed, is_asked))))
    return [[next(found)] if asked else [] for asked in is_asked]
