"""Decides whether a model can run a prefix tree in one row, or else from its cached state."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel

from lm_eval_kprobe.common import first_line
from lm_eval_kprobe.models.answers import AnswerTokens, Request
from lm_eval_kprobe.models.local.forward import takes_positions
from lm_eval_kprobe.models.local.network import Network
from lm_eval_kprobe.models.local.rows import ANY_ROW, Readout
from lm_eval_kprobe.models.local.tree import PrefixTree
from lm_eval_kprobe.models.tokens import TextEncoder, Tokens

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_WINDOW_SETTINGS = ("sliding_window", "window_size", "attention_chunk_size")
# Mean gap per token. Rounding stays well below these; a leak between branches is far above.
_TOLERANCE = {torch.float16: 0.05, torch.bfloat16: 0.2}
_FULL_PRECISION_TOLERANCE = 5e-3
_REJECTIONS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_CHECK_TOKENS = 16
_CHECK_TEXTS = (
    "The river that flows through the old town froze over last winter.",
    "The river that we crossed by boat was wider than the map had shown.",
    "The baker sold seven loaves of bread before the sun came up.",
    "Nobody knew why the lights went out in the middle of the play.",
)


@dataclass(frozen=True)
class Packing:
    obstacle: str | None
    """Why the model cannot run packed rows at all, if it cannot."""
    window: int | None = None
    """The longest packed row that is safe, if there is a limit."""


def assess_packing(network: Network, encoder: TextEncoder) -> Packing:
    model = network.module
    window = _attention_window(model)
    length = min(_CHECK_TOKENS, max(2, window // 2)) if window else _CHECK_TOKENS
    texts = [tokens[:length] for tokens in encoder.encode(_CHECK_TEXTS)]
    obstacle = _design_obstacle(model) or _failed_check(
        network,
        _tree(encoder, texts),
        "packed rows",
        lambda tree: tree.read_packed(network, window or sys.maxsize),
    )
    return Packing(obstacle, window)


def branching_obstacle(network: Network, encoder: TextEncoder) -> str | None:
    """Tell why rows cannot go on from the model's cached state, if they cannot."""
    texts = [tokens[:_CHECK_TOKENS] for tokens in encoder.encode(_CHECK_TEXTS)]
    # Models have other code for one new token than for several.
    texts += [(*texts[0][:-3], *text[-2:]) for text in texts[1:]]
    return _failed_check(
        network,
        _tree(encoder, texts),
        "rows that go on from its cache",
        lambda tree: tree.read_branching(network, least_saving=0),
    ) or _forgotten_state(network)


@torch.no_grad()
def _forgotten_state(network: Network) -> str | None:
    """Spoil the running state, which must show. Half precision's rounding could hide its loss."""
    forward, rows = network.forward(causal=True), [ANY_ROW]
    past = forward(rows, keep=True).past
    assert past
    spoilt = [tensor.fill_(torch.nan) for kind, tensor in past.tensors() if "recurrent" in kind]
    if spoilt and not forward(rows, past).logits.isnan().any():
        return "it forgets its cached state when it is given several tokens"
    return None


def _design_obstacle(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or layers - _ATTENTION_LAYERS:
        return "it has layers with a running state, which no mask can split"
    if getattr(config, "alibi", False):
        return "its ALiBi biases follow the place in the row"
    if not takes_positions(model):
        return "it takes no position ids"
    if (kernel := config._attn_implementation) not in ("eager", "sdpa"):
        return f"its attention kernel, {kernel}, takes no dense mask"
    return None


def _attention_window(model: PreTrainedModel) -> int | None:
    """Find the row length up to which no local attention or built-in mask has any effect."""
    config = model.config.get_text_config()
    limits = [buffer.shape[-1] for buffer in model.buffers() if buffer.dim() == 4]
    if set(getattr(config, "layer_types", None) or ()) != {"full_attention"}:
        limits += [getattr(config, name, None) for name in _WINDOW_SETTINGS]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def _tree(encoder: TextEncoder, texts: Sequence[Tokens]) -> PrefixTree:
    return PrefixTree([Request(encoder.opening + t[:1], AnswerTokens([t[1:]])) for t in texts])


def _failed_check(
    network: Network, tree: PrefixTree, rows: str, read: Callable[[PrefixTree], list[Readout]]
) -> str | None:
    """Score a few branching sentences both ways."""
    plain = Readout.join(tree.read_plain(network)).logprobs
    try:
        fast = Readout.join(read(tree)).logprobs
    except _REJECTIONS as error:
        return f"it rejects {rows} ({type(error).__name__}: {first_line(error)})"
    gap = np.abs(fast - plain).mean()
    if not gap <= _TOLERANCE.get(network.dtype, _FULL_PRECISION_TOLERANCE):
        return f"{rows} are off by {gap:.2g} per token in a self-check"
    return None
