"""Ranks models by their mean rank over the headline metrics."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.ordering import grouped
from lm_eval_kprobe.results.notes import data_notes
from lm_eval_kprobe.results.report.entrants import Entrant, Field, Score
from lm_eval_kprobe.stats.metrics import Metric
from lm_eval_kprobe.stats.paired import midranks, paired_difference
from lm_eval_kprobe.stats.significance import ALPHA, holm


@dataclass(frozen=True)
class Row:
    rank: int
    model: str
    mean_rank: float
    scores: dict[str, Score]
    """The headline metric of each task that the run has."""


@dataclass(frozen=True)
class Board:
    kind: str
    ranked_on: list[str]
    """The tasks in which all of these models have a value."""
    rows: list[Row]


@dataclass(frozen=True)
class Leaderboard:
    """The fields, here and below, are those of the JSON output."""

    headlines: dict[str, str]
    """Each task's headline metric."""
    boards: list[Board]
    """Masked and causal models see different context, so each kind has its own."""
    notes: list[str]


def rank_models(field: Field) -> Leaderboard:
    kinds = grouped(field.entrants, lambda entrant: entrant.run.model.kind)
    boards = [_board(kind, kinds[kind], field.headlines) for kind in sorted(kinds)]
    headlines = {task: metric.name for task, metric in field.headlines.items()}
    return Leaderboard(headlines, boards, list(dict.fromkeys(_notes(field, boards))))


def _board(kind: str, entrants: Sequence[Entrant], headlines: Mapping[str, Metric]) -> Board:
    scores = {
        entrant: {task: entrant.scores[task][headlines[task].name] for task in entrant.tables}
        for entrant in entrants
    }
    shared = {
        task: metric
        for task, metric in headlines.items()
        if all(task in own and not math.isnan(own[task].value) for own in scores.values())
    }
    if not shared:
        raise KprobeError(
            f"The {kind} models cannot be ranked: no task has a headline metric with a value in "
            "all of their runs. Run them on the same tasks, with more items if --limit was small."
        )
    ranks = [
        _ranks([scores[entrant][task] for entrant in entrants], metric)
        for task, metric in shared.items()
    ]
    mean_ranks = dict(zip(entrants, np.mean(ranks, axis=0).tolist(), strict=True))

    rows: list[Row] = []
    tied: list[Entrant] = []
    for entrant in sorted(entrants, key=lambda entrant: (mean_ranks[entrant], entrant.name)):
        if any(_told_apart(entrant, other, shared) for other in tied):
            tied = []
        rank = len(rows) - len(tied) + 1
        rows.append(Row(rank, entrant.name, mean_ranks[entrant], scores[entrant]))
        tied.append(entrant)
    return Board(kind, list(shared), rows)


def _ranks(scores: Sequence[Score], metric: Metric) -> list[float]:
    # Rounded, since equal shares can differ in the last digit by the order of summing.
    values = np.array([score.value for score in scores]).round(12)
    return [float(rank) for rank in midranks(-values if metric.higher_is_better else values)]


def _told_apart(one: Entrant, other: Entrant, headlines: Mapping[str, Metric]) -> bool:
    """Make the test of `kprobe compare`: does any headline metric differ significantly?"""
    p_values = [
        paired_difference(metric.reducer, one.tables[task], other.tables[task]).p
        for task, metric in headlines.items()
    ]
    return any(p <= ALPHA for p in holm(p_values))


def _notes(field: Field, boards: Sequence[Board]) -> Iterator[str]:
    if unranked := [task for task in field.tasks if task not in field.headlines]:
        yield f"Not ranked, for want of a headline metric: {', '.join(unranked)}."
    for board in boards:
        if left_out := [task for task in field.headlines if task not in board.ranked_on]:
            yield (
                f"Left out of the {board.kind} models' ranks, since not all of them have a value: "
                f"{', '.join(left_out)}."
            )
    for entrant in field.entrants:
        yield from data_notes(entrant.run, field.tasks)
        for task in entrant.tables:
            scored = entrant.scores[task][field.headlines[task].name].items
            if scored < (tested := entrant.run.tasks[task].tested):
                yield f"{entrant.name} was scored on {scored:,} of {tested:,} items of {task}."
