"""Measure how time and memory grow with the number of items, on a tiny masked model.

python benchmarks/scale.py
"""

from functools import partial

from measuring import timed
from small_models import small_model

from lm_eval_kprobe import evaluate

TASK = "kprobe_lama_mined"
# Per relation. The last is the whole of T-REx, with the default number of training facts.
SIZES = [(10, 10), (100, 100), ("all", 100)]


def main():
    model = small_model("masked")
    evaluate(model, TASK, limit=1)  # loads the libraries
    for test_facts, train_facts in SIZES:
        options = {"test_facts": test_facts, "train_facts": train_facts}
        run = timed(partial(evaluate, model, TASK, options=options))
        print(
            f"{run.value.record.tested:,} facts: {run.seconds:.1f} s, of which "
            f"{run.value.record.seconds:.1f} s to fit and score; {run.megabytes:,.0f} MB at peak",
            flush=True,
        )


if __name__ == "__main__":
    main()
