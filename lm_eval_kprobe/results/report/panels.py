"""The data behind the report's heat maps, charts and tables of prompts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lm_eval_kprobe.results.report.entrants import Entrant, Score
from lm_eval_kprobe.stats.metrics import Metric

_ENSEMBLE_STEPS = {
    "acc_manual": "manual",
    "acc_top1": "top 1",
    "acc_top3": "top 3",
    "acc_top5": "top 5",
    "acc": "optimised",
    "acc_oracle": "oracle",
}
_EDITING_METRICS = ("es", "ps", "ns", "score")


@dataclass(frozen=True)
class HeatRow:
    relation: str
    prompt: str
    items: int
    values: list[float | None]


@dataclass(frozen=True)
class HeatMap:
    metric: str
    models: list[str]
    rows: list[HeatRow]


@dataclass(frozen=True)
class BestPrompt:
    relation: str
    model: str
    prompt: str
    train_acc: float
    weight: float
    prompts: int


@dataclass(frozen=True)
class EditorPoint:
    task: str
    model: str
    scores: dict[str, Score]


def heat_map(entrants: Sequence[Entrant], task: str, metric: Metric) -> HeatMap | None:
    records = {e.name: e.run.tasks[task] for e in entrants if task in e.run.tasks}
    first = next(iter(records.values()))
    rows = [
        HeatRow(
            relation,
            prompt=_a_prompt(first.fits.get(relation, {})),
            items=int(summary["items"] or 0),
            values=[record.groups[relation].get(metric.name) for record in records.values()],
        )
        for relation, summary in first.groups.items()
    ]
    # The best known relations first.
    rows.sort(key=lambda row: -sum(value or 0 for value in row.values))
    return HeatMap(metric.name, list(records), rows) if rows else None


def _a_prompt(fit: dict[str, Any]) -> str:
    """Return a relation's one prompt or its best, which says more than an id such as P30."""
    return str((fit.get("prompts") or [fit])[0].get("prompt", ""))


def ensemble_steps(entrants: Sequence[Entrant], task: str) -> dict[str, dict[str, Score]]:
    """Return each model's accuracy from the manual prompt to the oracle, if the task has those."""
    return {
        entrant.name: {label: scores[metric] for metric, label in _ENSEMBLE_STEPS.items()}
        for entrant in entrants
        if (scores := entrant.scores.get(task, {})).keys() >= _ENSEMBLE_STEPS.keys()
    }


def best_prompts(entrants: Sequence[Entrant], task: str) -> list[BestPrompt]:
    found = [best for e in entrants if task in e.run.tasks for best in _best_prompts(e, task)]
    return sorted(found, key=lambda best: best.relation)


def _best_prompts(entrant: Entrant, task: str) -> Iterator[BestPrompt]:
    for relation, fit in entrant.run.tasks[task].fits.items():
        if ranked := fit.get("prompts"):
            best = ranked[0]
            train_acc = math.nan if best["train_acc"] is None else best["train_acc"]
            yield BestPrompt(
                relation, entrant.name, best["prompt"], train_acc, best["weight"], len(ranked)
            )


def editor_points(entrants: Sequence[Entrant]) -> list[EditorPoint]:
    return [
        EditorPoint(task, entrant.name, {name: scores[name] for name in _EDITING_METRICS})
        for entrant in entrants
        for task, scores in entrant.scores.items()
        if scores.keys() >= set(_EDITING_METRICS)
    ]
