"""What a board shows, in plain sentences, for the page and for Markdown."""

import math
from collections.abc import Callable, Iterator, Sequence

from lm_eval_kprobe.results.names import about_family
from lm_eval_kprobe.results.report.board import Board, BoardRow
from lm_eval_kprobe.results.report.entries import Score
from lm_eval_kprobe.results.report.ranking import Gap

_TASKS_NAMED = 3
_RELATIONS = {1: "clearly above", 0: "level with", -1: "clearly below"}


def placement(board: Board, row: BoardRow) -> str:
    """Place a model between the reference models next to it. Empty if there are none."""
    known = _reference_indexes(board)
    if not (index := row.index) or not known:
        return ""
    above = [model for model in known if known[model].value > index.value]
    neighbours = [*above[-1:], *list(known)[len(above) :][:1]]
    relations = " and ".join(
        f"{_RELATIONS[_clear_sign(index, known[model])]} {model} ({known[model].value:.3f})"
        for model in reversed(neighbours)
    )
    return f"Among the reference models, an index of {index.value:.3f} is {relations}."


def strengths(board: Board, row: BoardRow) -> Iterator[str]:
    """Say in which families a model is best and worst, alone and beside a reference model."""
    if not row.above_chance or len(row.families) < 2:
        return
    worst, *_, best = sorted(row.families, key=lambda family: row.families[family].value)
    if _clear_sign(row.families[best], row.families[worst]):
        yield (
            f"Its highest skill is in {_families([best])} ({row.families[best].value:.2f}), and "
            f"its lowest in {_families([worst])} ({row.families[worst].value:.2f})."
        )
    if (index := row.index) and (known := _reference_indexes(board)):
        nearest = min(known, key=lambda model: abs(known[model].value - index.value))
        theirs = next(other.families for other in board.references if other.model == nearest)
        differences = [
            f"clearly {word} at {_families(names)}"
            for sign, word in ((1, "better"), (-1, "worse"))
            if (names := [f for f in theirs if _clear_sign(row.families[f], theirs[f]) == sign])
        ]
        found = ", and ".join(differences) or "level in every family"
        yield f"Beside {nearest}, the nearest reference model, it is {found}."


def gap_sentences(gap: Gap, title_of: Callable[[str], str] = str) -> Iterator[str]:
    """Say whether a gap is real, and name the tasks that the overall score hides."""
    if gap.is_real:
        yield f"{gap.ahead} is ahead of {gap.behind}, and the gap is real."
    else:
        yield f"{gap.ahead} and {gap.behind} have no clear gap overall."
    for better in [gap.behind] if gap.is_real else [gap.ahead, gap.behind]:
        if won := [task for task in gap.tasks if task.better == better]:
            named = [f"{title_of(t.task)}, by {t.by:.3f} in {t.metric}" for t in won[:_TASKS_NAMED]]
            more = f"; and {len(won) - _TASKS_NAMED} more" if won[_TASKS_NAMED:] else ""
            worse = gap.behind if better == gap.ahead else gap.ahead
            yield f"{worse} is significantly worse than {better} in {'; '.join(named)}{more}."


def _reference_indexes(board: Board) -> dict[str, Score]:
    return {known.model: known.index for known in board.references if known.index}


def _clear_sign(one: Score, other: Score) -> int:
    """Return 1 if the first score is clearly the higher, -1 if it is the lower, and else 0."""
    margin = math.hypot(one.high - one.low, other.high - other.low) / 2
    return (one.value - other.value > margin) - (other.value - one.value > margin)


def _families(names: Sequence[str]) -> str:
    """Join the families' titles with "and", for use in a sentence."""
    return " and ".join(about_family(name).title for name in names)
