"""Models with random weights and a real tokenizer, built from a configuration."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from lm_eval_kprobe import load_model

KINDS = {
    "causal": ("openai-community/gpt2", AutoModelForCausalLM),
    "masked": ("google-bert/bert-base-cased", AutoModelForMaskedLM),
}


def small_model(kind, window=None, **model_args):
    """So small that the code around it is what gets measured."""
    name, head = KINDS[kind]
    config = AutoConfig.from_pretrained(name)
    config.update({"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2})
    config.update({"intermediate_size": 64, "max_position_embeddings": window or 512})
    return random_model(name, config, head, **model_args)


def random_model(name, config, head=AutoModelForCausalLM, device="cpu", dtype=None, **model_args):
    torch.manual_seed(0)
    with torch.device(device):
        model = head.from_config(config, dtype=dtype or config.dtype).eval()
    return load_model(model, tokenizer=AutoTokenizer.from_pretrained(name), **model_args)
