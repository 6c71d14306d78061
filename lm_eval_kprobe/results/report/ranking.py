"""Decides which models are really ahead of which: ranks, gaps and leaders."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from statistics import fmean

import numpy as np

from lm_eval_kprobe.results.report.entries import Entry
from lm_eval_kprobe.results.text import join_first
from lm_eval_kprobe.stats.intervals import ALPHA
from lm_eval_kprobe.stats.metrics import LOGP, LOGP_TOLERANCE, Metric
from lm_eval_kprobe.stats.paired import holm, midranks, paired_difference
from lm_eval_kprobe.stats.suite import TaskWeights, mean_skill, paired_p, shows_skill

_TASKS_NAMED = 3
_FAR_LESS_LIKELY = 2.0
"""In nats per token. An untrained model is 5 to 10 below a trained one."""


@dataclass(frozen=True)
class TaskGap:
    """A significant difference between two models in one task."""

    task: str
    metric: str
    better: str
    """The name of the better model."""
    by: float


@dataclass(frozen=True)
class ModelGap:
    """How two models that are neighbours on a board differ. The fields are those of the JSON."""

    ahead: str
    behind: str
    is_real: bool
    """Whether the first is significantly ahead, by the test that gives the ranks."""
    tasks: list[TaskGap]

    def sentences(self, title_of: Callable[[str], str] = str) -> Iterator[str]:
        """Yield sentences on whether two models differ significantly, overall and by task."""
        if self.is_real:
            yield f"{self.ahead} is ahead of {self.behind}, and the gap is real."
        else:
            yield f"{self.ahead} and {self.behind} have no clear gap overall."
        for better in [self.behind] if self.is_real else [self.ahead, self.behind]:
            worse = self.behind if better == self.ahead else self.ahead
            won = [task for task in self.tasks if task.better == better]
            phrases = [f"{title_of(t.task)}, by {t.by:.3f} in {t.metric}" for t in won]
            if named := join_first(phrases, _TASKS_NAMED):
                yield f"{worse} is significantly worse than {better} in {named}."


class _Standing(IntEnum):
    """Whether a model is above chance, at chance or broken. Ranks go by this first."""

    ABOVE_CHANCE = 0
    AT_CHANCE = 1
    BROKEN = 2


class ModelOrder:
    """Orders models by mean chance-corrected score or, without `weights`, by mean rank."""

    def __init__(
        self, entries: Sequence[Entry], headlines: Mapping[str, Metric], weights: TaskWeights
    ) -> None:
        self._headlines, self._weights = headlines, weights
        self.mean_ranks = _mean_ranks(entries, headlines)
        if weights:
            self._skills = {e: mean_skill(weights, e.skills).value for e in entries}
            self._standings = {e: _standing(e, entries, weights) for e in entries}
            order = sorted(entries, key=lambda e: (self._standings[e], -self._skills[e], e.name))
        else:
            order = sorted(entries, key=lambda e: (self.mean_ranks[e], e.name))
        self._in_order = order

    def ranks(self) -> dict[Entry, int]:
        """Return each model's rank. Models that do not differ significantly share a rank."""
        ranks: dict[Entry, int] = {}
        tied: list[Entry] = []
        for entry in self._in_order:
            if any(self._beats(other, entry) for other in tied):
                tied = []
            ranks[entry] = len(ranks) - len(tied) + 1
            tied.append(entry)
        return ranks

    def gap(self, one: Entry, other: Entry) -> ModelGap:
        """Test two models against each other by paired tests, overall and on each task."""
        ahead, behind = sorted([one, other], key=self._in_order.index)
        tasks = _task_gaps(ahead, behind, self._headlines)
        return ModelGap(ahead.name, behind.name, self._beats(ahead, behind), tasks)

    def _beats(self, ahead: Entry, behind: Entry) -> bool:
        """Tell whether `ahead` is significantly better than `behind`, and not merely at chance."""
        if not self._weights:
            gaps = _task_gaps(ahead, behind, self._headlines)
            return any(gap.metric == self._headlines[gap.task].name for gap in gaps)
        if self._standings[behind] is _Standing.BROKEN:
            return self._standings[ahead] is not _Standing.BROKEN
        return (
            self._standings[ahead] is _Standing.ABOVE_CHANCE
            and self._skills[ahead] > self._skills[behind]
            and paired_p(self._weights, ahead.skills, behind.skills) <= ALPHA
        )


def leaders(entries: Sequence[Entry], weights: TaskWeights) -> list[Entry]:
    """Return the best-scoring model on these tasks, and those that are not significantly worse.

    The list is empty if even the best is not clearly above chance.
    """
    best, *others = sorted(entries, key=lambda e: -mean_skill(weights, e.skills).value)
    if not shows_skill(weights, best.skills):
        return []
    return [best, *(e for e in others if paired_p(weights, best.skills, e.skills) > ALPHA)]


def _task_gaps(one: Entry, other: Entry, headlines: Mapping[str, Metric]) -> list[TaskGap]:
    """Return the significant differences between two models in each task's main metric and logp."""
    tests = list(headlines.items())
    tests += [(task, logp) for task in headlines if (logp := _shared_logp(one, other, task))]
    changes = [
        paired_difference(metric.reducer, one.tables[t][metric.name], other.tables[t][metric.name])
        for t, metric in tests
    ]
    gaps, p_values = [], holm([change.p for change in changes])
    for (task, metric), change, p in zip(tests, changes, p_values, strict=True):
        if p <= ALPHA and abs(change.value) > (LOGP_TOLERANCE if metric.name == LOGP else 0):
            better = other if (change.value > 0) == metric.higher_is_better else one
            gaps.append(TaskGap(task, metric.name, better.name, abs(change.value)))
    return sorted(gaps, key=lambda gap: (gap.metric == LOGP, -gap.by))


def _standing(entry: Entry, rivals: Sequence[Entry], weights: TaskWeights) -> _Standing:
    """Class a model as above chance, at chance, or broken (log-probability far below another's)."""
    if shows_skill(weights, entry.skills):
        return _Standing.ABOVE_CHANCE
    is_broken = any(_logp_lead(rival, entry) > _FAR_LESS_LIKELY for rival in rivals)
    return _Standing.BROKEN if is_broken else _Standing.AT_CHANCE


def _shared_logp(one: Entry, other: Entry, task: str) -> Metric | None:
    """Return a task's metric `logp` if both models have it and share a tokenizer, and else None."""
    ours, theirs = one.records[task], other.records[task]
    is_comparable = theirs.metric(LOGP) and ours.model.shares_tokenizer(theirs.model)
    return ours.metric(LOGP) if is_comparable else None


def _logp_lead(one: Entry, other: Entry) -> float:
    """Return how far one model's `logp` exceeds another's, on average. 0 if not comparable."""
    leads = [
        scores[LOGP].value - other.scores[task][LOGP].value
        for task, scores in one.scores.items()
        if task in other.records and _shared_logp(one, other, task)
    ]
    return fmean([lead for lead in leads if not np.isnan(lead)] or [0.0])


def _mean_ranks(entries: Sequence[Entry], shared: Mapping[str, Metric]) -> dict[Entry, float]:
    """Average each model's ranks in the tasks' headline metrics."""
    ranks = []
    for task, metric in shared.items():
        # Rounded, since equal shares can differ in the last digit by the order of summing.
        values = np.array([e.headlines[task].value for e in entries]).round(12)
        ranks.append(midranks(-values if metric.higher_is_better else values))
    return dict(zip(entries, np.mean(ranks, axis=0).tolist(), strict=True))
