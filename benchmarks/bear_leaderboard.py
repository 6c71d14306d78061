"""Hold the core suite's facts against BEAR's leaderboard, scored as its older rows were.

python benchmarks/bear_leaderboard.py [MODEL ...]

Those rows put no prefix token before a statement unless the model's tokenizer does. The first token
of the statement then has nothing before it, and gets no score.
"""

import argparse
from functools import partial

import numpy as np

from lm_eval_kprobe import load_model
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.harness.catalog import find_task
from lm_eval_kprobe.models.answers import AnswerTokens, ScoreRequest
from lm_eval_kprobe.models.queries import Scores
from lm_eval_kprobe.results.reference import published_scores
from lm_eval_kprobe.running.plan import LoadedTask
from lm_eval_kprobe.running.runner import Runner

TASK = "kprobex_core_facts"
MODELS = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"]


def score_without_prefix(model, groups, _):
    """Score each group's statements from their second tokens on."""
    texts = [text for group in groups for text in group]
    wholes = [model.encoder.opening + tokens for tokens in model.encoder.encode(texts)]
    found = model.read([ScoreRequest(whole[:1], AnswerTokens([whole[1:]])) for whole in wholes])
    table = np.array([(logprobs.sum(), len(logprobs)) for logprobs in found])
    parts = np.split(table, np.cumsum([len(group) for group in groups])[:-1])
    return [Scores(part[:, 0], part[:, 1].astype(int)) for part in parts]


def main(names):
    plan = LoadedTask(find_task(TASK, {})).plan()
    print("| Model | `acc` without the prefix token | Published |")
    for name in names:
        model = open_model(load_model(name, dtype="float32"))
        model.score_statements = partial(score_without_prefix, model)
        (result,) = Runner(model).run([plan])
        short, acc = name.rpartition("/")[2], result.metrics["acc"]
        published = published_scores(TASK, result.record).get(short, "")
        print(f"| {short} | {acc.value:.3f} ± {acc.stderr:.3f} | {published} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    main(parser.parse_args().names)
