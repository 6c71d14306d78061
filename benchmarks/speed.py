"""Time a task under plain `--model hf`, with our scorer and with `scorer: "harness"`.

python benchmarks/speed.py lama
python benchmarks/speed.py ike --edits counterfact.json
"""

import argparse

from lm_eval.models.huggingface import HFLM

from lm_eval_kprobe import evaluate

# workload: (task, items, options, batch sizes for the harness)
WORKLOADS = {
    "lama": ("kprobe_lama_manual", 20, {"relations": ["P19"]}, [16, 64]),
    "ike": ("kprobe_counterfact_ike", 2, {"k": 16}, [1, 4]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--edits", help="a CounterFact file, in place of the download")
    arguments = parser.parse_args()
    task, items, options, batch_sizes = WORKLOADS[arguments.workload]
    if arguments.edits:
        options |= {"edits": arguments.edits}

    lm = HFLM(arguments.model, device=arguments.device, dtype="float32")
    evaluate(lm, task, limit=1, options=options)  # warms up, and runs the packing self-check
    ours = evaluate(lm, task, limit=items, options=options)
    print(f"{task}, {items} items: {ours.record.seconds:.2f} s with the prefix tree")
    for batch_size in batch_sizes:
        peer = HFLM(lm.model, tokenizer=lm.tokenizer, batch_size=batch_size)
        theirs = evaluate(peer, task, limit=items, options=options | {"scorer": "harness"})
        gap = max(
            abs(ours.metrics[name].value - theirs.metrics[name].value) for name in ours.metrics
        )
        print(
            f"harness at batch size {batch_size}: {theirs.record.seconds:.2f} s, "
            f"{theirs.record.seconds / ours.record.seconds:.1f}x; metrics differ by {gap:.1e}"
        )


if __name__ == "__main__":
    main()
