"""What guessing would score, and skill: (value - chance) / (best - chance)."""

from dataclasses import replace

import numpy as np

from lm_eval_kprobe.stats.reducers import (
    REDUCERS,
    Answers,
    Floats,
    Linearised,
    Reducer,
    Table,
    sizes,
)

_ROUNDING = 1e-12


def linearise(reducer: Reducer, table: Table) -> Linearised | None:
    """Reduce a table of counted rows to its metric. None if these items do not define it."""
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
    """Return each item's chance, and its term in the error of their mean."""
    assert table.chance is not None
    if not isinstance(table.chance, Answers):
        return table.chance, table.chance
    n = sizes(table.groups)
    as_giver, as_taker = (total / (n - 1) for total in _credit_among_others(table.chance))
    # An item moves the mean through its answer and through its gold. These are the jackknife's
    # pseudo-values, which need three items; a pair is taken as two draws.
    mean = np.bincount(table.groups, as_giver)[table.groups] / n
    jackknife = mean + (as_giver + as_taker - 2 * mean) * (n - 1) / np.maximum(n - 2, 1)
    return as_giver, np.where(n > 2, jackknife, as_taker)


def _credit_among_others(answers: Answers) -> tuple[Floats, Floats]:
    """Sum what each item's answers earn on the other items, and what theirs earn on it.

    Answers earn the share of an item's gold answers that they include.
    """
    given, gold = answers.given, answers.gold
    is_given, is_gold = given >= 0, gold >= 0
    shares = is_gold / is_gold.sum(axis=1, keepdims=True)
    labels = max(given.max(), gold.max()) + 1
    worth = np.bincount(gold[is_gold], shares[is_gold], labels)
    times_given = np.bincount(given[is_given], minlength=labels)
    own = (shares * (gold[:, :, None] == given[:, None, :]).any(axis=2)).sum(axis=1)
    as_giver = (worth[given] * is_given).sum(axis=1)
    return as_giver - own, (times_given[gold] * shares).sum(axis=1) - own
