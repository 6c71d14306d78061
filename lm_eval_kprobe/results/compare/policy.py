"""What a release may lose: tolerances and limits, from a TOML file."""

import tomllib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lm_eval_kprobe.common import KprobeError, suggestion
from lm_eval_kprobe.data.parsing import InputFile, explain
from lm_eval_kprobe.results.matching import matching_tasks
from lm_eval_kprobe.results.runs import too_new
from lm_eval_kprobe.stats.metrics import Metric

_VERSION = 1
_STRICT = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)
_UNBOUNDED_REDUCERS = ("geometric", "ratio")
_Tolerance = Annotated[float, Field(ge=0)]


class Rule(BaseModel):
    """What is asked of one metric of one task, in the metric's own units."""

    model_config = _STRICT

    tolerance: _Tolerance | None = None
    """How much worse than the baseline the candidate may be."""
    floor: float | None = None
    ceiling: float | None = None
    """The floor's counterpart, for a metric where lower is better."""


class Policy(BaseModel):
    model_config = _STRICT

    format_version: int = _VERSION
    tolerance: _Tolerance | None = None
    """For each headline metric that has none of its own."""
    tasks: dict[str, dict[str, Rule]] = {}
    """By task name or glob, then by metric. A name overrides a glob, a longer glob a shorter."""

    def rules(self, metrics: Mapping[str, Sequence[Metric]]) -> dict[tuple[str, str], Rule]:
        """Give each metric of each task its rule. An entry that would have no effect is refused."""
        if self.tolerance is not None and not any(m.headline for m in chain(*metrics.values())):
            raise KprobeError(
                "The tolerance is for headline metrics, and these tasks have none. "
                "Set it for a metric by name, under [tasks.TASK.METRIC] in a --policy file."
            )
        entries: defaultdict[str, list[dict[str, Rule]]] = defaultdict(list)
        for pattern in sorted(self.tasks, key=lambda pattern: (pattern in metrics, len(pattern))):
            for task in matching_tasks([pattern], metrics, "The policy"):
                _check_names(self.tasks[pattern], metrics[task], task)
                entries[task].append(self.tasks[pattern])

        rules = {}
        for task, declared in metrics.items():
            for metric in declared:
                keys = {"tolerance": self.tolerance if metric.headline else None}
                for entry in entries[task]:
                    keys |= entry.get(metric.name, Rule()).model_dump(exclude_unset=True)
                rules[task, metric.name] = rule = Rule(**keys)
                _check_fit(rule, metric, task)
        return rules


def _check_names(entry: Mapping[str, Rule], metrics: Sequence[Metric], task: str) -> None:
    known = [metric.name for metric in metrics]
    if not entry or Rule() in entry.values():
        raise KprobeError(
            f"The policy has an empty table for {task}. "
            "Set a tolerance, a floor or a ceiling under [tasks.TASK.METRIC]."
        )
    for name in entry:
        if name not in known:
            raise KprobeError(
                f"The policy names {name!r}, which is no metric of {task}. "
                f"{suggestion(name, known)}"
            )


def _check_fit(rule: Rule, metric: Metric, task: str) -> None:
    given = rule.model_dump(exclude_none=True)
    better, right, wrong = (
        ("higher", "floor", "ceiling") if metric.higher_is_better else ("lower", "ceiling", "floor")
    )
    if wrong in given:
        raise KprobeError(
            f"For {metric.name} of {task}, {better} is better. Give it a {right}, not a {wrong}."
        )
    for key, value in given.items():
        # A tolerance of 1 is one point misspelt, and would let everything pass.
        too_large = value >= 1 if key == "tolerance" else value > 1
        if too_large and metric.reducer not in _UNBOUNDED_REDUCERS:
            raise KprobeError(
                f"The {key} of {metric.name} of {task} is {value:g}, but the metric is a fraction. "
                f"For {value:g}%, write {value / 100:g}."
            )


def read_policy(path: Path) -> Policy:
    try:
        fields = tomllib.loads(InputFile(str(path), path.read_bytes()).text)
    except OSError as error:
        raise KprobeError(f"Cannot read the policy {path}: {error.strerror}.") from error
    except tomllib.TOMLDecodeError as error:
        raise KprobeError(f"{path} is not valid TOML: {error}.") from error
    if isinstance(version := fields.get("format_version"), int) and version > _VERSION:
        raise too_new(str(path), version, _VERSION)
    if version != _VERSION:
        raise KprobeError(f"{path} must start with the line: format_version = {_VERSION}")
    try:
        return Policy.model_validate(fields)
    except ValidationError as error:
        raise KprobeError(f"{path}: {_problem(error)}") from error


def _problem(error: ValidationError) -> str:
    first: Mapping[str, Any] = error.errors()[0]
    *table, key = map(str, first["loc"])
    if first["type"] == "extra_forbidden":
        if not table and isinstance(first["input"], dict):
            return f"the table [{key}] is unknown. Write [tasks.TASK.METRIC]."
        known = Rule.model_fields if table else Policy.model_fields
        return f"the key {key!r} is unknown. {suggestion(key, known)}"
    if first["type"] in ("model_type", "dict_type"):
        return f"{'.'.join([*table, key])!r} is misplaced. Put keys under [tasks.TASK.METRIC]."
    return f"the key {explain(error)}"
