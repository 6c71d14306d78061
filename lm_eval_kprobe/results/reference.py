"""The scores of known models on the core suite, which a run is compared with."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import yaml
from pydantic import BaseModel

from lm_eval_kprobe.results.format import Signature, TaskRecord
from lm_eval_kprobe.stats.metrics import Estimate
from lm_eval_kprobe.stats.suite import TaskWeights, task_of_member

_FOLDER = Path(__file__).parent / "reference_scores"
BOARD_FILE = _FOLDER / "board.json"
_TASK_WITH_PUBLISHED_SCORES = "kprobex_core_facts"
PUBLISHED_CAVEAT = (
    "Scores here run higher than the published ones: by about 0.07 for the two models with both."
)


class ReferenceModel(BaseModel):
    """A known model's scores, as we measured them."""

    name: str
    parameters: int | None
    index: Estimate | None
    families: dict[str, Estimate]
    tasks: dict[str, dict[str, Estimate]]
    """By task, then by metric."""


class ReferenceBoard(BaseModel):
    """The file that `benchmarks/reference_board.py` writes. It holds no text of any item."""

    format_version: int = 1
    signatures: dict[str, Signature]
    index: TaskWeights
    families: dict[str, TaskWeights]
    models: list[ReferenceModel]


@cache
def reference_board() -> ReferenceBoard:
    """Read the reference models' scores that come with the package."""
    return ReferenceBoard.model_validate_json(BOARD_FILE.read_bytes())


def reference_models(records: Mapping[str, TaskRecord]) -> list[ReferenceModel]:
    """Return the shipped scores of known models, for the tasks that a run asked identically.

    Overall and task-family scores are included only if the run has all their tasks, with the same
    weights. If no task was asked identically, the list is empty.
    """
    board = reference_board()
    tasks = [task for task, record in records.items() if _is_asked_alike(task, record)]
    suites = [suite for task in tasks if (suite := records[task].suite)]

    def run_has_all_tasks_of(weights: TaskWeights) -> bool:
        return set(map(task_of_member, weights)) <= set(tasks)

    has_index = run_has_all_tasks_of(board.index) and any(s.index == board.index for s in suites)
    families = [
        family
        for family, weights in board.families.items()
        if run_has_all_tasks_of(weights) and any(s.families.get(family) == weights for s in suites)
    ]
    return [
        ReferenceModel(
            name=model.name,
            parameters=model.parameters,
            index=model.index if has_index else None,
            families={family: model.families[family] for family in families},
            tasks={task: model.tasks[task] for task in tasks},
        )
        for model in (board.models if tasks else [])
    ]


def tasks_asked_otherwise(records: Mapping[str, TaskRecord]) -> list[str]:
    """Return the tasks that a run asked with other options or items than the known models got."""
    known = reference_board().signatures
    return [task for task in known if task in records and not _is_asked_alike(task, records[task])]


def published_scores(task: str, record: TaskRecord) -> dict[str, float]:
    """Return the accuracies on BEAR's public leaderboard by model, or {} for any other task.

    They are given only if the core suite's facts were asked with unchanged options.
    """
    if task != _TASK_WITH_PUBLISHED_SCORES or not _is_asked_alike(task, record):
        return {}
    return dict(yaml.safe_load((_FOLDER / "bear_leaderboard.yaml").read_bytes()))


def _is_asked_alike(task: str, record: TaskRecord) -> bool:
    """Tell whether a task had the same options, data and items as for the known models."""
    return record.signature == reference_board().signatures.get(task)
