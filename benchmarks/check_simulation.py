"""Measure the error rates and the cost of `kprobe check` under its default policy, by simulation.

python benchmarks/check_simulation.py [--core | --gain] [--suites 1000] [--seed 0]

The order, the stages and the verdicts are the product's. Only the models are simulated, in the
hardest way: where two disagree on a question, one has it wholly right and the other wholly wrong.
"""

import argparse
from collections import Counter
from types import SimpleNamespace

import numpy as np
from scipy.stats import norm
from synthetic_suite import SUITE, Task

from lm_eval_kprobe.results.compare.evidence import weigh_tables
from lm_eval_kprobe.results.compare.policy import Rule
from lm_eval_kprobe.running.check.stages import (
    USUAL_TOLERANCE,
    default_tolerance,
    items_to_fit_on,
    mixed_order,
    plan_stages,
    settle,
)
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import LOGP_TOLERANCE, Metric, headline, with_headline
from lm_eval_kprobe.stats.reducers import Table
from lm_eval_kprobe.stats.suite import shipped_suite_of

DISAGREEMENT = 0.05
LOGP = Metric("logp", range=(None, 0))
# Thousands of tokens in one full run of a local causal model, as benchmarks/cost.py counts them.
TOKENS = {
    **{"lama_manual": 647, "lama_mined": 3500, "lama_paraphrased": 3985, "bear": 750},
    **{"counterfact_base": 158, "counterfact_prompt": 236, "counterfact_ike": 1940},
    **{"templama": 1201, "commonsense_pmi": 22, "commonsense_lm": 20, "commonsense_hits": 108},
    **{"commonsense_opposites": 18, "cats_ca": 4, "cats_wsc": 4.7, "cats_sm": 20, "cats_smr": 78},
    **{"cats_swag": 56, "cats_hellaswag": 80, "cats_arct1": 23, "cats_arct2": 47},
    **{"dual_add": 3.1, "dual_del": 2.6, "dual_sub": 2, "dual_swap": 3.1},
}
# The part of those that goes to fitting. A training fact is not pruned, so it costs far more.
FITTING_TOKENS = {"lama_mined": 2967, "lama_paraphrased": 3329, "commonsense_lm": 6.7}
ENSEMBLE_TRAINING_FACTS = 4100
# For each core task: its metrics, items, typical score, questions in each column, and the
# thousands of tokens in a whole run.
CORE = {
    "facts": (standard.bear_wordings(3), 320, 0.25, (3,), 99.6),
    "pmi": (standard.PMI, 800, 0.75, (), 6.8),
    "cats": (standard.CHOICE, 600, 0.6, (1,), 10.3),
    "dual": (with_headline(standard.DUAL, "acc_contrast"), 323, 0.6, (1,), 11.0),
    "editing": (standard.SELECTIVE, 320, 0.7, (1, 2), 25.7),
}
# The tokens of one item in a check. They are more, since a sample's items share fewer prefixes.
CORE_ITEM_TOKENS = {"facts": 387, "pmi": 10, "cats": 21, "dual": 37, "editing": 91}


def flip_some(chances, level, drop, random):
    """Return which answers the baseline has right, and which the candidate."""
    right = random.random(chances.shape) < chances
    loss = (DISAGREEMENT / 2 + max(drop, 0)) / level
    gain = (DISAGREEMENT / 2 + max(-drop, 0)) / (1 - level)
    return right, right ^ (random.random(chances.shape) < np.where(right, loss, gain))


class SimulatedTask:
    def __init__(self, task, metrics=None, min_gain=None):
        self.task, self.metric = task, headline(metrics or task.metrics) or LOGP
        items = [SimpleNamespace(id=str(i), group=str(g)) for i, g in enumerate(task.groups)]
        self.order = np.array([int(item.id) for item in mixed_order(items, self.metric, seed=0)])
        self.groups = task.groups[self.order]
        suite = shipped_suite_of(task.name)
        usual = (suite.tolerances if suite else {}).get(task.name, USUAL_TOLERANCE)
        self.tolerance = default_tolerance(usual, self.metric, [item.group for item in items])
        self.rules = {
            (self.metric.name, None): Rule(tolerance=self.tolerance, min_gain=min_gain),
            (LOGP.name, None): Rule(tolerance=LOGP_TOLERANCE),
        }
        self.stages = plan_stages(self.rules, len(items))

    def draw(self, drop, random):
        """Return for each gated metric the baseline's values and the candidate's, in order."""
        items, level = len(self.order), self.task.truth(self.metric, 0.0)
        if self.metric.reducer == "auc":
            label, noise = self.order % 2.0, random.normal(size=items)
            changed = random.random(items) < DISAGREEMENT
            values = [
                np.column_stack([own + label * np.sqrt(2) * norm.ppf(auc), label])
                for own, auc in (
                    (noise, level),
                    (np.where(changed, random.normal(size=items), noise), level - drop),
                )
            ]
        else:
            values, changed = self.draw_answers(level, drop, random)
        logp = random.normal(-6, 1, size=(items, 1))
        shifted = logp + random.normal(size=(items, 1)) * np.where(changed, 1, 0.1)[:, None]
        return {self.metric: values, LOGP: [logp, shifted]}

    def draw_answers(self, level, drop, random):
        """Return both models' values, and which items changed. An item's columns change alike."""
        sides = flip_some(self.task.chances(0.0)[self.groups], level, drop, random)
        values = [np.tile(side[:, None], len(self.metric.columns)).astype(float) for side in sides]
        return values, np.not_equal(*sides)

    def weigh(self, drawn, stage):
        groups = self.groups[: stage.items]
        return [
            weigh_tables(
                metric,
                self.rules[metric.name, None],
                *(Table(values[: stage.items], groups, groups, metric.range) for values in sides),
                stage,
            )
            for metric, sides in drawn.items()
        ]

    def whole_tokens(self):
        return TOKENS[self.task.name.removeprefix("kprobe_")]

    def tokens(self, stage):
        """Count both models' tokens. An ensemble is fitted once, with the baseline."""
        name, fits = self.task.name.removeprefix("kprobe_"), 2
        if self.task.probe == "lama_ensemble":
            relations = len(self.task.sizes)
            facts = relations * items_to_fit_on(self.stages[0].items, relations)
            fits = facts / ENSEMBLE_TRAINING_FACTS
        fitting = FITTING_TOKENS.get(name, 0)
        return fits * fitting + 2 * (TOKENS[name] - fitting) * stage.items / stage.total


class CoreTask(SimulatedTask):
    """An item may have several questions, each of which changes by itself."""

    def __init__(self, name, metrics, items, level, questions, tokens):
        super().__init__(Task(f"kprobex_core_{name}", "", (items,), level), metrics)
        self.questions, self.cost, self.item_cost = questions, tokens, CORE_ITEM_TOKENS[name] / 1000

    def draw_answers(self, level, drop, random):
        columns = [
            flip_some(
                np.full((len(self.order), n), level), level, drop / len(self.questions), random
            )
            for n in self.questions
        ]
        values = [
            np.column_stack([c.mean(axis=1) for c in side]) for side in zip(*columns, strict=True)
        ]
        return values, np.not_equal(*values).any(axis=1)

    def whole_tokens(self):
        return self.cost

    def tokens(self, stage):
        return 2 * self.item_cost * stage.items


def core_tasks():
    tasks = [CoreTask(name, *fields) for name, fields in CORE.items()]
    return {task.task.name: task for task in tasks}


def simulated_tasks():
    return {task.name: SimulatedTask(task) for task in SUITE}


def with_headlines(tasks):
    return {name: task for name, task in tasks.items() if task.metric.headline}


def check(tasks, drops, random):
    drawn = {name: task.draw(drops.get(name, 0.0), random) for name, task in tasks.items()}
    return settle(
        {name: task.stages for name, task in tasks.items()},
        lambda stages: {
            name: tasks[name].weigh(drawn[name], stage) for name, stage in stages.items()
        },
    )


def equal_models(tasks, suites, random):
    """Return each suite's verdict, its share of the tokens, and the mean items of each task."""
    verdicts, costs, items = [], [], Counter()
    two_runs = 2 * sum(task.whole_tokens() for task in tasks.values())
    for _ in range(suites):
        verdict, stages = check(tasks, {}, random)
        verdicts.append(verdict)
        costs.append(sum(tasks[name].tokens(stage) for name, stage in stages.items()) / two_runs)
        items.update({name: stage.items / suites for name, stage in stages.items()})
    return np.array(verdicts), np.array(costs), items


def false_passes(task, trials, random):
    """Check alone a task that drops by its tolerance. Other tasks could only prevent a pass."""
    name = task.task.name
    verdicts = [check({name: task}, {name: task.tolerance}, random)[0] for _ in range(trials)]
    return verdicts.count("pass") / trials


def false_gains(items, min_gain, trials, random, surplus=0.0):
    """Return how often a task passes whose true gain is `min_gain`, and `surplus` more."""
    task = SimulatedTask(Task("mine", "bear", (items,), 0.2), min_gain=min_gain)
    drops = {"mine": -min_gain - surplus}
    verdicts = [check({"mine": task}, drops, random)[0] for _ in range(trials)]
    return verdicts.count("pass") / trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--core", action="store_true", help="simulate the core suite")
    parser.add_argument("--gain", action="store_true", help="simulate a task with a min_gain")
    parser.add_argument("--suites", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random = np.random.default_rng(arguments.seed)
    if arguments.gain:
        for items, min_gain in ((20, 0.3), (100, 0.2), (1000, 0.05)):
            passes = false_gains(items, min_gain, arguments.suites, random)
            print(f"{items:,} items that gain just the min_gain of {min_gain}: {passes:.1%} pass")
        return
    tasks, budget = (core_tasks(), 0.5) if arguments.core else (simulated_tasks(), 0.1)

    verdicts, costs, items = equal_models(tasks, arguments.suites, random)
    print(f"{arguments.suites:,} suites of equal models that disagree on {DISAGREEMENT:.0%}")
    for verdict in ("pass", "inconclusive", "fail"):
        print(f"  {verdict:14}{np.mean(verdicts == verdict):6.1%}")
    print(f"  tokens of two full runs: mean {np.mean(costs):.1%}, largest {max(costs):.1%}")
    cheap_passes = np.mean((verdicts == "pass") & (costs <= budget))
    print(f"  a pass on at most {budget:.0%} of them: {cheap_passes:.1%}\n", flush=True)
    print(f"{'':28}{'tolerance':>10}{'items':>8}{'scored':>8}  a drop of the tolerance passes")
    for name, task in with_headlines(tasks).items():
        sizes = f"{task.tolerance:10.2f}{len(task.order):8,}{items[name]:8,.0f}"
        print(f"{name:28}{sizes}{false_passes(task, arguments.suites, random):8.1%}", flush=True)


if __name__ == "__main__":
    main()
