"""What a leaderboard holds. The fields of these classes are those of the JSON output."""

import math
from dataclasses import dataclass
from typing import Literal

from lm_eval_kprobe.results.names import about_board
from lm_eval_kprobe.results.report.entries import Score
from lm_eval_kprobe.results.report.provenance import Licence, Provenance
from lm_eval_kprobe.results.report.ranking import Gap
from lm_eval_kprobe.stats.suite import Suite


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
    gaps: list[Gap]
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
        """The rows of `listed`, with each reference model above the first that it outscores."""
        rows: list[BoardRow | ReferenceRow] = []
        waiting = list(self.references)
        for row in self.listed:
            level = row.index.value if row.index and row.step is None else math.inf
            while waiting and (index := waiting[0].index) and index.value > level:
                rows.append(waiting.pop(0))
            rows.append(row)
        return rows + waiting

    def among_published(self, task: str) -> list[tuple[str, float, Score | None]]:
        """Return names and values, best first. Only this board's own models have a Score."""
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
        """Return the models that have a score in a family."""
        return [row.model for row in self.rows if family in row.families]

    @property
    def sized(self) -> list[BoardRow]:
        """The rows that can be plotted against size, if there are several."""
        rows = [row for row in self.rows if row.parameters and row.overall]
        return rows if rows[1:] else []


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
