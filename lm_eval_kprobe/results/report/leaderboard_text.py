"""Writes the leaderboard as CSV, as Markdown, or as a section of a model card."""

import math
from collections.abc import Iterator

import yaml

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.rows import as_csv
from lm_eval_kprobe.results.names import about_family
from lm_eval_kprobe.results.reference import PUBLISHED_CAVEAT
from lm_eval_kprobe.results.report.board import Board, BoardRow, Leaderboard, ReferenceRow
from lm_eval_kprobe.results.report.entries import Score
from lm_eval_kprobe.results.text import Block, Grid, markdown, number, printable

# Scripts count on these columns of the CSV, so they are there whatever the suite.
_FIXED_FAMILY_COLUMNS = ("facts", "commonsense", "robustness", "editing")


def as_csv_table(leaderboard: Leaderboard) -> str:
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
    """Yield the CSV columns NAME.PART of a score. They are empty where it is undefined."""
    for part in parts:
        value: float = getattr(score, part) if score else math.nan
        yield f"{name}.{part}", None if math.isnan(value) else round(value, 6)


def as_markdown(leaderboard: Leaderboard) -> str:
    """Write each board's tables and findings, then the notes, and how it all was measured."""
    blocks: list[Block] = []
    for board in leaderboard.boards:
        blocks += [f"{board.title}:", _ranks_table(board), _task_table(board, leaderboard)]
        blocks += _findings(board)
    blocks += [f"{task}: {how}" for task, how in leaderboard.grading.items()]
    blocks.append(
        "Skill is 0 for guessing and 1 for perfect. In parentheses: 95% intervals. Models share a "
        "rank if their overall scores have no clear gap."
    )
    return _with_closing(blocks, leaderboard)


def _with_closing(blocks: list[Block], leaderboard: Leaderboard) -> str:
    """Write the blocks as Markdown, then the notes, the runs' commands and the data's licences."""
    parts = [markdown([*blocks, *leaderboard.notes])]
    for run in leaderboard.runs:
        settings = {"date": run.date, "backend": run.backend, "precision": run.dtype}
        known = "".join(f", {name} {value}" for name, value in settings.items() if value)
        said = f"{run.model}: {run.items:,} items, lm-eval-kprobe {run.version}{known}. {run.note}"
        parts.append(markdown([said.strip()]))
        # An indented block is code whatever it holds, where a fence could be closed by it.
        parts += [f"    {printable(command)}" for command in run.commands]
    if rows := [[x.data, x.credit, x.licence, x.commercial_use] for x in leaderboard.licences]:
        parts.append(markdown([Grid(["data", "by", "licence", "commercial use"], rows)]))
    return "\n\n".join(parts) + "\n"


def _ranks_table(board: Board) -> Grid:
    """Build the ranking table of overall and task-family scores, with known reference models."""

    def rank_name_and_score_cells(row: BoardRow | ReferenceRow) -> list[str]:
        families = [_with_interval(row.families.get(family)) for family in board.leaders]
        if isinstance(row, ReferenceRow):
            index = row.index if board.ranked_by == "index" else None
            return ["reference", row.model, _with_interval(index), *families]
        overall = _with_interval(row.overall) if row.overall else f"{row.mean_rank:.2f}"
        return [str(row.rank), row.model, overall, *families]

    headers = ["rank", "model", board.ranked_by.replace("_", " "), *board.leaders]
    return Grid(headers, list(map(rank_name_and_score_cells, board.among_references)))


def _task_table(board: Board, whole: Leaderboard) -> Grid:
    """Tabulate the headline metrics, with a row for each task and a column for each model."""
    rows = [
        [f"{task} ({whole.headlines[task]})", *(_task_cell(row, task) for row in board.listed)]
        for task in board.tasks
    ]
    return Grid(["task", *(row.model for row in board.listed)], rows)


def _task_cell(row: BoardRow, task: str) -> str:
    """Format a model's score on a task, with chance level and right/wrong/declined shares."""
    score = row.scores.get(task)
    parts = [_with_interval(score)]
    if score and not math.isnan(score.chance):
        parts.append(f"chance {score.chance:.3f}")
    parts += [f"{name} {number(s.value)}" for name, s in row.verdicts.get(task, {}).items()]
    return ". ".join([", ".join(parts), *filter(None, [row.form.get(task)])])


def _findings(board: Board) -> Iterator[Block]:
    """Yield text on how the models compare with each other, known models and published scores."""
    for row in board.listed:
        if placed := board.placement(row):
            yield " ".join([f"{row.model}:", placed, *board.strengths(row)])
    for gap in board.gaps:
        yield " ".join(gap.sentences())
    for task in board.published:
        rows = [
            [name, f"{value:.3f}", "measured here" if own else "published"]
            for name, value, own in board.among_published(task)
        ]
        yield f"{task}, beside the values that its data's authors published for all of its items:"
        yield Grid(["model", "value", "origin"], rows)
        yield PUBLISHED_CAVEAT


def _with_interval(score: Score | None) -> str:
    """Write a score as "0.250 (0.195 to 0.314)"."""
    if score is None or math.isnan(score.value):
        return "n/a"
    return f"{score.value:.3f} ({number(score.low)} to {number(score.high)})"


def as_model_card(leaderboard: Leaderboard) -> str:
    """Write `model-index` metadata, and below it a short table with how it was measured."""
    placed = [(board, row) for board in leaderboard.boards for row in board.rows]
    models = list(dict.fromkeys(row.model for _, row in placed))
    if len(models) > 1:
        raise KprobeError(
            f"A model card is for one model, and these are {len(models)}. Name one run."
        )
    results = [result for _, row in placed for result in _card_results(leaderboard, row)]
    index = [{"name": models[0], "results": [_as_metadata(*result) for result in results]}]
    metadata = yaml.safe_dump({"model-index": index}, sort_keys=False, allow_unicode=True)
    rows = [[test, name, _with_interval(s), number(s.chance)] for test, name, s in results]
    blocks: list[Block] = [
        Grid(["test", "metric", "value (95% interval)", "guessing"], rows),
        *filter(None, (board.placement(row) for board, row in placed)),
        *(f"{task}: {w}" for _, row in placed for task, own in row.warnings.items() for w in own),
        *(f"{task}: {how}" for task, how in leaderboard.grading.items()),
    ]
    return f"---\n{metadata}---\n\n## Knowledge\n\n{_with_closing(blocks, leaderboard)}"


def _card_results(leaderboard: Leaderboard, row: BoardRow) -> Iterator[tuple[str, str, Score]]:
    """Yield each row of a model card: the suite or task, the metric's name, and the score.

    A whole suite is shown by its overall and task-family scores, in place of its tasks.
    """
    suite, summed_up = leaderboard.suite, []
    if suite and row.index:
        summed_up = suite.tasks
        yield suite.name, "index", row.index
        for family, score in row.families.items():
            yield suite.name, f"{about_family(family).title.lower()} skill", score
    for task, score in row.scores.items():
        if task not in summed_up and not math.isnan(score.value):
            for shown in row.verdicts[task].values() if task in row.verdicts else [score]:
                yield task, shown.metric, shown


def _as_metadata(test: str, name: str, score: Score) -> dict[str, object]:
    """Write one score as an entry of the Hub's `model-index`."""
    return {
        "task": {"type": "knowledge-probing", "name": "Knowledge probing"},
        "dataset": {"type": test, "name": test},
        "metrics": [{"type": name.replace(" ", "_"), "name": name, "value": round(score.value, 4)}],
    }
