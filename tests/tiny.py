"""Tiny random models, and tokenizers of each style trained on the mini set. Nothing is fetched."""

import os
import string
from copy import deepcopy
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from lm_eval_kprobe import data, load_model
from lm_eval_kprobe.harness.adapters import open_model

DEVICE = os.environ.get("KPROBE_TEST_DEVICE", "cpu")
_TEXT = [path.read_text() for path in sorted((Path(data.__file__).parent / "mini").iterdir())]
_TEXT += ["Answer Answer Answer Paris turkey " * 20, string.printable]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAMA = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
_ENCODER = _SIZES | {"intermediate_size": 48}
_LINEAR_HYBRID = _LLAMA | {"layer_types": ["linear_attention", "full_attention"]}
_LINEAR_HYBRID |= {"linear_key_head_dim": 8, "linear_num_key_heads": 1}
_LINEAR_HYBRID |= {"linear_value_head_dim": 8, "linear_num_value_heads": 2}

# family: (tokenizer style, configuration)
FAMILIES = {
    "gpt2": ("bytes", _SIZES),
    "llama": ("pieces", _LLAMA),
    "qwen2": ("bytes", _LLAMA),
    "qwen3": ("bytes", _LLAMA),
    "gemma": ("pieces", _LLAMA),
    "gemma2": ("pieces", _LLAMA | {"sliding_window": 24, "final_logit_softcapping": 2.0}),
    "mistral": ("pieces", _LLAMA | {"sliding_window": 24}),
    "gpt_neo": (
        "bytes",
        {"hidden_size": 32, "num_layers": 2, "num_heads": 2, "window_size": 24}
        | {"attention_types": [[["global", "local"], 1]]},
    ),
    "gpt_neox": ("bytes", _ENCODER),
    "opt": ("bytes", _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2}),
    "bloom": ("bytes", _SIZES),
    "falcon": ("bytes", _SIZES | {"alibi": True}),
    "mamba": ("bytes", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "qwen3_next": ("bytes", _LINEAR_HYBRID | {"mlp_only_layers": [0, 1]}),
    "qwen3_5_text": ("bytes", _LINEAR_HYBRID),
    "nemotron_h": (
        "bytes",
        {name: size for name, size in _LLAMA.items() if name != "num_hidden_layers"}
        | {"layers_block_type": ["mamba", "attention", "mlp"], "chunk_size": 16, "n_groups": 1}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 4},
    ),
    "gpt_oss": (
        "bytes",
        _LLAMA | {"sliding_window": 24, "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
    "gemma3_text": (
        "pieces",
        _LLAMA | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "phi3": ("pieces", _LLAMA),
    "bert": ("words", _ENCODER),
    "modernbert": (
        "masked_bytes",
        _ENCODER | {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    ),
}
MASKED = ("bert", "modernbert")


@cache
def tokenizer(style):
    """bytes: like GPT-2. pieces: SentencePiece, adds BOS. words: uncased WordPiece."""
    masks = {
        "pad_token": "[PAD]",
        "cls_token": "[CLS]",
        "sep_token": "[SEP]",
        "mask_token": "[MASK]",
    }
    if style == "words":
        special = masks | {"unk_token": "[UNK]"}
        core = Tokenizer(models.BPE(unk_token="[UNK]", continuing_subword_prefix="##"))
        core.normalizer = normalizers.BertNormalizer(lowercase=True)
        core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        training = {"continuing_subword_prefix": "##"}
    elif style == "pieces":
        special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        core = Tokenizer(models.BPE(unk_token="<unk>"))
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        training = {}
    else:
        special = masks if style == "masked_bytes" else {"eos_token": "<|endoftext|>"}
        core = Tokenizer(models.BPE())
        # "superwords" has tokens that reach across spaces.
        core.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=style != "superwords")
        core.decoder = decoders.ByteLevel()
        training = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    # The trainer would number these in a random order, and so learn other words in each process.
    inner = [f"##{c}" for c in string.ascii_lowercase + string.digits] if style == "words" else []
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=[*special.values(), *inner], show_progress=False, **training
    )
    trained = deepcopy(core)
    trained.train_from_iterator([line for text in _TEXT for line in text.split('"')], trainer)
    core.model = trained.model
    core.add_special_tokens(list(special.values()))
    if wrapping := {"cls_token": "[CLS] $A [SEP]", "bos_token": "<s> $A"}.get(
        next((name for name in ("cls_token", "bos_token") if name in special), None)
    ):
        ids = [(token, core.token_to_id(token)) for token in special.values()]
        core.post_processor = processors.TemplateProcessing(wrapping, special_tokens=ids)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def model(family, *, seed=0, style=None, **changes):
    default_style, settings = FAMILIES[family]
    words = tokenizer(style or default_style)
    # Large initial weights make scores depend strongly on the context, so that a leak shows.
    shared = {"vocab_size": len(words), "initializer_range": 0.2, "max_position_embeddings": 1024}
    shared |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **(shared | settings | changes))
    head = (
        transformers.AutoModelForMaskedLM if family in MASKED else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(seed)
    return head.from_config(config).eval().to(DEVICE), words


def save_reader(folder, **changes):
    network, words = model("bert", **changes)
    for part in (transformers.AutoModelForQuestionAnswering.from_config(network.config), words):
        part.save_pretrained(folder)
    return str(folder)


def lm(family, *, seed=0, style=None, config=None, **model_args):
    network, words = model(family, seed=seed, style=style, **(config or {}))
    return load_model(network, tokenizer=words, **model_args)


def scorer(family, **arguments):
    return open_model(lm(family, **arguments))


def save(family, folder, *, seed=0):
    for part in model(family, seed=seed):
        part.save_pretrained(folder)
    return str(folder)
