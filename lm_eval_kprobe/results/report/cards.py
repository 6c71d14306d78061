"""Each task as the page explains it, by family."""

from collections.abc import Sequence
from dataclasses import dataclass

from lm_eval_kprobe.data.ordering import grouped
from lm_eval_kprobe.results.report.entrants import Entrant, Field
from lm_eval_kprobe.results.report.names import About, about_task
from lm_eval_kprobe.stats.index import FAMILIES, INDEX
from lm_eval_kprobe.stats.metrics import Metric

OTHER = "other"


@dataclass(frozen=True)
class Card:
    task: str
    about: About
    headline: Metric | None
    metrics: list[Metric]
    """All that any run has."""
    tested: int
    entrants: list[Entrant]
    warnings: list[tuple[str, str]]
    """Each with the name of its model."""
    best: Entrant | None
    """The one with the most skill on the first board, whose result is put into words."""


def task_cards(field: Field, entrants: Sequence[Entrant]) -> dict[str, Card]:
    """Return a card for each task: those of the index in its order, and then the others."""
    tasks = [task for task in dict.fromkeys([*INDEX, *field.tasks]) if task in field.tasks]
    return {task: _card(field, task, [e for e in entrants if task in e.records]) for task in tasks}


def by_family(cards: dict[str, Card]) -> dict[str, list[Card]]:
    families = {task: family for family, tasks in FAMILIES.items() for task in tasks}
    return grouped(cards.values(), lambda card: families.get(card.task, OTHER))


def _card(field: Field, task: str, entrants: list[Entrant]) -> Card:
    record = entrants[0].records[task]
    item = min(field.examples[task].values(), key=lambda outcome: len(outcome.question))
    metrics = {metric.name: metric for e in entrants for metric in e.records[task].metrics}
    rivals = [e for e in entrants if e.league == entrants[0].league and task in e.skills]
    return Card(
        task,
        about_task(task, record, item),
        field.headlines.get(task),
        list(metrics.values()),
        record.tested,
        entrants,
        warnings=[(e.name, warning) for e in entrants for warning in e.warnings.get(task, ())],
        best=max(rivals, key=lambda entrant: entrant.skills[task].estimate.value, default=None),
    )
