"""Builds the leaderboard: a board for each way of asking, and notes on what it leaves out."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from more_itertools import map_reduce

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.results.names import about_board, graded_by
from lm_eval_kprobe.results.notes import data_notes
from lm_eval_kprobe.results.reference import ReferenceModel, published_scores, reference_models
from lm_eval_kprobe.results.report.board import Board, BoardRow, Leaderboard, ReferenceRow
from lm_eval_kprobe.results.report.entries import BoardKey, Entry, ReportData, Score
from lm_eval_kprobe.results.report.provenance import licences, provenance
from lm_eval_kprobe.results.report.ranking import ModelOrder, leaders
from lm_eval_kprobe.stats.intervals import value_interval
from lm_eval_kprobe.stats.metrics import SKILL, Estimate, Metric
from lm_eval_kprobe.stats.suite import mean_interval, mean_skill, shows_skill, task_of_member

_VERDICTS = {"acc": "right", "wrong": "wrong", "declined": "declined"}
"""The metrics that divide a task's replies by their verdict."""


def rank_models(data: ReportData) -> Leaderboard:
    """Build the leaderboard, with separate rankings for causal, masked and chat models etc."""
    if not data.headlines:
        raise KprobeError(
            f"Nothing can be ranked, for want of a headline metric in {', '.join(data.tasks)}. "
            "Add a task that has one."
        )
    by_board = map_reduce(data.entries, lambda entry: entry.board_key)
    boards = [_board(key, by_board[key], data) for key in sorted(by_board)]
    headlines = {task: metric.name for task, metric in data.headlines.items()}
    notes = list(dict.fromkeys(_notes(data, boards)))
    runs = list(map(provenance, data.entries))
    grading = {t: how for e in data.entries for t, r in e.records.items() if (how := graded_by(r))}
    return Leaderboard(headlines, boards, notes, data.suite, grading, runs, licences(data.entries))


def _board(board_key: BoardKey, entries: Sequence[Entry], data: ReportData) -> Board:
    """Build one ranking of models: by the suite's overall score, or else by their shared tasks."""
    shared = _shared_tasks(board_key, entries, data.headlines)
    skilled = [task for task in shared if all(task in entry.skills for entry in entries)]
    weights: Mapping[str, float] = {task: 1 / len(skilled) for task in skilled}
    index, families = (data.suite.index, data.suite.families) if data.suite else ({}, {})
    summaries = {e: data.suite.summary(e.skills) if data.suite else {} for e in entries}
    if all("index" in summary for summary in summaries.values()):
        weights = index
    ranking = ModelOrder(entries, shared, weights)
    ranks, steps = ranking.ranks(), _steps(entries)
    listed = sorted(ranks, key=lambda entry: steps.get(entry, 0))

    def board_row_of_model(entry: Entry) -> BoardRow:
        means = {name: _skill_score(mean) for name, mean in summaries[entry].items()}
        return BoardRow(
            ranks[entry],
            entry.name,
            ranking.mean_ranks[entry],
            scores=entry.headlines,
            overall=_skill_score(mean_skill(weights, entry.skills)) if weights else None,
            above_chance=shows_skill(weights, entry.skills) if weights else None,
            index=means.get("index"),
            families={family: means[family] for family in families if family in means},
            skills={task: own[SKILL] for task, own in entry.scores.items() if SKILL in own},
            warnings=entry.warnings,
            parameters=entry.parameters,
            step=steps.get(entry),
            form=entry.form,
            verdicts=_verdicts(entry),
        )

    best = {
        family: [entry.name for entry in leaders(whole, parts)]
        for family, parts in families.items()
        if (whole := [entry for entry in ranks if family in summaries[entry]])
    }
    return Board(
        *board_key,
        ranked_by="index" if weights is index else "mean_skill" if weights else "mean_rank",
        ranked_on=list(shared),
        overall_on=sorted(set(map(task_of_member, weights))),
        rows=list(map(board_row_of_model, ranks)),
        leaders=best,
        gaps=[ranking.gap(*pair) for pair in pairwise(listed)],
        # A board shows families if it has any, so a reference model then needs one too.
        references=[known for known in _references(entries, data) if known.families or not best],
        published={
            task: values
            for entry in entries
            for task, record in entry.records.items()
            if not data.is_cut(entry, task) and (values := published_scores(task, record))
        },
    )


def _verdicts(entry: Entry) -> dict[str, dict[str, Score]]:
    """Return the shares of right, wrong and declined replies for each generation task."""
    return {
        task: {verdict: entry.scores[task][metric] for metric, verdict in _VERDICTS.items()}
        for task, score in entry.headlines.items()
        if score.metric in _VERDICTS and _VERDICTS.keys() <= entry.scores[task].keys()
    }


def _steps(entries: Sequence[Entry]) -> dict[Entry, int]:
    """Return each entry's step if all are checkpoints of one training, and else nothing."""
    places = {entry: place for entry in entries if (place := entry.training)}
    if len(places) < len(entries) or len({place.run for place in places.values()}) > 1:
        return {}
    return {entry: place.step for entry, place in places.items()}


def _references(entries: Sequence[Entry], data: ReportData) -> list[ReferenceRow]:
    """Return rows for the known models that were run on the same tasks and items, best first."""

    def reference_row(known: ReferenceModel) -> ReferenceRow:
        scores = {}
        for task, metrics in known.tasks.items():
            found = metrics[name := data.headlines[task].name]
            scores[task] = Score(name, found.value, *value_interval(found), found.items, math.nan)
        families = {family: _skill_score(mean) for family, mean in known.families.items()}
        index = _skill_score(known.index) if known.index else None
        return ReferenceRow(known.name, known.parameters, index, families, scores)

    def overall_score(row: ReferenceRow) -> float:
        return row.index.value if row.index else sum(s.value for s in row.scores.values())

    whole = {
        task: record
        for entry in entries
        for task, record in entry.records.items()
        if record.suite == data.suite and not data.is_cut(entry, task)
    }
    return sorted(map(reference_row, reference_models(whole)), key=overall_score, reverse=True)


def _shared_tasks(
    board_key: BoardKey, entries: Sequence[Entry], headlines: Mapping[str, Metric]
) -> Mapping[str, Metric]:
    """Return the headline metric of each task in which all the entries have a value."""
    shared = headlines
    for entry in entries:
        valued = [task for task, score in entry.headlines.items() if not math.isnan(score.value)]
        shared = {task: metric for task, metric in shared.items() if task in valued}
        if not shared:
            raise KprobeError(
                f"{about_board(*board_key).title} cannot be ranked: once {entry.name} is among "
                "them, no task has a headline metric with a value in all of their runs. Leave it "
                "out, or run them on the same tasks and on enough items."
            )
    return shared


def _skill_score(mean: Estimate) -> Score:
    """Wrap a mean of chance-corrected scores as a `Score`, with its 95% interval."""
    return Score(SKILL, mean.value, *mean_interval(mean), mean.items, chance=0.0)


def _notes(data: ReportData, boards: Sequence[Board]) -> Iterator[str]:
    """Yield footnotes on tasks left out of the ranking, and on runs that had different items."""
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
        if cut := [task for task in entry.records if data.is_cut(entry, task)]:
            yield (
                f"{entry.name} was tested on more items than other runs, and is ranked on the "
                f"items that all of them share: {', '.join(cut)}."
            )
        for suite in (record.suite for record in entry.records.values()):
            if suite and data.suite and suite.name != data.suite.name:
                yield f"For the index of the suite {suite.name}, add --tasks {suite.name}."
            elif suite and data.suite and suite.index != data.suite.index:
                yield (
                    f"{entry.name} was run with another definition of the suite {suite.name}. "
                    "Its index and families here follow the definition of the other runs."
                )
        for task, score in entry.headlines.items():
            if (scored := score.items) < (tested := data.items[task]):
                yield f"{entry.name} was scored on {scored:,} of {tested:,} items of {task}."
            if task in entry.skills and (counted := entry.skills[task].estimate.items) < scored:
                yield (
                    f"In {task}, chance and skill count {counted:,} of {scored:,} items. Each of "
                    "the others is alone in its relation."
                )
