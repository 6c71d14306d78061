"""Measure how far half precision moves the headline metrics.

python benchmarks/precision.py [--edits COUNTERFACT_FILE]
"""

import argparse

from lm_eval_kprobe import evaluate, load_model

# task: limit
TASKS = {
    "kprobe_lama_manual": 123,
    "kprobe_bear": 60,
    "kprobe_counterfact_ike": 12,
    "kprobe_commonsense_pmi": 200,
    "kprobe_cats_ca": None,
    "kprobe_dual_sub": None,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--edits", help="a CounterFact file, in place of the download")
    arguments = parser.parse_args()
    models = [load_model(arguments.model, dtype=dtype) for dtype in ("float32", arguments.dtype)]
    editing = {"k": 16} | ({"edits": arguments.edits} if arguments.edits else {})
    print(f"| Task | Items | float32 | {arguments.dtype} | Predictions that differ |")
    for task, limit in TASKS.items():
        options = editing if "counterfact" in task else {}
        full, half = (evaluate(model, task, limit=limit, options=options) for model in models)
        (name,) = (metric.name for metric in full.record.metrics if metric.headline)
        pairs = zip(full.outcomes, half.outcomes, strict=True)
        differing = sum(one.prediction != other.prediction for one, other in pairs)
        print(
            f"| {task} {name} | {len(full.outcomes)} "
            f"| {full.metrics[name].value:.3f} ± {full.metrics[name].stderr:.3f} "
            f"| {half.metrics[name].value:.3f} | {differing} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
