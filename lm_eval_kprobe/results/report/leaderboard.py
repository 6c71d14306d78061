"""The leaderboard: a board for each way of asking, with the index, the families and the tasks."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from statistics import fmean
from typing import Literal

import numpy as np
from more_itertools import map_reduce

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.results.names import about_board
from lm_eval_kprobe.results.notes import data_notes
from lm_eval_kprobe.results.report.entries import BoardKey, Entry, ReportData, Score
from lm_eval_kprobe.stats.metrics import SKILL, Metric
from lm_eval_kprobe.stats.paired import midranks, paired_difference
from lm_eval_kprobe.stats.significance import ALPHA, holm
from lm_eval_kprobe.stats.suite import (
    Suite,
    TaskWeights,
    evenly,
    mean_interval,
    mean_skill,
    paired_p,
    shows_skill,
    task_of_member,
)

_FAR_LESS_LIKELY = 2.0
"""In nats per token. An untrained model is 5 to 10 below a trained one."""


@dataclass(frozen=True)
class BoardRow:
    """One model's results on a board."""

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
    """The ranking of the models that were asked in the same way."""

    kind: str
    chat: bool
    ranked_by: Literal["index", "mean_skill", "mean_rank"]
    ranked_on: list[str]
    """The tasks in which all of these models have a value."""
    overall_on: list[str]
    """Those of them that are in `overall`."""
    rows: list[BoardRow]
    leaders: dict[str, list[str]]
    """By family, the best model and those that it does not beat. Empty if it is at chance."""

    @property
    def title(self) -> str:
        return about_board(self.kind, self.chat).title

    @property
    def tasks(self) -> list[str]:
        return sorted({task for row in self.rows for task in row.scores})

    def having(self, family: str) -> list[str]:
        """Return the models that have a score in a family."""
        return [row.model for row in self.rows if family in row.families]

    @property
    def sized(self) -> list[BoardRow]:
        """The rows that can be plotted against size, if there are several."""
        rows = [row for row in self.rows if row.parameters and row.overall]
        return rows if rows[1:] else []


@dataclass(frozen=True)
class Leaderboard:
    """All boards. The fields, here and in the classes above, are those of the JSON output."""

    headlines: dict[str, str]
    """Each task's headline metric."""
    boards: list[Board]
    notes: list[str]
    suite: Suite | None


def rank_models(data: ReportData) -> Leaderboard:
    """Rank the models, on a separate board for each way in which they were asked."""
    if not data.headlines:
        raise KprobeError(
            f"Nothing can be ranked, for want of a headline metric in {', '.join(data.tasks)}. "
            "Add a task that has one."
        )
    by_board = map_reduce(data.entries, lambda entry: entry.board_key)
    boards = [_board(key, by_board[key], data) for key in sorted(by_board)]
    headlines = {task: metric.name for task, metric in data.headlines.items()}
    return Leaderboard(headlines, boards, list(dict.fromkeys(_notes(data, boards))), data.suite)


def _board(board_key: BoardKey, entries: Sequence[Entry], data: ReportData) -> Board:
    shared = _shared_tasks(board_key, entries, data.headlines)
    skilled = [task for task in shared if all(task in entry.skills for entry in entries)]
    weights = evenly(skilled) if skilled else {}
    index, families = (data.suite.index, data.suite.families) if data.suite else ({}, {})
    if all(_mean_score(entry, index) for entry in entries):
        weights = index
    means = _mean_ranks(entries, shared)
    ranks = _rank_by_skill(entries, weights) if weights else _rank_by_mean_rank(means, shared)

    def row(entry: Entry) -> BoardRow:
        return BoardRow(
            ranks[entry],
            entry.name,
            means[entry],
            scores={task: entry.scores[task][data.headlines[task].name] for task in entry.tables},
            overall=_mean_score(entry, weights),
            above_chance=shows_skill(weights, entry.skills) if weights else None,
            index=_mean_score(entry, index),
            families={name: s for name, own in families.items() if (s := _mean_score(entry, own))},
            skills={task: own[SKILL] for task, own in entry.scores.items() if SKILL in own},
            warnings=entry.warnings,
            parameters=entry.parameters,
        )

    return Board(
        *board_key,
        ranked_by="index" if weights is index else "mean_skill" if weights else "mean_rank",
        ranked_on=list(shared),
        overall_on=sorted(set(map(task_of_member, weights))),
        rows=list(map(row, ranks)),
        leaders={
            family: [entry.name for entry in _leaders(whole, parts)]
            for family, parts in families.items()
            if (whole := [entry for entry in ranks if parts.keys() <= entry.skills.keys()])
        },
    )


def _shared_tasks(
    board_key: BoardKey, entries: Sequence[Entry], headlines: Mapping[str, Metric]
) -> Mapping[str, Metric]:
    """Return the headline metric of each task in which all the entries have a value."""
    shared = headlines
    for entry in entries:
        shared = {
            task: metric
            for task, metric in shared.items()
            if task in entry.tables and not math.isnan(entry.scores[task][metric.name].value)
        }
        if not shared:
            raise KprobeError(
                f"{about_board(*board_key).title} cannot be ranked: once {entry.name} is among "
                "them, no task has a headline metric with a value in all of their runs. Leave it "
                "out, or run them on the same tasks and on enough items."
            )
    return shared


def _mean_score(entry: Entry, weights: TaskWeights) -> Score | None:
    """Return the weighted mean of an entry's skills, or None if it lacks one of them."""
    if not weights or not weights.keys() <= entry.skills.keys():
        return None
    mean = mean_skill(weights, entry.skills)
    return Score(SKILL, mean.value, *mean_interval(mean), mean.items, chance=0.0)


def _notes(data: ReportData, boards: Sequence[Board]) -> Iterator[str]:
    """Say what the ranks leave out, and which items the scores rest on."""
    if unranked := [task for task in data.tasks if task not in data.headlines]:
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
    for entry in data.entries:
        yield from data_notes(entry.run, data.tasks)
        for suite in (record.suite for record in entry.records.values()):
            if suite and data.suite and suite.name != data.suite.name:
                yield f"For the index of the suite {suite.name}, add --tasks {suite.name}."
            elif suite and data.suite and suite.index != data.suite.index:
                yield (
                    f"{entry.name} was run with another definition of the suite {suite.name}. "
                    "Its index and families here follow the definition of the other runs."
                )
        for task in entry.tables:
            scored = entry.scores[task][data.headlines[task].name].items
            if scored < (tested := entry.records[task].tested):
                yield f"{entry.name} was scored on {scored:,} of {tested:,} items of {task}."
            if task in entry.skills and (dealt := entry.skills[task].estimate.items) < scored:
                yield (
                    f"In {task}, chance and skill count {dealt:,} of {scored:,} items. Each of the "
                    "others is alone in its relation."
                )


class _Standing(IntEnum):
    ABOVE_CHANCE = 0
    AT_CHANCE = 1
    BROKEN = 2


def _rank_by_skill(entries: Sequence[Entry], weights: TaskWeights) -> dict[Entry, int]:
    """Rank by mean skill, in which a model that is not above chance beats nobody."""
    means = {entry: mean_skill(weights, entry.skills).value for entry in entries}
    standings = {entry: _standing(entry, entries, weights) for entry in entries}

    def beats(one: Entry, other: Entry) -> bool:
        if standings[other] is _Standing.BROKEN:
            return standings[one] is not _Standing.BROKEN
        return (
            standings[one] is _Standing.ABOVE_CHANCE
            and means[one] > means[other]
            and paired_p(weights, one.skills, other.skills) <= ALPHA
        )

    return _ranks(sorted(entries, key=lambda e: (standings[e], -means[e], e.name)), beats)


def _standing(entry: Entry, rivals: Sequence[Entry], weights: TaskWeights) -> _Standing:
    """Class a model as above chance, at chance, or broken: far below a rival in `logp`."""
    if shows_skill(weights, entry.skills):
        return _Standing.ABOVE_CHANCE
    is_broken = any(_logp_lead(rival, entry) > _FAR_LESS_LIKELY for rival in rivals)
    return _Standing.BROKEN if is_broken else _Standing.AT_CHANCE


def _logp_lead(one: Entry, other: Entry) -> float:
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


def _mean_ranks(entries: Sequence[Entry], shared: Mapping[str, Metric]) -> dict[Entry, float]:
    """Average each model's ranks in the tasks' headline metrics."""
    ranks = []
    for task, metric in shared.items():
        # Rounded, since equal shares can differ in the last digit by the order of summing.
        values = np.array([e.scores[task][metric.name].value for e in entries]).round(12)
        ranks.append(midranks(-values if metric.higher_is_better else values))
    return dict(zip(entries, np.mean(ranks, axis=0).tolist(), strict=True))


def _rank_by_mean_rank(means: dict[Entry, float], shared: Mapping[str, Metric]) -> dict[Entry, int]:
    """Rank where no task has a skill. Two models differ if any of their headline metrics does."""

    def differ(one: Entry, other: Entry) -> bool:
        p_values = [
            paired_difference(metric.reducer, one.tables[task], other.tables[task]).p
            for task, metric in shared.items()
        ]
        return any(p <= ALPHA for p in holm(p_values))

    return _ranks(sorted(means, key=lambda entry: (means[entry], entry.name)), differ)


def _ranks(in_order: Sequence[Entry], beats: Callable[[Entry, Entry], bool]) -> dict[Entry, int]:
    """Let a model share the rank of the group above it, unless a member of that group beats it."""
    ranks: dict[Entry, int] = {}
    tied: list[Entry] = []
    for entry in in_order:
        if any(beats(other, entry) for other in tied):
            tied = []
        ranks[entry] = len(ranks) - len(tied) + 1
        tied.append(entry)
    return ranks


def _leaders(entries: Sequence[Entry], weights: TaskWeights) -> list[Entry]:
    """Return the best in some tasks and those that it does not beat, or none if it is at chance."""
    best, *others = sorted(entries, key=lambda e: -mean_skill(weights, e.skills).value)
    if not shows_skill(weights, best.skills):
        return []
    return [best, *(e for e in others if paired_p(weights, best.skills, e.skills) > ALPHA)]
