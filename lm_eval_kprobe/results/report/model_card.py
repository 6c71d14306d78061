"""One model's results as a section of its model card, with the metadata that the Hub reads."""

import math
from collections.abc import Iterator

import yaml

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.results.names import about_family
from lm_eval_kprobe.results.report.board import BoardRow, Leaderboard
from lm_eval_kprobe.results.report.entries import Score
from lm_eval_kprobe.results.report.findings import placement
from lm_eval_kprobe.results.report.leaderboard_text import how_measured, with_interval
from lm_eval_kprobe.results.text import Block, Grid, markdown, number


def model_card(leaderboard: Leaderboard) -> str:
    """Write `model-index` metadata, and below it a short table with how it was measured."""
    placed = [(board, row) for board in leaderboard.boards for row in board.rows]
    models = list(dict.fromkeys(row.model for _, row in placed))
    if len(models) > 1:
        raise KprobeError(
            f"A model card is for one model, and these are {len(models)}. Name one run."
        )
    results = [result for _, row in placed for result in _results(leaderboard, row)]
    index = [{"name": models[0], "results": [_as_metadata(*result) for result in results]}]
    metadata = yaml.safe_dump({"model-index": index}, sort_keys=False, allow_unicode=True)
    rows = [[test, name, with_interval(s), number(s.chance)] for test, name, s in results]
    blocks: list[Block] = [
        Grid(["test", "metric", "value (95% interval)", "guessing"], rows),
        *filter(None, (placement(board, row) for board, row in placed)),
        *(f"{task}: {w}" for _, row in placed for task, own in row.warnings.items() for w in own),
        *(f"{task}: {how}" for task, how in leaderboard.grading.items()),
        *leaderboard.notes,
    ]
    return (
        f"---\n{metadata}---\n\n## Knowledge\n\n{markdown(blocks)}\n\n{how_measured(leaderboard)}\n"
    )


def _results(leaderboard: Leaderboard, row: BoardRow) -> Iterator[tuple[str, str, Score]]:
    """Yield the test, the metric's name and the score. An index stands in for its suite's tasks."""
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
