"""Time each workload beside its peers, in one process and on one copy of the model.

pip install -e '.[benchmarks]'
python benchmarks/speed.py [--edits COUNTERFACT_FILE] [--only ike trex ...]
"""

import argparse
from functools import cache, partial
from itertools import pairwise
from statistics import mean, median

import numpy as np
import workloads
from measuring import product_rate, timed

from lm_eval_kprobe import load_model

CAUSAL, MASKED = "openai-community/gpt2", "google-bert/bert-base-uncased"
WORKLOADS = {
    "ike": (workloads.ike, CAUSAL),
    "trex": (workloads.trex, CAUSAL),
    "bear": (workloads.bear, CAUSAL),
    "five_shot": (workloads.multiple_choice, CAUSAL),
    "pll": (workloads.pseudo_likelihood, MASKED),
}
REPEATS = 5
# Below this ratio, the drift between two moments can decide, so the rivals run in turns.
CLOSE_RATIO, TURNS = 4, 3


def compare(name, workload, lm):
    """Yield a table row per peer: our median run against its run at its best batch size."""
    workload.ours()  # warms up, and runs the packing self-check
    # A shared machine's speed drifts, so each run is held against the rates just before and after.
    rates, runs = [product_rate(lm.model)], []
    for _ in range(REPEATS):
        runs.append(timed(workload.ours, lm.device))
        rates.append(product_rate(lm.model))
    ours, rate = sorted(runs, key=lambda run: run.seconds)[REPEATS // 2], median(rates)
    operations = workload.arithmetic.operations(lm.model)
    share = median(
        operations / mean(around) / run.seconds
        for run, around in zip(runs, pairwise(rates), strict=True)
    )
    for peer in workload.peers:
        runs = {size: timed(partial(peer.score, size), lm.device) for size in peer.batch_sizes}
        size, best = min(runs.items(), key=lambda entry: entry[1].seconds)
        if best.seconds / ours.seconds < CLOSE_RATIO:
            rivals = (partial(peer.score, size), workload.ours)
            turns = [[timed(work, lm.device) for work in rivals] for _ in range(TURNS)]
            best, ours = sorted(turns, key=lambda t: t[0].seconds / t[1].seconds)[TURNS // 2]
        gap = (np.abs(np.subtract(ours.value, best.value)) / workload.token_counts).max()
        yield (
            f"| {name}, {workload.size} | {peer.name} ({size}) | {ours.seconds:.1f} s "
            f"| {best.seconds:.1f} s | {best.seconds / ours.seconds:.2f}x | {gap:.1e} "
            f"| {ours.megabytes:,.0f} / {best.megabytes:,.0f} | {share:.0%} of {rate / 1e9:.0f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--edits", help="a CounterFact file, in place of the download")
    parser.add_argument("--scale", type=int, default=1, help="multiplies every workload's size")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    load = cache(partial(load_model, device=arguments.device, dtype="float32", batch_size="auto"))
    rows = []
    for name in arguments.only:
        build, model = WORKLOADS[name]
        rows += compare(name, build(load(model), arguments.scale, arguments.edits), load(model))
    print(
        "| Workload | Peer (batch size) | Ours | Peer | Ratio | Largest gap per token "
        "| Peak MB, ours / peer | Share of the limit, in GFLOPS |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
