"""Sends numbers to a device without waiting for the work that it has in hand."""

import torch

from lm_eval_kprobe.models.queries import Ints


def upload(numbers: Ints, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(numbers)
    if device.type == "cuda":  # a copy from ordinary memory would wait for every earlier pass
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
