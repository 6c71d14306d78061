"""The 24 tasks at full size, answered by simulated models whose true scores are known.

An item is right if its difficulty for the model, a standard normal, is below its relation's cut.
Models share most of that difficulty, as two checkpoints do.
"""

from dataclasses import dataclass

import numpy as np
from scipy.stats import hmean, norm

from lm_eval_kprobe.results.migration import METRICS_OF_PROBE
from lm_eval_kprobe.stats.reducers import Table

CORRELATION = 0.9

_TREX = (225, 234, 383, 429, 473, 592, 645, 687, 696, 701, 703, *[942] * 19, *[943] * 11)
_HITS = (1, 1, 3, 3, 7, 11, 36, 41, 44, 46, 51, 74, 83, 85, 91, 94, 98, 143, 147, 149, 153)
_CATS = {"ca": 183, "wsc": 283, "sm": 1877, "smr": 2021, "swag": 1001, "hellaswag": 1000}
_CATS |= {"arct1": 444, "arct2": 888}
_DUAL = {"add": 91, "del": 82, "sub": 75, "swap": 74}
# A value of these columns is the mean over so many prompts, years or gold tails.
_TRIALS = {"ps": 2, "ns": 10, "hits10": 2}


@dataclass(frozen=True)
class Task:
    name: str
    probe: str
    sizes: tuple[int, ...]
    """The number of items in each relation."""
    level: float
    """The baseline's typical score."""

    @property
    def metrics(self):
        return METRICS_OF_PROBE[self.probe]

    @property
    def groups(self):
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def chances(self, drop):
        """Return each relation's true score. They lie around the level, and all drop alike."""
        spread = np.cos(np.arange(len(self.sizes)) * 2.4 + np.pi / 2)
        return self.level + 0.7 * min(self.level, 1 - self.level) * spread - drop

    def truth(self, metric, drop):
        if metric.reducer == "harmonic":
            return hmean([self.level - drop] * len(metric.columns))
        if metric.reducer == "auc":
            return self.level - drop
        weights = None if metric.reducer == "group_mean" else self.sizes
        return np.average(self.chances(drop), weights=weights)

    def draw(self, columns, drops, random):
        """Sample new items, and return each model's values on them, by column."""
        items = sum(self.sizes)
        label = np.arange(items) % 2.0
        models = [{} for _ in drops]
        for column in columns:
            shape = (items, _TRIALS.get(column, 2 if self.probe == "templama" else 1))
            # An item's trials are alike, so that it is the item that must be resampled.
            shared = (random.normal(size=(items, 1)) + random.normal(size=shape)) / np.sqrt(2)
            for values, drop in zip(models, drops, strict=True):
                own = random.normal(size=shape)
                hardness = np.sqrt(CORRELATION) * shared + np.sqrt(1 - CORRELATION) * own
                values[column] = self._column(column, hardness, label, drop)
        return models

    def table(self, metric, values):
        groups = self.groups
        return Table(np.column_stack([values[name] for name in metric.columns]), groups, groups)

    def _column(self, column, hardness, label, drop):
        if column == "label":
            return label
        if column in ("score", "pmi", "predicted"):
            score = hardness[:, 0] + (label - 0.5) * np.sqrt(2) * norm.ppf(self.level - drop)
            return (score > 0).astype(float) if column == "predicted" else score
        if column in ("mrr", "em", "pm", "nm", "prob_drop", "log_cka") or column.startswith("p_"):
            return norm.cdf(-hardness[:, 0] - drop)
        return (hardness < norm.ppf(self.chances(drop))[self.groups, None]).mean(axis=1)


SUITE = [
    Task("kprobe_lama_manual", "lama", _TREX, 0.35),
    Task("kprobe_lama_mined", "lama_ensemble", (100,) * 41, 0.42),
    Task("kprobe_lama_paraphrased", "lama_ensemble", (100,) * 41, 0.40),
    Task("kprobe_bear", "bear", (*[129] * 51, *[128] * 9), 0.25),
    Task("kprobe_counterfact_base", "counterfact_base", (2000,), 0.75),
    Task("kprobe_counterfact_prompt", "counterfact_prompt", (2000,), 0.60),
    Task("kprobe_counterfact_ike", "counterfact_ike", (2000,), 0.85),
    Task("kprobe_templama", "templama", (374, 364, 190), 0.70),
    Task("kprobe_commonsense_pmi", "commonsense_pmi", (100,) * 24, 0.85),
    Task("kprobe_commonsense_lm", "commonsense_lm", (100,) * 24, 0.80),
    Task("kprobe_commonsense_hits", "commonsense_hits", (*_HITS, *[200] * 15), 0.25),
    Task("kprobe_commonsense_opposites", "commonsense_opposites", (19, 30, 54, 200), 0.50),
    *(Task(f"kprobe_cats_{name}", "cats", (size,), 0.60) for name, size in _CATS.items()),
    *(Task(f"kprobe_dual_{name}", "dual", (size,), 0.20) for name, size in _DUAL.items()),
]
