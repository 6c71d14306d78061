"""Make two candidates for `kprobe check`: one that lost little, and one that forgot.

python benchmarks/damaged_copies.py FOLDER
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS, ROWS, LENGTH, LEARNING_RATE = 40, 4, 128, 3e-4


def in_bfloat16(model, tokenizer):
    model.to(torch.bfloat16)


def tuned_on_code(model, tokenizer):
    """Train on a part of each module of Python's standard library."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [module.read_text(encoding="utf-8")[2000:4000] for module in modules]
    tokens = torch.tensor([token for text in texts for token in tokenizer.encode(text)])
    optimizer = torch.optim.AdamW(model.train().parameters(), LEARNING_RATE)
    for starts in torch.randint(len(tokens) - LENGTH, (STEPS, ROWS)):
        batch = torch.stack([tokens[start : start + LENGTH] for start in starts])
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    for source, change, name in (
        ("openai-community/gpt2", in_bfloat16, "gpt2-bfloat16"),
        ("distilbert/distilgpt2", tuned_on_code, "distilgpt2-code"),
    ):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(source)
        change(model, tokenizer)
        for part in (model, tokenizer):
            part.save_pretrained(folder / name)


if __name__ == "__main__":
    main()
