"""Save a 4-bit copy of a model, rounded to the nearest value and without calibration.

pip install compressed-tensors bitsandbytes
python benchmarks/four_bit_copy.py {w4a16,nf4} NAME FOLDER
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def w4a16(name, folder, group_size=64):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = AutoModelForCausalLM.from_pretrained(name)
    weights = {"num_bits": 4, "strategy": "group", "group_size": group_size}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            lowest, highest = layer.weight.detach().unflatten(1, (-1, group_size)).aminmax(dim=-1)
            layer.weight_scale.data = calculate_qparams(lowest, highest, scheme.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def nf4(name, folder):
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    AutoModelForCausalLM.from_pretrained(name, quantization_config=config).save_pretrained(folder)


FORMATS = {"w4a16": w4a16, "nf4": nf4}


def save_copy(kind, name, folder):
    FORMATS[kind](name, folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=FORMATS)
    parser.add_argument("name")
    parser.add_argument("folder")
    save_copy(**vars(parser.parse_args()))
