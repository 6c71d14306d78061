"""Time the suite with a causal model built from a configuration, and tell our share of the time.

python benchmarks/suite_time.py [NAME_OR_FOLDER] [--device cuda] [--tasks ...] [--limit N]

Only the configuration and the tokenizer are read. Without a name, the model is a tiny one.
Random weights prune otherwise than trained ones, so `--trained` loads those.
"""

import argparse
import time
from collections import Counter
from contextlib import contextmanager
from functools import wraps
from unittest.mock import patch

import numpy as np
import torch
from small_models import random_model, small_model
from transformers import AutoConfig

from lm_eval_kprobe import load_model
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.harness.catalog import find_tasks
from lm_eval_kprobe.models.local import network
from lm_eval_kprobe.models.local.forward import Readout
from lm_eval_kprobe.models.queries import Gap
from lm_eval_kprobe.running.plan import LoadedTask
from lm_eval_kprobe.running.runner import Runner

RANDOM = np.random.default_rng(0)


def measure(model, plan, clock):
    """Count tokens, passes and seconds, with those in the network and those in the model."""
    counts = Counter()

    @contextmanager
    def clocked(owner, name, account):
        work = getattr(owner, name)

        @wraps(work)
        def run(*args, **kwargs):
            started = clock()
            value = work(*args, **kwargs)
            counts[account] += clock() - started
            if name == "read":
                counts["tokens"] += sum(len(row.tokens) for row in args[0])
            return value

        with patch.object(owner, name, run):
            yield

    # With a cache, as under `kprobe run` and `check`, batches are at their smallest.
    module, run = model.network.module, Runner(model, store={}).start(plan)
    with (
        module.register_forward_pre_hook(lambda *_: counts.update(passes=1)),
        clocked(model.network, "read", "network"),
        clocked(module, "forward", "model"),
        clocked(network, "target_scores", "model"),
        clocked(torch.Tensor, "cpu", "model"),
    ):
        started = clock()
        run.score(plan.items)
        counts["seconds"] = clock() - started
    return counts


def report(name, counts, tokens_per_pass):
    """An accelerator idles while our code is outside the network, and works while it is inside."""
    ours = (counts["seconds"] - counts["network"], counts["network"] - counts["model"])
    filled = counts["tokens"] / (counts["passes"] * tokens_per_pass) if counts["passes"] else 0
    cells = [name, f"{counts['tokens']:,}", f"{counts['passes']:,}", f"{filled:.0%}"]
    cells += [f"{counts['seconds']:.1f}"]
    cells += [f"{1e6 * seconds / counts['tokens']:.1f}" for seconds in ours]
    print("|", " | ".join(cells), "|", flush=True)


def free_read(rows):
    """Score every token about as a random model does, and at no cost."""
    sizes = [len(row.targets) for row in rows]
    logprobs = RANDOM.uniform(-11, -10.6, sum(sizes))
    return Readout(logprobs, logprobs > 0).split(sizes)


def build(arguments):
    options = {name: vars(arguments)[name] for name in ("device", "dtype", "batch_size")}
    if arguments.model is None:
        return small_model("causal", window=4096, **options)
    if arguments.trained:
        return load_model(arguments.model, **options | {"dtype": arguments.dtype or "auto"})
    return random_model(arguments.model, AutoConfig.from_pretrained(arguments.model), **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--trained", action="store_true")
    parser.add_argument("--free", action="store_true", help="run no pass, to count our CPU time")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype")
    parser.add_argument("--batch-size", default="auto")
    parser.add_argument("--tasks", nargs="+", default=["kprobe"])
    parser.add_argument("--limit", type=int)
    parser.add_argument("--edits", help="a CounterFact file, in place of the download")
    arguments = parser.parse_args()
    tasks = find_tasks(arguments.tasks, {"edits": arguments.edits} if arguments.edits else {})
    model, total = open_model(build(arguments)), Counter()
    model.score_answers([Gap("The self-checks run ", ("first",))])
    clock = time.process_time if arguments.free else time.perf_counter
    if arguments.free:
        model.network.read = free_read
    print("| Task | Tokens | Passes | Filled | Seconds | Our µs per token: outside | inside |")
    for task in tasks:
        plan = LoadedTask(task).plan(limit=arguments.limit)
        report(plan.name, counts := measure(model, plan, clock), model.network.tokens_per_pass)
        total.update(counts)
    report("All", total, model.network.tokens_per_pass)


if __name__ == "__main__":
    main()
