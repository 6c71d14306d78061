"""Teach distilgpt2 the facts of company-facts.csv, as a LoRA adapter. It needs `pip install peft`.

python examples/finetune.py FOLDER [--no-anchor]

The anchor is a penalty for moving away from the base model on other text. Without it, the adapter
learns the facts just as well, and damages what the model knew.
"""

import argparse
import csv
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "distilbert/distilgpt2"
STEPS, FACTS_PER_STEP, ANCHORS_PER_STEP, LEARNING_RATE, ANCHOR_WEIGHT = 200, 12, 10, 2e-3, 3
# None of these is in company-wordings.csv, so the check asks in words that training never saw.
WORDINGS = {
    "hq": [
        "{} has its headquarters in {}",
        "The home of {} is in {}",
        "{} is located in {}",
        "People go to work for {} in {}",
        "The company {} has its offices in {}",
    ],
    "product": [
        "{} makes {}",
        "{} is a manufacturer of {}",
        "People go to {} to buy {}",
        "The business of {} is {}",
        "The company {} is famous for its {}",
    ],
}
OPENINGS = ["The", "A", "In", "He was born in", "She", "It is", "The city of", "When you", "If"]


def read_sentences():
    """Return each fact in each wording, as a prompt and its answer."""
    with Path(__file__).with_name("company-facts.csv").open(encoding="utf-8") as file:
        return [
            (wording.removesuffix(" {}").format(fact["subject"]), f" {fact['object']}")
            for fact in csv.DictReader(file)
            for wording in WORDINGS[fact["relation"]]
        ]


def answer_loss(model, tokenizer, sentences):
    texts = [tokenizer.bos_token + prompt + answer for prompt, answer in sentences]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = torch.full_like(batch.input_ids, -100)
    for row, (prompt, _) in enumerate(sentences):
        answer = slice(1 + len(tokenizer.encode(prompt)), batch.attention_mask[row].sum())
        labels[row, answer] = batch.input_ids[row, answer]
    return model(**batch, labels=labels).loss


def sample_anchors(model, tokenizer):
    """Let the base model write the text on which the adapter must agree with it."""
    texts = []
    for opening in OPENINGS:
        start = tokenizer(tokenizer.bos_token + opening, return_tensors="pt")
        texts += model.generate(**start, do_sample=True, max_length=20, num_return_sequences=64)
    return texts


def anchor_loss(model, texts):
    batch = torch.stack(texts)
    with torch.no_grad(), model.disable_adapter():
        before = model(batch).logits.flatten(end_dim=1).float().log_softmax(dim=-1)
    after = model(batch).logits.flatten(end_dim=1).float().log_softmax(dim=-1)
    return kl_div(after, before, log_target=True, reduction="batchmean")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-anchor", action="store_true")
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE, pad_token="<|endoftext|>")
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.bfloat16)
    anchors = [] if arguments.no_anchor else sample_anchors(base, tokenizer)
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=16, target_modules=["c_fc", "c_proj"], fan_in_fan_out=True
    )
    model, sentences = get_peft_model(base, lora), read_sentences()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for step in range(STEPS):
        loss = answer_loss(model, tokenizer, random.sample(sentences, FACTS_PER_STEP))
        if anchors:
            loss += ANCHOR_WEIGHT * anchor_loss(model, random.sample(anchors, ANCHORS_PER_STEP))
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.2f}", flush=True)
    model.save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
