"""Measure the two choices in the PMI probe: lambda on dev1, and the way to make a sentence.

python benchmarks/pmi_study.py lambda MODEL...
python benchmarks/pmi_study.py sentences MODEL...
"""

import argparse
from typing import get_args

from sklearn.metrics import roc_auc_score

from lm_eval_kprobe import load_model
from lm_eval_kprobe.data.ordering import hash_order
from lm_eval_kprobe.harness.adapters import runner_for
from lm_eval_kprobe.running.definition import define_task
from lm_eval_kprobe.running.plan import LoadedTask
from lm_eval_kprobe.wording import Method

LAMBDAS = (1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4)


def run_sample(model, split, sentences, size):
    """Run the first triples in hash order: unlike --limit, that keeps the relations' shares."""
    config = {"task": "pmi", "probe": "commonsense_pmi", "setup": {"split": split}, "metadata": {}}
    task = LoadedTask(define_task(config, [], {"sentences": sentences}))
    items = task.probe.items
    sample = hash_order(range(len(items)), lambda place: items[place].id)[:size]
    return runner_for(model).run([task.plan(samples=sample)])[0]


def study_lambda(name, model, size):
    values = [outcome.values for outcome in run_sample(model, "dev1", "coherency", size).outcomes]
    labels = [v["label"] for v in values]
    for weight in LAMBDAS:
        auc = roc_auc_score(labels, [weight * v["conditional"] - v["marginal"] for v in values])
        print(f"| {name} | lambda {weight} | auc {auc:.3f} |")


def study_sentences(name, model, size):
    for method in get_args(Method):
        metrics = run_sample(model, "test", method, size).metrics
        cells = (f"{m} {metrics[m].value:.3f} ± {metrics[m].stderr:.3f}" for m in ("f1", "auc"))
        print(f"| {name} | {method} | {' | '.join(cells)} |")


if __name__ == "__main__":
    studies = {"lambda": study_lambda, "sentences": study_sentences}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--triples", type=int, default=300)
    arguments = parser.parse_args()
    for name in arguments.models:
        studies[arguments.study](name, load_model(name), arguments.triples)
