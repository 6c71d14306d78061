"""The leaderboard: a board for each way of asking, with the index, the families and the tasks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.ordering import grouped
from lm_eval_kprobe.results.notes import data_notes
from lm_eval_kprobe.results.report import ranking
from lm_eval_kprobe.results.report.entrants import Entrant, Field, League, Score
from lm_eval_kprobe.results.report.names import board_title
from lm_eval_kprobe.stats.index import (
    FAMILIES,
    INDEX,
    Weights,
    evenly,
    mean_interval,
    mean_skill,
    shows_skill,
)
from lm_eval_kprobe.stats.metrics import SKILL, Metric


@dataclass(frozen=True)
class Row:
    rank: int
    model: str
    mean_rank: float
    scores: dict[str, Score]
    """The headline metric of each task that the run has."""
    overall: Score | None
    """The index or the mean skill, whichever the board is ranked by."""
    above_chance: bool | None
    index: Score | None
    families: dict[str, Score]
    skills: dict[str, Score]
    warnings: dict[str, list[str]]
    parameters: int | None


@dataclass(frozen=True)
class Board:
    kind: str
    chat: bool
    ranked_by: Literal["index", "mean_skill", "mean_rank"]
    ranked_on: list[str]
    """The tasks in which all of these models have a value."""
    overall_on: list[str]
    """Those of them that are in `overall`."""
    rows: list[Row]
    leaders: dict[str, list[str]]
    """By family, the best model and those that it does not beat. Empty if it is at chance."""

    @property
    def title(self) -> str:
        return board_title(self.kind, self.chat)

    @property
    def families(self) -> list[str]:
        return [family for family in FAMILIES if family in self.leaders]

    @property
    def tasks(self) -> list[str]:
        return sorted({task for row in self.rows for task in row.scores})

    @property
    def sized(self) -> list[Row]:
        """The rows that can be plotted against size, if there are several."""
        rows = [row for row in self.rows if row.parameters and row.overall]
        return rows if rows[1:] else []


@dataclass(frozen=True)
class Leaderboard:
    """The fields, here and above, are those of the JSON output."""

    headlines: dict[str, str]
    """Each task's headline metric."""
    boards: list[Board]
    notes: list[str]


def rank_models(field: Field) -> Leaderboard:
    if not field.headlines:
        raise KprobeError(
            f"Nothing can be ranked, for want of a headline metric in {', '.join(field.tasks)}. "
            "Add a task that has one."
        )
    leagues = grouped(field.entrants, lambda entrant: entrant.league)
    boards = [_board(league, leagues[league], field.headlines) for league in sorted(leagues)]
    headlines = {task: metric.name for task, metric in field.headlines.items()}
    return Leaderboard(headlines, boards, list(dict.fromkeys(_notes(field, boards))))


def _board(league: League, entrants: Sequence[Entrant], headlines: Mapping[str, Metric]) -> Board:
    shared = _shared_tasks(league, entrants, headlines)
    skilled = [task for task in shared if all(task in entrant.skills for entrant in entrants)]
    weights: Weights = {}
    if not skilled:
        ranks = ranking.rank_by_mean_rank(entrants, shared)
    else:
        weights = INDEX if INDEX.keys() <= set(skilled) else evenly(skilled)
        ranks = ranking.rank_by_skill(entrants, weights)
    mean_ranks = ranking.mean_ranks(entrants, shared)
    return Board(
        *league,
        ranked_by="index" if weights is INDEX else "mean_skill" if weights else "mean_rank",
        ranked_on=list(shared),
        overall_on=sorted(weights),
        rows=[_row(e, rank, mean_ranks[e], headlines, weights) for e, rank in ranks.items()],
        leaders={
            family: [entrant.name for entrant in ranking.leaders(whole, parts)]
            for family, parts in FAMILIES.items()
            if (whole := [entrant for entrant in ranks if parts.keys() <= entrant.skills.keys()])
        },
    )


def _shared_tasks(
    league: League, entrants: Sequence[Entrant], headlines: Mapping[str, Metric]
) -> Mapping[str, Metric]:
    shared = headlines
    for entrant in entrants:
        shared = {
            task: metric
            for task, metric in shared.items()
            if task in entrant.tables and not math.isnan(entrant.scores[task][metric.name].value)
        }
        if not shared:
            raise KprobeError(
                f"{board_title(*league)} cannot be ranked: once {entrant.name} is among them, no "
                "task has a headline metric with a value in all of their runs. Leave it out, or "
                "run them on the same tasks and on enough items."
            )
    return shared


def _row(
    entrant: Entrant, rank: int, mean_rank: float, headlines: Mapping[str, Metric], weights: Weights
) -> Row:
    return Row(
        rank,
        entrant.name,
        mean_rank,
        scores={task: entrant.scores[task][headlines[task].name] for task in entrant.tables},
        overall=_mean(entrant, weights),
        above_chance=shows_skill(weights, entrant.skills) if weights else None,
        index=_mean(entrant, INDEX),
        families={name: mean for name, w in FAMILIES.items() if (mean := _mean(entrant, w))},
        skills={task: own[SKILL] for task, own in entrant.scores.items() if SKILL in own},
        warnings=entrant.warnings,
        parameters=entrant.parameters,
    )


def _mean(entrant: Entrant, weights: Weights) -> Score | None:
    if not weights or not weights.keys() <= entrant.skills.keys():
        return None
    mean = mean_skill(weights, entrant.skills)
    return Score(SKILL, mean.value, *mean_interval(mean), mean.items, chance=0.0)


def _notes(field: Field, boards: Sequence[Board]) -> Iterator[str]:
    if unranked := [task for task in field.tasks if task not in field.headlines]:
        yield f"Not ranked, for want of a headline metric: {', '.join(unranked)}."
    for board in boards:
        if left_out := [task for task in board.tasks if task not in board.ranked_on]:
            yield (
                f"{board.title}: left out of the ranks, since not all of them have a value: "
                f"{', '.join(left_out)}."
            )
        unskilled = [task for task in board.ranked_on if task not in board.overall_on]
        if board.ranked_by == "mean_skill" and unskilled:
            yield (
                f"{board.title}: left out of the mean skill, since some of the runs do not tell "
                f"what guessing would score: {', '.join(unskilled)}."
            )
        if at_chance := [row.model for row in board.rows if row.above_chance is False]:
            yield f"Not clearly above chance: {', '.join(at_chance)}."
    for entrant in field.entrants:
        yield from data_notes(entrant.run, field.tasks)
        for task in entrant.tables:
            scored = entrant.scores[task][field.headlines[task].name].items
            if scored < (tested := entrant.records[task].tested):
                yield f"{entrant.name} was scored on {scored:,} of {tested:,} items of {task}."
            if task in entrant.skills and (dealt := entrant.skills[task].estimate.items) < scored:
                yield (
                    f"In {task}, chance and skill count {dealt:,} of {scored:,} items. Each of the "
                    "others is alone in its relation."
                )
