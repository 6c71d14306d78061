"""The items that models got wrong, as many as fit into a page of bounded size."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from jinja2.utils import htmlsafe_json_dumps

from lm_eval_kprobe.data.ordering import interleave_groups
from lm_eval_kprobe.results.compare.explanation import credit
from lm_eval_kprobe.results.names import answer_of, is_edit, is_fit_to_print
from lm_eval_kprobe.results.report.entries import Entry
from lm_eval_kprobe.stats.metrics import Metric, Outcome, applies_to

COMPACT_JSON: dict[str, Any] = {"separators": (",", ":"), "ensure_ascii": False}

_BYTES_IN_PAGE = 7_000_000


class _Error(NamedTuple):
    """A wrong answer, or a remark on what else went wrong."""

    answer: str = ""
    remark: str = ""


@dataclass(frozen=True, slots=True)
class _Missed:
    """An item that at least one model got wrong."""

    id: str
    group: str
    question: str
    gold: str
    errors: dict[_Error, list[str]] = field(default_factory=dict)
    """Each error, and the models that made it."""

    @property
    def is_fit_to_print(self) -> bool:
        """Whether neither the item nor a wrong answer holds an offensive or sensitive word."""
        return is_fit_to_print(self.question, self.gold, *(error.answer for error in self.errors))

    def as_row(self, numbers: Mapping[str, int]) -> list[object]:
        """Return [relation, question, true answer, errors], as JSON for the HTML report."""
        errors = [[*error, [numbers[m] for m in models]] for error, models in self.errors.items()]
        return [self.group, self.question, self.gold, errors]


class Mistakes:
    """Collects the wrong answers while the runs are read."""

    def __init__(self) -> None:
        self._missed: defaultdict[str, dict[str, _Missed]] = defaultdict(dict)

    def __len__(self) -> int:
        """Count the items that any model got wrong."""
        return sum(map(len, self._missed.values()))

    def add(self, entry: Entry, task: str, metric: Metric, outcomes: Sequence[Outcome]) -> None:
        """Record one model's errors in one task."""
        missed = self._missed[task]
        for o in outcomes:
            for error in _errors(metric, o) if applies_to(metric, o) else ():
                item = missed.setdefault(o.id, _Missed(o.id, o.group, o.question, answer_of(o)))
                item.errors.setdefault(error, []).append(entry.name)

    def rows(
        self, models: Sequence[str], room: int = _BYTES_IN_PAGE
    ) -> dict[str, list[list[object]]]:
        """Return each task's wrongly answered items as JSON rows, within `room` bytes in all.

        Tasks get equal room, and what a small one leaves goes to the larger ones. A task that does
        not fit keeps a fair mix of its relations.
        """
        numbers = {name: number for number, name in enumerate(models)}
        kept = {}
        for done, task in enumerate(sorted(self._missed, key=lambda t: len(self._missed[t]))):
            share = room // (len(self._missed) - done)
            items = interleave_groups(self._missed[task].values())
            items.sort(key=lambda item: not item.is_fit_to_print)
            rows = [item.as_row(numbers) for item in items]
            sizes = list(takewhile(share.__ge__, accumulate(map(_bytes_in_page, rows))))
            kept[task] = rows[: len(sizes)]
            room -= max(sizes, default=0)
        return kept


def _errors(metric: Metric, outcome: Outcome) -> Iterator[_Error]:
    """Yield all that a model did wrong on one item."""
    values = outcome.values
    if is_edit(outcome):  # Its headline metric does not tell which of its questions failed.
        is_right = values.get("es", values.get("ps", 1)) == 1
    else:
        is_perfect = credit(metric, outcome) == (1 if metric.best is None else metric.best)
        is_also_true = values.get("acc_filtered") == 1 or outcome.prediction in outcome.golds
        is_right = is_perfect or is_also_true or outcome.prediction == outcome.gold
    if values.get("declined") == 1:
        yield _Error(remark="declined to answer")
    elif not is_right and outcome.prediction is None:
        yield _Error(remark="a tie" if outcome.counts.get("tied") else "no answer")
    elif not is_right:
        yield _Error(outcome.prediction or "")
    elif values.get("acc_all") == 0:
        yield _Error(remark="wrong under some of the wordings")
    if is_edit(outcome) and "es" in values and values.get("ps", 1) < 1:
        yield _Error(remark="misses the new fact when the question is reworded")
    if values.get("ns", 1) < 1:
        yield _Error(remark="gets neighbouring facts wrong")


def _bytes_in_page(row: object) -> int:
    """Return how many bytes a row takes in the page's JSON."""
    return len(htmlsafe_json_dumps(row, **COMPACT_JSON).encode()) + len(",")
