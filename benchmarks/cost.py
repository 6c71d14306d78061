"""Count what each task of the suite costs, on samples that are scaled up to the whole task.

python benchmarks/cost.py [--edits COUNTERFACT_FILE] [--model MODEL]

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
from lm_eval_kprobe.models.engines.base import MOST_CHOSEN_TOKENS, Engine, in_slices
from lm_eval_kprobe.models.engines.model import EngineModel
from lm_eval_kprobe.models.local.forward import Readout
from lm_eval_kprobe.running.plan import LoadedTask
from lm_eval_kprobe.running.runner import Runner

SAMPLE, COUNTERFACT_CASES = 410, 2000
# By probe: the number of items that the real model scores.
PRUNED = {"lama": 164, "lama_ensemble": 41, "commonsense_hits": 48, "commonsense_opposites": 8}
COLUMNS = ("Causal tokens", "Masked tokens", "Requests to vLLM", "Requests, one per answer")


class CountingEngine(Engine):
    def next_logprobs(self, questions):
        self.requests_sent += len(in_slices(questions, MOST_CHOSEN_TOKENS))
        return [np.full(len(tokens), -1.0) for _, tokens in questions]

    def answer_logprobs(self, questions):
        self.requests_sent += len(questions)
        return [np.full(len(tokens), -1.0) for _, tokens in questions]


def level_scores(rows, *, causal):
    return [Readout(np.zeros(len(row.targets)), np.zeros(len(row.targets))) for row in rows]


def count(plan, model, *, is_real=False):
    """Return the tokens and the requests to vLLM, of fitting and then of testing."""
    totals, score = np.zeros(2), model.network.read if is_real else level_scores

    def read_rows(rows, *, causal):
        totals[0] += sum(len(row.tokens) for row in rows)
        return score(rows, causal=causal)

    with ExitStack() as stack:
        run = Runner(model).start(plan)
        stack.enter_context(patch.object(model.network, "read", read_rows))
        if model.kind == "causal":
            served = EngineModel(
                CountingEngine(), model.encoder, Origin(), prefix=(0,), length=4096
            )

            def read(requests, original=model.read):
                served.read(requests)
                totals[1] = served.requests_sent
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
    tokens, requests = ours.sum(axis=0)
    return np.array(
        [tokens, scaled(masked)[:, 0].sum(), requests, cases * answers(whole, causal).sum()]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edits", help="a CounterFact file, in place of the download")
    parser.add_argument("--model", default="openai-community/gpt2", help="with GPT-2's tokenizer")
    arguments = parser.parse_args()
    models = [open_model(small_model(kind, window=4096)) for kind in KINDS]
    real, total = open_model(load_model(arguments.model)), np.zeros(len(COLUMNS))

    def show(name, costs):
        print(f"| {name} |", " | ".join(f"{cost / 1000:,.1f}" for cost in costs), "|", flush=True)

    print("| Task, in thousands |", " | ".join(COLUMNS), "|")
    for name in sorted(path.stem for path in shipped_folder("tasks").rglob("kprobe_*.yaml")):
        show(name, costs := task_costs(name, arguments.edits, *models, real))
        total += costs
    show("All", total)


if __name__ == "__main__":
    main()
