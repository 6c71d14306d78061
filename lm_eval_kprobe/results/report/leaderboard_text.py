"""The leaderboard for a spreadsheet and for Markdown."""

import math

from lm_eval_kprobe.data.grids import as_csv
from lm_eval_kprobe.results.report.entrants import Score
from lm_eval_kprobe.results.report.leaderboard import Leaderboard
from lm_eval_kprobe.results.text import Block, Grid, markdown, number

_PARTS = ("value", "low", "high")


def leaderboard_csv(leaderboard: Leaderboard) -> str:
    """Write a row per model, with three columns per task."""
    headers = ["kind", "rank", "model", "mean_rank"] + [
        f"{task}.{metric}.{part}"
        for task, metric in leaderboard.headlines.items()
        for part in _PARTS
    ]
    rows = [
        [board.kind, row.rank, row.model, round(row.mean_rank, 6)]
        + [_cell(row.scores.get(task), part) for task in leaderboard.headlines for part in _PARTS]
        for board in leaderboard.boards
        for row in board.rows
    ]
    return as_csv([headers, *rows])


def leaderboard_markdown(leaderboard: Leaderboard) -> str:
    headers = ["rank", "model", "mean rank"]
    headers += [f"{task} ({metric})" for task, metric in leaderboard.headlines.items()]
    blocks: list[Block] = []
    for board in leaderboard.boards:
        rows = [
            [str(row.rank), row.model, f"{row.mean_rank:.2f}"]
            + [_with_interval(row.scores.get(task)) for task in leaderboard.headlines]
            for row in board.rows
        ]
        blocks += [f"{board.kind.capitalize()} models:", Grid(headers, rows)]
    blocks.append("In parentheses: 95% intervals. Models with one rank cannot be told apart.")
    return markdown([*blocks, *leaderboard.notes]) + "\n"


def _cell(score: Score | None, part: str) -> float | None:
    value: float = getattr(score, part) if score else math.nan
    return None if math.isnan(value) else round(value, 6)


def _with_interval(score: Score | None) -> str:
    if score is None or math.isnan(score.value):
        return "n/a"
    return f"{score.value:.3f} ({number(score.low)} to {number(score.high)})"
