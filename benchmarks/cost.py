"""Count what each task of the suite costs, without running a model.

python benchmarks/cost.py [--edits COUNTERFACT_FILE]
"""

import argparse
from unittest.mock import patch

import numpy as np
from small_models import KINDS, small_model

from lm_eval_kprobe.common import shipped_folder
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.harness.catalog import find_task
from lm_eval_kprobe.models.local.rows import Readout
from lm_eval_kprobe.running.plan import LoadedTask
from lm_eval_kprobe.running.runner import Runner

COUNTERFACT_CASES, SAMPLED_CASES = 2000, 200


class TokenCounter:
    """Stands in for a scorer's network, and scores everything alike."""

    def __init__(self, network):
        self.model, self.dtype, self.settings = network.module, network.dtype, network.settings
        self.tokens = 0

    def read(self, rows, *, causal):
        self.tokens += sum(len(row.tokens) for row in rows)
        return [Readout(np.zeros(len(row.targets)), np.zeros(len(row.targets))) for row in rows]


def local_tokens(plan, scorer):
    with patch.object(scorer, "network", TokenCounter(scorer.network)) as counter:
        Runner(scorer).run([plan])[0]
    return counter.tokens


def causal_cost(plan, scorer):
    """Return our tokens, and the requests and their tokens if each answer is asked for alone."""
    requests, tokens, read = 0, 0, scorer.read

    def count_and_read(batch):
        nonlocal requests, tokens
        for context, answers in batch:
            requests += len(answers.lengths)
            tokens += len(answers.lengths) * len(context) + len(answers.flat)
        return read(batch)

    with patch.object(scorer, "read", count_and_read):
        return local_tokens(plan, scorer), requests, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edits", help="a CounterFact file, in place of the download")
    options = {name: path for name, path in vars(parser.parse_args()).items() if path}
    causal, masked = (open_model(small_model(kind, window=4096)) for kind in KINDS)
    print("| Task | Causal tokens | Masked tokens | Requests | Tokens in requests |")
    for path in sorted(shipped_folder("tasks").rglob("kprobe_*.yaml")):
        sampled = "counterfact" in path.stem
        task = LoadedTask(find_task(path.stem, options if sampled else {}))
        plan = task.plan(limit=SAMPLED_CASES if sampled else None)
        ours, requests, their_tokens = causal_cost(plan, causal)
        costs = np.array([ours, local_tokens(plan, masked), requests, their_tokens])
        costs *= COUNTERFACT_CASES // SAMPLED_CASES if sampled else 1
        print("|", path.stem, "|", " | ".join(f"{cost:,}" for cost in costs), "|", flush=True)


if __name__ == "__main__":
    main()
