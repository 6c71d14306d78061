"""The items that models got wrong, as many as fit into a page of bounded size."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import Any

from jinja2.utils import htmlsafe_json_dumps

from lm_eval_kprobe.data.ordering import interleave_groups
from lm_eval_kprobe.results.compare.explanation import credit
from lm_eval_kprobe.results.report.entries import Entry
from lm_eval_kprobe.stats.metrics import Metric, Outcome, applies_to

COMPACT_JSON: dict[str, Any] = {"separators": (",", ":"), "ensure_ascii": False}

_BYTES_IN_PAGE = 7_000_000


@dataclass(frozen=True, slots=True)
class _Missed:
    id: str
    group: str
    question: str
    gold: str
    answers: dict[str | None, list[str]] = field(default_factory=dict)
    """Each wrong answer, and who gave it."""

    def as_row(self, numbers: Mapping[str, int]) -> list[object]:
        answers = [[text, [numbers[m] for m in given]] for text, given in self.answers.items()]
        return [self.group, self.question, self.gold, answers]


class Mistakes:
    """Collects the wrong answers while the runs are read."""

    def __init__(self) -> None:
        self._missed: defaultdict[str, dict[str, _Missed]] = defaultdict(dict)

    def __len__(self) -> int:
        """Count the items that any model got wrong."""
        return sum(map(len, self._missed.values()))

    def add(self, entry: Entry, task: str, metric: Metric, outcomes: Sequence[Outcome]) -> None:
        missed = self._missed[task]
        for o in outcomes:
            # Neither test is enough alone: `gold` can list several answers, and an editing case
            # with the right prediction can fall short of full credit on its neighbours.
            if applies_to(metric, o) and o.prediction != o.gold and credit(metric, o) < 1:
                item = missed.setdefault(o.id, _Missed(o.id, o.group, o.question, o.gold))
                item.answers.setdefault(o.prediction, []).append(entry.name)

    def rows(
        self, models: Sequence[str], room: int = _BYTES_IN_PAGE
    ) -> dict[str, list[list[object]]]:
        """Return each task's rows, with models as their places in `models`.

        Tasks get equal room, and what a small one leaves goes to the larger ones. A task that does
        not fit keeps a fair mix of its relations.
        """
        numbers = {name: number for number, name in enumerate(models)}
        kept = {}
        for done, task in enumerate(sorted(self._missed, key=lambda t: len(self._missed[t]))):
            share = room // (len(self._missed) - done)
            rows = [item.as_row(numbers) for item in interleave_groups(self._missed[task].values())]
            sizes = list(takewhile(share.__ge__, accumulate(map(_bytes_in_page, rows))))
            kept[task] = rows[: len(sizes)]
            room -= max(sizes, default=0)
        return kept


def _bytes_in_page(row: object) -> int:
    return len(htmlsafe_json_dumps(row, **COMPACT_JSON).encode()) + len(",")
