"""The ways to reduce per-item values to a metric, each with its linear approximation.

Near its value every metric here behaves as a weighted sum of one term per item. That gives one
formula for all standard errors: items are sampled, and their strata (relations, labels) are fixed.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Labels = NDArray[np.intp]
Reducer = Literal[
    "mean",
    "group_mean",
    "gold_mean",
    "harmonic",
    "youden",
    "geometric",
    "ratio",
    "auc",
    "f1",
    "calibration_error",
    "confidence_auc",
]
Range = tuple[float | None, float | None]

_ROUNDING = 1e-12
_CALIBRATION_BINS = 10


@dataclass(frozen=True)
class AnswerLabels:
    """Each item's given and right answers, as integer labels that no two groups share."""

    given: Labels
    """Items by answers, padded with -1."""
    gold: Labels
    weights: Floats
    """By item, what each of its given answers counts for."""


@dataclass(frozen=True)
class Table:
    """What one metric needs of a task's outcomes, as arrays with one row for each item."""

    values: Floats
    """Items by columns; NaN where an item lacks a value."""
    groups: Labels
    golds: Labels
    """Equal for items with the same group and the same gold answer."""
    range: Range = (None, None)
    """Of what the reducer makes of the values."""
    chance: Floats | AnswerLabels | None = None
    """If set, the metric is what guessing would score: for each item, or with these answers."""
    best: float | None = None
    """If set too, the metric is skill: how far the values get from chance towards this."""

    def take(self, rows: Labels) -> "Table":
        """Return a table of only these rows."""
        chance = self.chance
        if isinstance(chance, AnswerLabels):
            chance = AnswerLabels(chance.given[rows], chance.gold[rows], chance.weights[rows])
        elif chance is not None:
            chance = chance[rows]
        values, groups, golds = self.values[rows], self.groups[rows], self.golds[rows]
        return replace(self, values=values, groups=groups, golds=golds, chance=chance)

    def counted_rows(self) -> Labels:
        """Return the rows with a value. If chance comes from shuffling, skip one-row groups."""
        rows = np.flatnonzero(~np.isnan(self.values).all(axis=1))
        is_blind = isinstance(self.chance, AnswerLabels)
        return rows[_stratum_sizes(self.groups[rows]) > 1] if is_blind else rows


@dataclass(frozen=True)
class Linearised:
    """A metric's value, and its approximation as a weighted sum of one term for each item."""

    value: float
    terms: Floats
    weights: Floats
    strata: tuple[Labels, ...] = ()
    """Nested, from the coarsest to the finest."""
    range: Range = (None, None)

    def stderr(self) -> float:
        """Return the standard error of the metric's value."""
        return float(np.linalg.norm(self.errors()))

    def errors(self) -> Floats:
        """Return each item's contribution to the standard error, which is their L2 norm.

        An item alone in its stratum says nothing of the spread there, so it is measured against
        the next coarser stratum. That errs on the side of a larger error.
        """
        errors = np.full(len(self.terms), math.nan)
        for stratum in (np.zeros(len(self.terms), dtype=np.intp), *self.strata):
            n = _stratum_sizes(stratum)
            deviations = self.terms - np.bincount(stratum, self.terms)[stratum] / n
            errors = np.where(n > 1, deviations * np.sqrt(n / np.maximum(n - 1, 1)), errors)
        return np.asarray(self.weights * errors)


def labels(keys: Iterable[Hashable]) -> Labels:
    """Return an integer label for each key: equal keys get the same one, counting from 0."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.intp)


def _stratum_sizes(strata: Labels) -> Labels:
    """Return, for each item, the number of items in its stratum."""
    return np.bincount(strata)[strata]


def _evenly_weighted(value: float, terms: Floats, *strata: Labels) -> Linearised:
    """Bundle a metric's value with equally weighted per-item terms, for its standard error."""
    return Linearised(float(value), terms, np.full(len(terms), 1 / len(terms)), strata)


def _mean(table: Table) -> Linearised:
    """Return the mean of the items' values, with per-item terms for its standard error."""
    values = table.values[:, 0]
    return _evenly_weighted(values.mean(), values, table.groups)


def _group_mean(table: Table) -> Linearised:
    """Return the macro average: the mean over groups (relations) of each group's mean."""
    values = table.values[:, 0]
    weights = 1 / _stratum_sizes(table.groups)
    weights /= weights.sum()
    return Linearised(float(np.average(values, weights=weights)), values, weights, (table.groups,))


def _gold_mean(table: Table) -> Linearised:
    """Average the values per gold answer, then over each group's answers, then over groups."""
    values = table.values[:, 0]
    within_gold = 1 / _stratum_sizes(table.golds)
    weights = within_gold / np.bincount(table.groups, within_gold)[table.groups]
    weights /= weights.sum()
    value = float(np.average(values, weights=weights))
    return Linearised(value, values, weights, (table.groups, table.golds))


def _harmonic(table: Table) -> Linearised | None:
    """Return the harmonic mean of the columns' means, with terms for its standard error."""
    shares = (~np.isnan(table.values)).mean(axis=0)
    if not shares.all():
        return None
    means = np.nanmean(table.values, axis=0)
    if not means.all():
        return _evenly_weighted(0.0, np.full(len(table.values), math.nan))
    value = len(means) / (1 / means).sum()
    gradient = (value / means) ** 2 / len(means)
    return _evenly_weighted(value, np.nan_to_num(table.values - means) / shares @ gradient)


def _youden(table: Table) -> Linearised | None:
    """Return Youden's J, the sum of two mean success rates less 1, with per-item terms."""
    shares = (~np.isnan(table.values)).mean(axis=0)
    if not shares.all():
        return None
    means = np.nanmean(table.values, axis=0)
    value = means.sum() - 1
    return _evenly_weighted(value, value + np.nansum((table.values - means) / shares, axis=1))


def _geometric(table: Table) -> Linearised:
    """The geometric mean, of a column that holds logarithms."""
    logs = table.values[:, 0]
    value = math.exp(logs.mean())
    return _evenly_weighted(value, value * logs)


def _ratio(table: Table) -> Linearised | None:
    """Return the first column's mean divided by the second's, or None if the second's is 0."""
    above, below = table.values.T
    if not below.mean():
        return None
    value = above.mean() / below.mean()
    return _evenly_weighted(value, (above - value * below) / below.mean())


def _auc(table: Table) -> Linearised | None:
    """Return the ROC AUC of (score, label) rows, with per-item terms for its standard error."""
    scores, is_true = table.values[:, 0], table.values[:, 1] == 1
    if is_true.all() or not is_true.any():
        return None
    terms = np.empty(len(scores))
    terms[is_true] = _share_below(scores[is_true], scores[~is_true])
    terms[~is_true] = 1 - _share_below(scores[~is_true], scores[is_true])
    classes = is_true.astype(np.intp)
    return Linearised(float(terms[is_true].mean()), terms, 1 / _stratum_sizes(classes), (classes,))


def _share_below(scores: Floats, others: Floats) -> Floats:
    """For each score, the share of `others` below it. A tie counts half, as chance would."""
    ranked = np.sort(others)
    below_twice = np.searchsorted(ranked, scores, "left") + np.searchsorted(ranked, scores, "right")
    return below_twice / (2 * len(ranked))


def _f1(table: Table) -> Linearised | None:
    """Return the F1 score of the columns (predicted, label), or None if it is undefined."""
    if np.isnan(table.values).any():
        return None
    predicted, label = table.values.T
    parts = np.column_stack([2 * predicted * label, predicted + label])
    ratio = _ratio(Table(parts, table.groups, table.golds))
    return ratio and _evenly_weighted(ratio.value, ratio.terms, label.astype(np.intp))


def _calibration_error(table: Table) -> Linearised | None:
    """Return the expected calibration error (ECE), over ten equal-frequency confidence bins."""
    items, confidence, is_right = _rated_answers(table)
    if not len(items):
        return None
    # Equal confidences share a bin, so that the order of the items does not matter.
    bins = np.searchsorted(np.sort(confidence), confidence) * _CALIBRATION_BINS // len(confidence)
    gaps = confidence - is_right
    terms = gaps * np.sign(np.bincount(bins, gaps))[bins]
    return _summed_by_item(terms.mean(), (terms - terms.mean()) / len(terms), items, table)


def _confidence_auc(table: Table) -> Linearised | None:
    """Return the ROC AUC of confidence as a predictor of a right answer, or None if undefined."""
    items, confidence, is_right = _rated_answers(table)
    auc = _auc(replace(table, values=np.column_stack([confidence, is_right])))
    return auc and _summed_by_item(auc.value, auc.weights * (auc.terms - auc.value), items, table)


def _rated_answers(table: Table) -> tuple[Labels, Floats, Floats]:
    """Flatten (confidence, is_right) column pairs into arrays: row, confidence and is_right."""
    confidence, is_right = table.values[:, 0::2], table.values[:, 1::2]
    is_given = ~np.isnan(confidence)
    return is_given.nonzero()[0], confidence[is_given], is_right[is_given]


def _summed_by_item(value: float, effects: Floats, items: Labels, table: Table) -> Linearised:
    """Sum per-answer contributions to a metric into per-item terms, for its standard error."""
    count = len(table.values)
    terms = np.asarray(value + count * np.bincount(items, effects, count), dtype=np.float64)
    return _evenly_weighted(value, terms, table.groups)


REDUCERS: dict[Reducer, Callable[[Table], Linearised | None]] = {
    "mean": _mean,
    "group_mean": _group_mean,
    "gold_mean": _gold_mean,
    "harmonic": _harmonic,
    "youden": _youden,
    "geometric": _geometric,
    "ratio": _ratio,
    "auc": _auc,
    "f1": _f1,
    "calibration_error": _calibration_error,
    "confidence_auc": _confidence_auc,
}


def linearise(reducer: Reducer, table: Table) -> Linearised | None:
    """Compute a metric (or its chance or skill), and each item's term in its standard error."""
    plain = REDUCERS[reducer](table) if len(table.values) else None
    if plain is None or table.chance is None:
        return plain and replace(plain, range=table.range)
    chances, chance_terms = item_chances(table)
    chance = float(np.average(chances, weights=plain.weights))
    if table.best is None:
        return replace(plain, value=chance, terms=chance_terms, range=table.range)
    room, lead = table.best - chance, plain.value - chance
    if abs(room) < _ROUNDING:
        return None
    # A model that always says one thing must not rise above chance by the order of summing.
    skill = lead / room if abs(lead) > _ROUNDING else 0.0
    worst = table.range[0] if room > 0 else table.range[1]
    return replace(
        plain,
        value=skill,
        terms=(plain.terms - (1 - skill) * chance_terms) / room,
        range=(None if worst is None else (worst - chance) / room, 1.0),
    )


def item_chances(table: Table) -> tuple[Floats, Floats]:
    """Return each item's chance level, and the jackknife values for their mean's error."""
    assert table.chance is not None
    if not isinstance(table.chance, AnswerLabels):
        return table.chance, table.chance
    n = _stratum_sizes(table.groups)
    as_giver, as_taker = (total / (n - 1) for total in _credit_among_others(table.chance))
    # An item moves the mean through its answer and through its gold. These are the jackknife's
    # pseudo-values, which need three items; a pair is taken as two draws.
    mean = np.bincount(table.groups, as_giver)[table.groups] / n
    jackknife = mean + (as_giver + as_taker - 2 * mean) * (n - 1) / np.maximum(n - 2, 1)
    return as_giver, np.where(n > 2, jackknife, as_taker)


def _credit_among_others(answers: AnswerLabels) -> tuple[Floats, Floats]:
    """Score each item's answer against the other items' true answers, to estimate guessing.

    Return two sums per item: the score of its answer on the others, and of theirs on it. An answer
    scores the share of an item's true answers that it includes.
    """
    given, gold = answers.given, answers.gold
    weights, is_gold = (given >= 0) * answers.weights[:, None], gold >= 0
    shares = is_gold / is_gold.sum(axis=1, keepdims=True)
    labels = max(given.max(), gold.max()) + 1
    worth = np.bincount(gold[is_gold], shares[is_gold], labels)
    times_given = np.bincount(given[given >= 0], weights[given >= 0], labels)
    own = np.einsum("ig,iga,ia->i", shares, gold[:, :, None] == given[:, None, :], weights)
    as_giver = (worth[given] * weights).sum(axis=1)
    return as_giver - own, (times_given[gold] * shares).sum(axis=1) - own
