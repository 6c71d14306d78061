"""Count what each task of a suite costs.

python benchmarks/cost.py --core
python benchmarks/cost.py [--edits COUNTERFACT_FILE] [--model MODEL]

The core suite is counted whole. The papers' suite is counted on samples, which are scaled up.
What pruning spares depends on the scores, so a real model scores a small sample of the tasks that
prune. All else is counted without running a model. Questions that tasks share count for each.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np
from small_models import KINDS, small_model

from lm_eval_kprobe import load_model
from lm_eval_kprobe.common import shipped_folder
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.harness.catalog import find_task
from lm_eval_kprobe.models.base import Origin
from lm_eval_kprobe.models.engines.base import MOST_CHOSEN_TOKENS, Engine
from lm_eval_kprobe.models.engines.model import EngineModel
from lm_eval_kprobe.models.local.forward import Readout
from lm_eval_kprobe.running.plan import LoadedTask
from lm_eval_kprobe.running.runner import Runner

SAMPLE, COUNTERFACT_CASES = 410, 2000
# By probe: the number of items that the real model scores.
PRUNED = {"lama": 164, "lama_ensemble": 41, "commonsense_hits": 48, "commonsense_opposites": 8}
COLUMNS = ("Causal tokens", "Masked tokens", "Requests to vLLM", "Requests, one per answer")
CORE_COLUMNS = (*COLUMNS[:3], "Tokens sent to vLLM")


class CountingEngine(Engine):
    most_tokens = MOST_CHOSEN_TOKENS
    tokens_sent = 0

    def next_logprobs(self, questions):
        self.requests_sent += len(questions)
        self.tokens_sent += sum(len(prefix) for prefix, _ in questions)
        return [np.full(len(tokens), -1.0) for _, tokens in questions]

    def answer_logprobs(self, questions):
        self.requests_sent += len(questions)
        self.tokens_sent += sum(len(prefix) + len(answer) for prefix, answer in questions)
        return [np.full(len(tokens), -1.0) for _, tokens in questions]


def level_scores(rows):
    return [Readout(np.zeros(len(row.targets)), np.zeros(len(row.targets))) for row in rows]


def count(plan, model, *, is_real=False):
    """Return the tokens read, and the requests and tokens for vLLM, of fitting and of testing."""
    totals, score = np.zeros(3), model.network.read if is_real else level_scores

    def read_rows(rows):
        totals[0] += sum(len(row.tokens) for row in rows)
        return score(rows)

    with ExitStack() as stack:
        run = Runner(model).start(plan)
        stack.enter_context(patch.object(model.network, "read", read_rows))
        if model.kind == "causal":
            engine = CountingEngine()
            served = EngineModel(engine, model.encoder, Origin(), prefix=(0,), length=4096)
            engine.tokens_sent = 0  # without those of the self-check

            def read(requests, original=model.read):
                served.read(requests)
                totals[1:] = served.requests_sent, engine.tokens_sent
                return original(requests)

            stack.enter_context(patch.object(model, "read", read))
        run.fit()
        fitting = totals.copy()
        run.score(plan.items)
    return np.array([fitting, totals - fitting])


def answers(plan, model):
    """Return the number of answers or sentences, in fitting and in testing."""
    training = [item for items in plan.training.values() for item in items]
    cost = partial(plan.task.probe.cost, model=model)
    return np.array([sum(map(cost, items)) for items in (training, plan.items)])


def task_costs(name, edits, causal, masked, real):
    options = {"edits": edits} if "counterfact" in name else {}
    task = LoadedTask(find_task(name, options | {"scorer": "unpruned"}))
    sample, whole = task.plan(limit=SAMPLE), task.plan()
    cases = COUNTERFACT_CASES / len(whole.items) if options else 1

    def scaled(model):
        scale = cases * answers(whole, model) / np.maximum(answers(sample, model), 1)
        return count(sample, model) * scale[:, None]

    ours = scaled(causal)
    if size := PRUNED.get(task.definition.probe):
        pruned = LoadedTask(find_task(name, options)).plan(limit=size)
        ours[1] *= count(pruned, real, is_real=True)[1] / count(task.plan(limit=size), causal)[1]
    tokens, requests, _ = ours.sum(axis=0)
    return np.array(
        [tokens, scaled(masked)[:, 0].sum(), requests, cases * answers(whole, causal).sum()]
    )


def core_costs(name, causal, masked):
    plan = LoadedTask(find_task(name, {})).plan()
    tokens, *for_vllm = count(plan, causal).sum(axis=0)
    return np.array([tokens, count(plan, masked)[:, 0].sum(), *for_vllm])


def print_table(columns, pattern, costs_of):
    """Print the costs of the shipped tasks whose files match a pattern, and their sum."""

    def show(name, costs):
        print(f"| {name} |", " | ".join(f"{cost / 1000:,.1f}" for cost in costs), "|", flush=True)

    print("| Task, in thousands |", " | ".join(columns), "|")
    total = np.zeros(len(columns))
    for name in sorted(path.stem for path in shipped_folder("tasks").rglob(pattern)):
        show(name, costs := costs_of(name))
        total += costs
    show("All", total)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--core", action="store_true", help="count the core suite")
    parser.add_argument("--edits", help="a CounterFact file, in place of the download")
    parser.add_argument("--model", default="openai-community/gpt2", help="with GPT-2's tokenizer")
    arguments = parser.parse_args()
    models = [open_model(small_model(kind, window=4096)) for kind in KINDS]
    if arguments.core:
        print_table(CORE_COLUMNS, "kprobex_core_*.yaml", lambda name: core_costs(name, *models))
    else:
        models.append(open_model(load_model(arguments.model)))
        print_table(
            COLUMNS, "kprobe_*.yaml", lambda name: task_costs(name, arguments.edits, *models)
        )


if __name__ == "__main__":
    main()
