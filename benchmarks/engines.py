"""Time whole tasks on a backend, against one request per answer to the same loaded model.

python benchmarks/engines.py hf pretrained=openai-community/gpt2,device=cpu,batch_size=64 --facts 40
python benchmarks/engines.py vllm pretrained=MODEL --facts 10 --cases 2 [--edits FILE]
python benchmarks/engines.py local-completions model=MODEL,base_url=URL,batch_size=64 --facts 10
"""

import argparse
import time
from operator import eq

from lm_eval.api.registry import get_model
from lm_eval.utils import simple_parse_args_string

from lm_eval_kprobe.harness.adapters import runner_for
from lm_eval_kprobe.harness.catalog import find_task
from lm_eval_kprobe.running.plan import LoadedTask


def timed_run(lm, task, options, items, **more):
    """Time from the loaded task to its result, after a warm-up on an item that is not timed."""
    loaded = LoadedTask(find_task(task, options | more))
    if not more:
        runner_for(lm).run([loaded.plan(samples=[items])])
    started = time.perf_counter()
    (result,) = runner_for(lm).run([loaded.plan(limit=items)])
    return time.perf_counter() - started, [outcome.prediction for outcome in result.outcomes]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("model_args", type=simple_parse_args_string)
    parser.add_argument("--facts", type=int, default=0)
    parser.add_argument("--cases", type=int, default=0)
    parser.add_argument("--edits", help="a CounterFact file, in place of the download")
    arguments = parser.parse_args()
    lm = get_model(arguments.backend)(**arguments.model_args)
    workloads = [
        ("kprobe_lama_manual", {"relations": ["P19"]}, arguments.facts),
        ("kprobe_counterfact_ike", {"k": 16, "edits": arguments.edits}, arguments.cases),
    ]
    rows = []
    for task, options, items in workloads:
        if items:
            # Ours runs first, so that it finds nothing of the other's in a prefix cache.
            ours, predictions = timed_run(lm, task, options, items)
            plain, expected = timed_run(lm, task, options, items, scorer="harness")
            same = sum(map(eq, predictions, expected))
            rows.append(
                f"| {task}, {items} | {ours:.1f} s | {plain:.1f} s | {plain / ours:.1f}x | {same} |"
            )
    print(
        "| Task, items | Ours | One request per answer | Ratio | Equal predictions |",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
