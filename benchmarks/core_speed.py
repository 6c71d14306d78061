"""Time all of the core suite's facts on GPT-2, beside the stock `hf` backend.

python benchmarks/core_speed.py [--batch-size 64]

A sample would not do, since relations differ widely in how much text their statements share. The
two take turns on one part after the other, so that a drift of the machine's speed falls on both.
"""

import argparse
from functools import partial

import numpy as np
import workloads
from measuring import product_rate, timed

from lm_eval_kprobe import load_model

PARTS = 10


def main(batch_size):
    lm = load_model("openai-community/gpt2", device="cpu", dtype="float32")
    ours = theirs = least = gap = 0
    for part in workloads.core_facts(lm, PARTS):
        rate, own = product_rate(lm.model), timed(part.ours)
        least += part.arithmetic.operations(lm.model) / np.mean([rate, product_rate(lm.model)])
        peer = timed(partial(part.peers[0].score, batch_size))
        ours, theirs = ours + own.seconds, theirs + peer.seconds
        gap = max(gap, (np.abs(own.value - peer.value) / part.token_counts).max())
        print(f"{part.size}: {own.seconds:.1f} s against {peer.seconds:.1f} s", flush=True)
    print(f"Ours {ours:.0f} s, hf {theirs:.0f} s: {theirs / ours:.2f}x")
    print(f"Largest gap per token {gap:.1e}, share of the top speed {least / ours:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=64, help="of the hf backend")
    main(parser.parse_args().batch_size)
