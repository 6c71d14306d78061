"""Decides whether, and up to what length, a model can run a prefix tree in one row."""

import inspect
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel

from lm_eval_kprobe.models.answers import AnswerTokens, Request
from lm_eval_kprobe.models.local.network import Network
from lm_eval_kprobe.models.local.rows import Readout
from lm_eval_kprobe.models.local.tree import PrefixTree
from lm_eval_kprobe.models.tokens import TextEncoder

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_WINDOW_SETTINGS = ("sliding_window", "window_size", "attention_chunk_size")
# Mean gap per token. Rounding stays well below these; a leak between branches is far above.
_TOLERANCE = {torch.float16: 0.05, torch.bfloat16: 0.2}
_FULL_PRECISION_TOLERANCE = 5e-3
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
    if hasattr(model, "get_base_model"):  # a PEFT wrapper hides the signature of forward
        model = model.get_base_model()
    window = _attention_window(model)
    return Packing(_design_obstacle(model) or _failed_check(network, encoder, window), window)


def _design_obstacle(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or layers - _ATTENTION_LAYERS:
        return "it has layers with a running state, which no mask can split"
    if getattr(config, "alibi", False):
        return "its ALiBi biases follow the place in the row"
    if "position_ids" not in inspect.signature(model.forward).parameters:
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


def _failed_check(network: Network, encoder: TextEncoder, window: int | None) -> str | None:
    """Score a few branching sentences both ways."""
    length = min(16, max(2, window // 2)) if window else 16
    texts = [tokens[:length] for tokens in encoder.encode(_CHECK_TEXTS)]
    tree = PrefixTree([Request(encoder.opening + t[:1], AnswerTokens([t[1:]])) for t in texts])
    plain = Readout.join(tree.read(network, row_limit=None)).logprobs
    try:
        packed = tree.read(network, row_limit=window or len(plain) * 2)
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        return f"it rejects a packed row ({type(error).__name__}: {error})"
    gap = np.abs(Readout.join(packed).logprobs - plain).mean()
    if not gap <= _TOLERANCE.get(network.dtype, _FULL_PRECISION_TOLERANCE):
        return f"packed and plain scores differ by {gap:.2g} per token in a self-check"
    return None
