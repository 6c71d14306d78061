"""Tells whether a scorer's model has weights that we can change."""

import torch

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.models.base import Scorer
from lm_eval_kprobe.models.local.causal import CausalScorer

_PLAIN_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def trainable(scorer: Scorer, user: str) -> CausalScorer:
    """Return the scorer of a local, causal, unquantised model, or refuse in the name of `user`."""

    def refusal(reason: str) -> KprobeError:
        return KprobeError(f"{user} changes the weights of a local causal model, but {reason}.")

    if scorer.kind == "masked":
        raise refusal("this one is masked. Use a causal model, such as GPT-2")
    if not isinstance(scorer, CausalScorer):
        raise refusal(
            "this backend only answers requests. Load a causal model with --model hf or "
            '--model kprobe, and without scorer: "harness"'
        )
    model = scorer.network.model
    if getattr(model.config, "quantization_config", None) or any(
        weight.dtype not in _PLAIN_TYPES for weight in model.parameters()
    ):
        raise refusal("this one is quantised. Load it in bfloat16 or float32")
    if any(type(w) is not torch.nn.Parameter or w.is_meta for w in model.parameters()):
        raise refusal("this one's are offloaded or sharded. Load each layer whole, on one device")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise refusal("this one's adapter adds virtual tokens. Load it without peft=")
    return scorer
