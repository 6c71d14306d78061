"""Measure prompt mining on a corpus that speaks of T-REx's test facts.

python benchmarks/mining.py speed CORPUS
python benchmarks/mining.py quality CORPUS [--pipeline SPACY_PIPELINE]
"""

import argparse
import json
import resource
import subprocess
import tempfile
import time
from pathlib import Path

from lm_eval_kprobe.data.corpus import passages
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.lama import read_trex
from lm_eval_kprobe.mining.mining import mine

MINED_RELATIONS = ["P19", "P20", "P103", "P176", "P449"]
TESTED_RELATIONS = ["P19", "P176"]
PROMPTS = 30  # as many as LPAQA released


def speed(arguments):
    relations = read_trex(Inputs(), None, training="autoprompt")
    facts = [fact for relation in relations for fact in (*relation.test, *relation.train)]
    lines = sum(1 for _ in passages(arguments.corpus))

    def seconds_for(repeats):
        started = time.perf_counter()
        mine((line for _ in range(repeats) for line in passages(arguments.corpus)), facts, None)
        return time.perf_counter() - started

    loading = seconds_for(0)
    print(f"{len(facts):,} facts load in {loading:.1f} s")
    for repeats in (1, 10):
        seconds = seconds_for(repeats) - loading
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in kB on Linux
        print(
            f"{lines * repeats:,} sentences: {seconds:.1f} s more, "
            f"{lines * repeats / seconds:,.0f} a second, {peak / 1e3:.0f} MB at peak"
        )


def quality(arguments):
    """Mine with half of each relation's facts, and test on the other half."""
    from lm_eval_kprobe import evaluate, load_model

    relations = read_trex(Inputs(), MINED_RELATIONS, ["manual", "mine"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def write(stem, rows):
            (path := folder / f"{stem}.json").write_text(json.dumps(rows))
            return path

        def prompts(count):
            return [
                {"relation": r.name, "prompt": p.text} for r in relations for p in r.prompts[:count]
            ]

        facts = write("facts", [vars(fact) for relation in relations for fact in relation.test])
        sets = {"ours": folder / "mined.jsonl", "LPAQA": write("lpaqa", prompts(1 + PROMPTS))}
        command = ["kprobe", "mine", arguments.corpus, "--facts", facts, "-o", sets["ours"]]
        command += ["--prompts", write("manual", prompts(1)), "--top", str(PROMPTS)]
        subprocess.run([*command, "--pipeline", arguments.pipeline], check=True)
        mined = [json.loads(line) for line in sets["ours"].read_text().splitlines()]
        for relation in MINED_RELATIONS:
            found = [row for row in mined if row["relation"] == relation and "mentions" in row]
            print(relation, [(row["prompt"], row["mentions"]) for row in found[:8]])

        model = load_model("google-bert/bert-base-cased")
        options = {"facts": facts, "relations": TESTED_RELATIONS}
        for source, path in sets.items():
            result = evaluate(model, "kprobe_lama_mined", options=options | {"prompts": path})
            for relation, metrics in result.record.groups.items():
                print(source, relation, {name: round(value, 2) for name, value in metrics.items()})


if __name__ == "__main__":
    studies = {"speed": speed, "quality": quality}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--pipeline", default="en_core_web_sm")
    arguments = parser.parse_args()
    studies[arguments.study](arguments)
