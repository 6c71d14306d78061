"""Sends numbers to a device without waiting for the work that it has in hand."""

import torch
from transformers import PreTrainedModel

from lm_eval_kprobe.models.queries import Ints


def input_device(model: PreTrainedModel) -> torch.device:
    """A model whose first layers are offloaded gives "meta" as its device, and runs on another."""
    hooks = (getattr(part, "_hf_hook", None) for part in model.modules())
    runs_on = (getattr(hook, "execution_device", None) for hook in hooks)
    if model.device.type == "meta":
        return torch.device(next((device for device in runs_on if device is not None), "meta"))
    return torch.device(model.device)


def upload(numbers: Ints, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(numbers)
    if device.type == "cuda":  # a copy from ordinary memory would wait for every earlier pass
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
