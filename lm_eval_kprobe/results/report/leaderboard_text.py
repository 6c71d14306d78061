"""The leaderboard for a spreadsheet and for Markdown."""

import math
from collections.abc import Iterator

from lm_eval_kprobe.data.rows import as_csv
from lm_eval_kprobe.results.report.entries import Score
from lm_eval_kprobe.results.report.leaderboard import Board, BoardRow, Leaderboard
from lm_eval_kprobe.results.text import Block, Grid, markdown, number

# Scripts count on these columns of the CSV, so they are there whatever the suite.
_FIXED_FAMILY_COLUMNS = ("facts", "commonsense", "robustness", "editing")


def leaderboard_csv(leaderboard: Leaderboard) -> str:
    """Write a row per model. Scripts may count columns, so new ones go to the end."""
    rows = [dict(_csv_cells(leaderboard, b, row)) for b in leaderboard.boards for row in b.rows]
    return as_csv([list(rows[0]), *(list(row.values()) for row in rows)])


def _csv_cells(whole: Leaderboard, board: Board, row: BoardRow) -> Iterator[tuple[str, object]]:
    """Yield the name and the value of each column in one model's row."""
    headlines = whole.headlines
    yield from {"kind": board.kind, "rank": row.rank, "model": row.model}.items()
    yield "mean_rank", round(row.mean_rank, 6)
    for task, metric in headlines.items():
        yield from _score_cells(f"{task}.{metric}", row.scores.get(task))
    yield from {"chat": board.chat, "parameters": row.parameters}.items()
    yield from {"ranked_by": board.ranked_by, "above_chance": row.above_chance}.items()
    yield from _score_cells("overall", row.overall)
    yield from _score_cells("index", row.index)
    for family in _FIXED_FAMILY_COLUMNS:
        yield from _score_cells(family, row.families.get(family))
    for task, metric in headlines.items():
        yield from _score_cells(f"{task}.{metric}", row.scores.get(task), ("chance",))
        yield from _score_cells(f"{task}.skill", row.skills.get(task))
    for family in whole.suite.families if whole.suite else ():
        if family not in _FIXED_FAMILY_COLUMNS:
            yield from _score_cells(f"family.{family}", row.families.get(family))


def _score_cells(
    name: str, score: Score | None, parts: tuple[str, ...] = ("value", "low", "high")
) -> Iterator[tuple[str, float | None]]:
    for part in parts:
        value: float = getattr(score, part) if score else math.nan
        yield f"{name}.{part}", None if math.isnan(value) else round(value, 6)


def leaderboard_markdown(leaderboard: Leaderboard) -> str:
    """Write two tables for each board, its ranks and its tasks, and then the notes."""
    blocks: list[Block] = []
    for board in leaderboard.boards:
        blocks += [f"{board.title}:", _ranks_table(board), _task_table(board, leaderboard)]
    blocks.append(
        "Skill is 0 for guessing and 1 for perfect. In parentheses: 95% intervals. Models with one "
        "rank cannot be told apart."
    )
    return markdown([*blocks, *leaderboard.notes]) + "\n"


def _ranks_table(board: Board) -> Grid:
    rows = [
        [
            str(row.rank),
            row.model,
            _with_interval(row.overall) if row.overall else f"{row.mean_rank:.2f}",
            *(_with_interval(row.families.get(family)) for family in board.leaders),
        ]
        for row in board.rows
    ]
    return Grid(["rank", "model", board.ranked_by.replace("_", " "), *board.leaders], rows)


def _task_table(board: Board, whole: Leaderboard) -> Grid:
    headlines = whole.headlines
    rows = [
        [f"{task} ({headlines[task]})", *(_with_chance(row.scores.get(task)) for row in board.rows)]
        for task in board.tasks
    ]
    return Grid(["task", *(row.model for row in board.rows)], rows)


def _with_interval(score: Score | None) -> str:
    if score is None or math.isnan(score.value):
        return "n/a"
    return f"{score.value:.3f} ({number(score.low)} to {number(score.high)})"


def _with_chance(score: Score | None) -> str:
    chance = f", chance {score.chance:.3f}" if score and not math.isnan(score.chance) else ""
    return _with_interval(score) + chance
