"""Text that a model writes by itself."""

import torch

from lm_eval_kprobe.models.local.cpu_kernels import faster_kernels
from lm_eval_kprobe.models.local.forward import KvCache
from lm_eval_kprobe.models.local.weights import Weights
from lm_eval_kprobe.models.tokens import Tokens


@torch.no_grad()
def sample_tokens(
    weights: Weights,
    texts: int,
    length: int,
    generator: torch.Generator,
    *,
    start: Tokens = (),
    top_k: int | None = None,
) -> list[list[int]]:
    """Draw texts from the model's own distribution, or from its `top_k` tokens at each step.

    Not `generate`, which obeys the checkpoint's settings and uses the global random generator.
    """
    model, start = weights.module, start or weights.prefix
    latest = torch.tensor([start] * texts, device=model.device)
    drawn = []
    cache: dict[str, object] = {}
    for place in range(length):
        seen = latest.new_ones((texts, len(start) + place))
        with faster_kernels(model):
            output = model(input_ids=latest, attention_mask=seen, use_cache=True, **cache)
        logits = output.logits[:, -1].float()
        if top_k:
            logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
        cumulative = logits.softmax(dim=-1).cumsum(dim=-1)
        shares = torch.rand((texts, 1), generator=generator).to(cumulative.device)
        latest = torch.searchsorted(cumulative, shares * cumulative[:, -1:]).to(model.device)
        drawn.append(latest)
        left = KvCache.left_by(output, len(start) + place)
        cache = {left.name: left.cache}
    return torch.cat(drawn, dim=1).tolist()
