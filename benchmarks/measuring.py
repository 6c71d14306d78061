"""Time, memory, and the least time that a machine could need for a workload."""

import ctypes
import re
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers.pytorch_utils import Conv1D


@dataclass(frozen=True)
class Timed:
    value: object
    seconds: float
    megabytes: float
    """The peak, beyond what was in use before."""


def timed(work, device="cpu"):
    """Run `work` once. Memory is the GPU's, or else the process's, which needs Linux."""
    on_gpu = torch.device(device).type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    peak = torch.cuda.max_memory_allocated if on_gpu else _peak_resident_bytes
    before, started = peak(), time.perf_counter()
    value = work()
    if on_gpu:
        torch.cuda.synchronize()
    return Timed(value, time.perf_counter() - started, (peak() - before) / 1e6)


def _peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@torch.no_grad()
def product_rate(model):
    """Return the operations a second of the faster kernel, on products of the model's MLP size."""
    width, device = model.config.hidden_size, model.device
    states, weight = (torch.randn(rows, width, device=device) for rows in (1024, 4 * width))
    kernels = [torch.nn.functional.linear]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        kernels.append(lambda x, w: torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], ""))

    def seconds(kernel, repeats=25):
        def work():
            for _ in range(repeats):
                kernel(states, weight)

        return timed(work, device).seconds / repeats

    return 2 * len(states) * weight.numel() / min(map(seconds, kernels))


@dataclass(frozen=True)
class Arithmetic:
    """What no exact scorer can leave out of a plain pass through every layer."""

    tokens: int
    attended_pairs: int
    scored_positions: int

    @staticmethod
    def causal(requests):
        """Count each distinct prefix of the (context, continuation) token lists once."""
        nodes, scored, pairs = {}, set(), 0
        for context, continuation in requests:
            node = None
            for depth, token in enumerate([*context, *continuation[:-1]], start=1):
                pairs += depth * ((node, token) not in nodes)
                node = nodes.setdefault((node, token), len(nodes))
                if depth >= len(context):
                    scored.add(node)
        return Arithmetic(len(nodes), pairs, len(scored))

    @staticmethod
    def masked(lengths, special_tokens=2):
        """Count one pass for each token of each sentence."""
        rows = [length + special_tokens for length in lengths for _ in range(length)]
        return Arithmetic(sum(rows), sum(row**2 for row in rows), len(rows))

    def operations(self, model):
        linear = (m for m in model.base_model.modules() if isinstance(m, torch.nn.Linear | Conv1D))
        per_token = 2 * sum(module.weight.numel() for module in linear)
        per_pair = 4 * model.config.hidden_size * model.config.num_hidden_layers
        per_score = 2 * model.get_output_embeddings().weight.numel()
        return (
            self.tokens * per_token
            + self.attended_pairs * per_pair
            + self.scored_positions * per_score
        )
