"""What a run records of a quantised checkpoint. Its own library does the arithmetic."""

from copy import deepcopy

import torch
from transformers import PreTrainedModel


def quantisation(model: PreTrainedModel) -> str | None:
    """Return the name of the method, if the model is quantised."""
    if not (config := getattr(model.config, "quantization_config", None)):
        return None
    method = (config if isinstance(config, dict) else vars(config)).get("quant_method", "unknown")
    return str(getattr(method, "value", method))


def unquantised_size(model: PreTrainedModel) -> int:
    """Count the original's parameters, since packed weights and their scales would miscount."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    with torch.device("meta"):
        return int(type(base)(deepcopy(base.config)).num_parameters())
