"""What a leaderboard holds and says. The fields of these classes are those of the JSON output."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from lm_eval_kprobe.results.names import about_board, about_family
from lm_eval_kprobe.results.report.entries import Score
from lm_eval_kprobe.results.report.provenance import Licence, Provenance
from lm_eval_kprobe.results.report.ranking import ModelGap
from lm_eval_kprobe.stats.suite import Suite

_COMPARISONS = {1: "clearly above", 0: "level with", -1: "clearly below"}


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
    step: int | None
    """Set if all the board's models are checkpoints of one training."""
    verdicts: dict[str, dict[str, Score]]
    """By task that is answered in words, the shares of right, wrong and declined replies."""
    form: dict[str, str]
    """By task, a warning that the score is low because of the replies' form."""


@dataclass(frozen=True)
class ReferenceRow:
    """A known model's results, as far as it was asked the same items as a board's models."""

    model: str
    parameters: int | None
    index: Score | None
    families: dict[str, Score]
    scores: dict[str, Score]
    """The headline metric of each task."""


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
    gaps: list[ModelGap]
    """Between the neighbours of `listed`."""
    references: list[ReferenceRow]
    published: dict[str, dict[str, float]]
    """By task, other models' values in its headline metric, as its authors published them."""

    @property
    def listed(self) -> list[BoardRow]:
        """The rows as people read them: checkpoints by step, and other models by rank."""
        return sorted(self.rows, key=lambda row: row.step or 0)

    @property
    def among_references(self) -> list[BoardRow | ReferenceRow]:
        """The board's rows, with rows of known reference models merged in by overall score."""
        rows: list[BoardRow | ReferenceRow] = []
        waiting = list(self.references)
        for row in self.listed:
            level = row.index.value if row.index and row.step is None else math.inf
            while waiting and (index := waiting[0].index) and index.value > level:
                rows.append(waiting.pop(0))
            rows.append(row)
        return rows + waiting

    def among_published(self, task: str) -> list[tuple[str, float, Score | None]]:
        """Merge our models' scores on a task with its published leaderboard's, best first."""
        own = [(row.model, s.value, s) for row in self.rows if (s := row.scores.get(task))]
        others = [(name, value, None) for name, value in self.published[task].items()]
        return sorted([*own, *others], key=lambda entry: -entry[1])

    @property
    def title(self) -> str:
        return about_board(self.kind, self.chat).title

    @property
    def tasks(self) -> list[str]:
        """The tasks that any of the models has a headline metric in."""
        return sorted({task for row in self.rows for task in row.scores})

    @property
    def graded_tasks(self) -> list[str]:
        """The tasks whose replies are right, wrong or declined."""
        return sorted({task for row in self.rows for task in row.verdicts})

    def having(self, family: str) -> list[str]:
        """Return the names of the models that have a score in a task family, such as "facts"."""
        return [row.model for row in self.rows if family in row.families]

    @property
    def sized(self) -> list[BoardRow]:
        """The rows for the plot of score against size. Empty unless at least two have both."""
        rows = [row for row in self.rows if row.parameters and row.overall]
        return rows if rows[1:] else []

    def placement(self, row: BoardRow) -> str:
        """Place a model between the reference models next to it. Empty if there are none."""
        known = self._reference_indexes()
        if not (index := row.index) or not known:
            return ""
        above = [model for model in known if known[model].value > index.value]
        neighbours = [*above[-1:], *list(known)[len(above) :][:1]]
        relations = " and ".join(
            f"{_COMPARISONS[_clear_sign(index, known[model])]} {model} ({known[model].value:.3f})"
            for model in reversed(neighbours)
        )
        return f"Among the reference models, an index of {index.value:.3f} is {relations}."

    def strengths(self, row: BoardRow) -> Iterator[str]:
        """Yield sentences on a model's best and worst task family, also beside a known model."""
        if not row.above_chance or len(own := row.families) < 2:
            return
        worst, *_, best = sorted(own, key=lambda family: own[family].value)
        if _clear_sign(own[best], own[worst]):
            yield (
                f"Its highest skill is in {_families([best])} ({own[best].value:.2f}), and its "
                f"lowest in {_families([worst])} ({own[worst].value:.2f})."
            )
        if (index := row.index) and (known := self._reference_indexes()):
            nearest = min(known, key=lambda model: abs(known[model].value - index.value))
            theirs = next(other.families for other in self.references if other.model == nearest)
            differences = [
                f"clearly {word} at {_families(names)}"
                for sign, word in ((1, "better"), (-1, "worse"))
                if (names := [f for f in theirs if _clear_sign(own[f], theirs[f]) == sign])
            ]
            found = ", and ".join(differences) or "level in every family"
            yield f"Beside {nearest}, the nearest reference model, it is {found}."

    def _reference_indexes(self) -> dict[str, Score]:
        """Return each known reference model's overall score, by its name, the best first."""
        return {known.model: known.index for known in self.references if known.index}


@dataclass(frozen=True)
class Leaderboard:
    """All boards, with the notes on them and how their runs were made."""

    headlines: dict[str, str]
    """Each task's headline metric."""
    boards: list[Board]
    notes: list[str]
    suite: Suite | None
    grading: dict[str, str]
    """By task that is answered in words, who judged the replies, as a sentence."""
    runs: list[Provenance]
    licences: list[Licence]


def _clear_sign(one: Score, other: Score) -> int:
    """Return 1 if the first score is clearly the higher, -1 if it is the lower, and else 0."""
    margin = math.hypot(one.high - one.low, other.high - other.low) / 2
    return (one.value - other.value > margin) - (other.value - one.value > margin)


def _families(names: Sequence[str]) -> str:
    """Join the display names of task families, such as Facts and Editing, with "and"."""
    return " and ".join(about_family(name).title for name in names)
