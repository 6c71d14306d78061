"""A model with known skills, answering fresh samples of the tasks of the index."""

import numpy as np
from scipy.stats import norm

from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.intervals import value_interval
from lm_eval_kprobe.stats.metrics import Outcome, with_skill
from lm_eval_kprobe.stats.suite import mean_interval, shipped_suite_of, task_skill

SUITE = shipped_suite_of("kprobe_bear")
FAMILIES, INDEX = SUITE.families, SUITE.index

# How common a relation's answers are, and how the model guesses when it does not know.
GOLDS = np.array([0.4, 0.25, 0.15, 0.1, 0.06, 0.04])
GUESSES = np.array([0.7, 0.1, 0.1, 0.05, 0.05, 0.0])
KNOWN = np.array([0.15, 0.3, 0.45, 0.6])
"""The share of each relation's facts that the model knows."""


def outcome(name, number, values, group="", gold="", prediction=None, **more):
    return Outcome(str(number), group, name, gold, prediction, values, **more)


def facts(random, name, size, tasks=1):
    """Ask the same facts in several tasks. What is known in one is mostly known in the others."""
    groups = np.arange(size) % len(KNOWN)
    golds, guesses = (random.choice(len(GOLDS), size, p=p) for p in (GOLDS, GUESSES))
    ease = random.normal(size=size)
    for _ in range(tasks):
        known = 0.96 * ease + 0.28 * random.normal(size=size) < norm.ppf(KNOWN)[groups]
        rows = zip(groups.tolist(), golds.tolist(), np.where(known, golds, guesses), strict=True)
        yield [
            outcome(name, i, {"acc": g == p, "hits10": g == p}, f"P{r}", str(g), str(p))
            for i, (r, g, p) in enumerate(rows)
        ]


def fact_skill():
    lucky = GOLDS @ GUESSES
    acc = np.mean(KNOWN + (1 - KNOWN) * lucky)
    blind = np.mean(KNOWN * (GOLDS @ GOLDS) + (1 - KNOWN) * lucky)
    return (acc - blind) / (1 - blind)


def choices(random, name, size, skill, ways):
    chances = 1 / random.choice(ways, size)
    rights = random.random(size) < chances + skill * (1 - chances)
    rows = enumerate(zip(rights.tolist(), chances.tolist(), strict=True))
    return [outcome(name, i, {"acc": r, "acc_contrast": r, "chance": c}) for i, (r, c) in rows]


def triples(random, size, auc):
    labels, shared = np.arange(size) % 2, random.normal(size=size)
    for _ in range(2):
        scores = 0.8 * shared + 0.6 * random.normal(size=size) + labels * 2**0.5 * norm.ppf(auc)
        rows = enumerate(zip(scores.tolist(), labels.tolist(), strict=True))
        yield [outcome("triple", i, {"score": s, "label": y}) for i, (s, y) in rows]


def cases(random, size, rates):
    hardness = 0.6 * random.normal(size=(size, 1, 1)) + 0.8 * random.normal(size=(size, 3, 4))
    shares = (hardness < norm.ppf(rates)[:, None]).mean(axis=2).tolist()
    return [
        outcome("case", i, {"es": es, "ps": ps, "ns": ns}) for i, (es, ps, ns) in enumerate(shares)
    ]


def draw(random, size):
    """Return each task's metrics, its outcomes on `size` new items, and its true skill."""
    manual, mined, paraphrased = facts(random, "trex", size, tasks=3)
    pmi, likelihood = triples(random, size, 0.75)
    edits, rates = cases(random, size, [0.9, 0.8, 0.7]), [0.9, 0.8, 0.7]
    suite = {
        "kprobe_lama_manual": (standard.LAMA, manual, fact_skill()),
        "kprobe_lama_mined": (standard.ENSEMBLE, mined, fact_skill()),
        "kprobe_lama_paraphrased": (standard.ENSEMBLE, paraphrased, fact_skill()),
        "kprobe_bear": (standard.BEAR, *facts(random, "bear", size), fact_skill()),
        "kprobe_commonsense_hits": (standard.HITS, *facts(random, "hits", size), fact_skill()),
        "kprobe_commonsense_pmi": (standard.PMI, pmi, 0.5),
        "kprobe_commonsense_lm": (standard.LIKELIHOOD, likelihood, 0.5),
        "kprobe_counterfact_base": (standard.UNEDITED, edits, 0.4),
        "kprobe_counterfact_ike": (standard.EDITED, edits, rates[1] + rates[2] - 1),
    }
    for task in sorted(INDEX.keys() - suite.keys()):
        metrics, ways = (standard.DUAL, [2]) if "dual" in task else (standard.CHOICE, [2, 3, 4])
        suite[task] = (metrics, choices(random, task, size, 0.4, ways), 0.4)
    return suite


def skills_of(suite):
    return {
        task: task_skill(with_skill(metrics)[-1], outcomes)
        for task, (metrics, outcomes, _) in suite.items()
    }


def coverage(size, samples, seed=0):
    """Return how often the 95% interval holds the truth, for each task, family and the index."""
    random, held = np.random.default_rng(seed), {}
    for _ in range(samples):
        suite = draw(random, size)
        skills, truths = skills_of(suite), {task: truth for task, (*_, truth) in suite.items()}
        intervals = {task: value_interval(skill.estimate) for task, skill in skills.items()}
        intervals |= {name: mean_interval(mean) for name, mean in SUITE.summary(skills).items()}
        for name, weights in (FAMILIES | {"index": INDEX}).items():
            truths[name] = sum(weight * truths[task] for task, weight in weights.items())
        for name, (low, high) in intervals.items():
            held.setdefault(name, []).append(low <= truths[name] <= high)
    return {name: float(np.mean(hits)) for name, hits in held.items()}
