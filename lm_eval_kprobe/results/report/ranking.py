"""Puts the models of one board in order, and finds those that share a rank."""

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from statistics import fmean

import numpy as np

from lm_eval_kprobe.results.report.entrants import Entrant
from lm_eval_kprobe.stats.index import Weights, mean_skill, paired_p, shows_skill
from lm_eval_kprobe.stats.metrics import Metric
from lm_eval_kprobe.stats.paired import midranks, paired_difference
from lm_eval_kprobe.stats.significance import ALPHA, holm

_FAR_LESS_LIKELY = 2.0
"""In nats per token. An untrained model is 5 to 10 below a trained one."""


class _Standing(IntEnum):
    ABOVE_CHANCE = 0
    AT_CHANCE = 1
    BROKEN = 2


def rank_by_skill(entrants: Sequence[Entrant], weights: Weights) -> dict[Entrant, int]:
    """Rank by mean skill, in which a model that is not above chance beats nobody."""
    means = {entrant: mean_skill(weights, entrant.skills).value for entrant in entrants}
    standings = {entrant: _standing(entrant, entrants, weights) for entrant in entrants}

    def beats(one: Entrant, other: Entrant) -> bool:
        if standings[other] is _Standing.BROKEN:
            return standings[one] is not _Standing.BROKEN
        return (
            standings[one] is _Standing.ABOVE_CHANCE
            and means[one] > means[other]
            and paired_p(weights, one.skills, other.skills) <= ALPHA
        )

    return _ranks(sorted(entrants, key=lambda e: (standings[e], -means[e], e.name)), beats)


def _standing(entrant: Entrant, rivals: Sequence[Entrant], weights: Weights) -> _Standing:
    if shows_skill(weights, entrant.skills):
        return _Standing.ABOVE_CHANCE
    is_broken = any(_logp_lead(rival, entrant) > _FAR_LESS_LIKELY for rival in rivals)
    return _Standing.BROKEN if is_broken else _Standing.AT_CHANCE


def _logp_lead(one: Entrant, other: Entrant) -> float:
    """Return the mean lead in `logp`, which means nothing between different tokenizers."""
    tokenizer = one.model.settings.get("tokenizer")
    if not tokenizer or tokenizer != other.model.settings.get("tokenizer"):
        return 0.0
    leads = [
        scores["logp"].value - other.scores[task]["logp"].value
        for task, scores in one.scores.items()
        if "logp" in scores and "logp" in other.scores.get(task, {})
    ]
    return fmean([lead for lead in leads if not np.isnan(lead)] or [0.0])


def mean_ranks(entrants: Sequence[Entrant], shared: Mapping[str, Metric]) -> dict[Entrant, float]:
    """Average each model's ranks in the tasks' headline metrics."""
    ranks = []
    for task, metric in shared.items():
        # Rounded, since equal shares can differ in the last digit by the order of summing.
        values = np.array([e.scores[task][metric.name].value for e in entrants]).round(12)
        ranks.append(midranks(-values if metric.higher_is_better else values))
    return dict(zip(entrants, np.mean(ranks, axis=0).tolist(), strict=True))


def rank_by_mean_rank(
    entrants: Sequence[Entrant], shared: Mapping[str, Metric]
) -> dict[Entrant, int]:
    """Rank on tasks without skill. Models differ if `kprobe compare` finds any headline to."""

    def differ(one: Entrant, other: Entrant) -> bool:
        p_values = [
            paired_difference(metric.reducer, one.tables[task], other.tables[task]).p
            for task, metric in shared.items()
        ]
        return any(p <= ALPHA for p in holm(p_values))

    means = mean_ranks(entrants, shared)
    return _ranks(sorted(entrants, key=lambda entrant: (means[entrant], entrant.name)), differ)


def _ranks(
    in_order: Sequence[Entrant], beats: Callable[[Entrant, Entrant], bool]
) -> dict[Entrant, int]:
    """Let a model share the rank of the group above it, unless a member of that group beats it."""
    ranks: dict[Entrant, int] = {}
    tied: list[Entrant] = []
    for entrant in in_order:
        if any(beats(other, entrant) for other in tied):
            tied = []
        ranks[entrant] = len(ranks) - len(tied) + 1
        tied.append(entrant)
    return ranks


def leaders(entrants: Sequence[Entrant], weights: Weights) -> list[Entrant]:
    """Return the best in some tasks and those that it does not beat, or none if it is at chance."""
    best, *others = sorted(entrants, key=lambda e: -mean_skill(weights, e.skills).value)
    if not shows_skill(weights, best.skills):
        return []
    return [best, *(e for e in others if paired_p(weights, best.skills, e.skills) > ALPHA)]
