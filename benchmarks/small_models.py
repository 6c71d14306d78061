"""Random models with a real tokenizer, so small that the code around them is what gets measured."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from lm_eval_kprobe import load_model

KINDS = {
    "causal": ("openai-community/gpt2", AutoModelForCausalLM),
    "masked": ("google-bert/bert-base-cased", AutoModelForMaskedLM),
}


def small_model(kind, window=None):
    name, head = KINDS[kind]
    config = AutoConfig.from_pretrained(name)
    config.update({"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2})
    config.update({"intermediate_size": 64, "max_position_embeddings": window or 512})
    torch.manual_seed(0)
    return load_model(
        head.from_config(config).eval(), tokenizer=AutoTokenizer.from_pretrained(name)
    )
