"""Measure the gate's false alarms, its intervals' coverage and its power, on simulated suites.

python benchmarks/gate_simulation.py [--suites 1000] [--seed 0]
"""

import argparse
import math
from collections import Counter

import numpy as np
from synthetic_suite import SUITE

from lm_eval_kprobe.results.compare.evidence import Evidence
from lm_eval_kprobe.results.compare.gate import judge, overall
from lm_eval_kprobe.results.compare.policy import Rule
from lm_eval_kprobe.stats.intervals import ALPHA
from lm_eval_kprobe.stats.metrics import headline
from lm_eval_kprobe.stats.paired import paired_difference
from lm_eval_kprobe.stats.sequential import Stage

DROP = 0.02
GATED = {task: metric for task in SUITE if (metric := headline(task.metrics))}
TREX = SUITE[0]
ONCE = Stage(0, 0)


def draw_evidence(random):
    """Compare a baseline with an equal model and with one that is worse in every task."""
    evidence = {0.0: {}, DROP: {}}
    for task, metric in GATED.items():
        models = task.draw(metric.columns, [0.0, *evidence], random)
        baseline, *candidates = (task.table(metric, values) for values in models)
        for drop, candidate in zip(evidence, candidates, strict=True):
            difference = paired_difference(metric.reducer, baseline, candidate)
            evidence[drop][task] = Evidence(metric, Rule(), difference, difference.candidate, ONCE)
    return evidence


def judged(evidence):
    return judge({"suite": list(evidence.values())})["suite"]


def simulate(suites, seed):
    random, events, covered = np.random.default_rng(seed), Counter(), Counter()
    for _ in range(suites):
        evidence = draw_evidence(random)
        equal = judged(evidence[0.0])
        only_trex_worse = judged(evidence[0.0] | {TREX: evidence[DROP][TREX]})
        events["equal models: the gate fails"] += overall(equal) == "fail"
        events["equal models: told apart, either way"] += any(f.p_holm <= ALPHA for f in equal)
        events[f"T-REx alone drops by {DROP}: it fails"] += only_trex_worse[0].verdict == "fail"
        for drop, by_task in evidence.items():
            for task, found in by_task.items():
                truth = task.truth(found.metric, drop) - task.truth(found.metric, 0.0)
                covered[task, drop] += found.difference.low <= truth <= found.difference.high
    return events, covered


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    suites = arguments.suites
    events, covered = simulate(suites, arguments.seed)

    error = math.sqrt(ALPHA * (1 - ALPHA) / suites)
    print(f"{suites:,} suites; the standard error of a rate near 5% or 95% is {error:.1%}\n")
    for event, count in events.items():
        print(f"{event:40}{count / suites:7.1%}")
    print(f"\n{'coverage':32}{'equal':>7}{'worse':>7}{'both':>7}")
    for task in GATED:
        equal, worse = (covered[task, drop] / suites for drop in (0.0, DROP))
        print(f"{task.name:32}{equal:7.1%}{worse:7.1%}{(equal + worse) / 2:7.1%}")


if __name__ == "__main__":
    main()
