"""What a release may lose: tolerances and limits, from a TOML file."""

import tomllib
from collections.abc import Mapping, Sequence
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
    """By task name or glob, then by metric. A later entry overrides the keys that it sets."""

    def rules(self, metrics: Mapping[str, Sequence[Metric]]) -> dict[tuple[str, str], Rule]:
        """Give each metric of each task its rule. An entry that would have no effect is refused."""
        rules = {
            (task, metric.name): Rule(tolerance=self.tolerance if metric.headline else None)
            for task, declared in metrics.items()
            for metric in declared
        }
        if self.tolerance is not None and all(rule.tolerance is None for rule in rules.values()):
            raise KprobeError(
                "The tolerance is for headline metrics, and these tasks have none. "
                "Set it for a metric by name, under [tasks.TASK.METRIC] in a --policy file."
            )
        for pattern, entries in self.tasks.items():
            for task in matching_tasks([pattern], metrics, "The policy"):
                for name, entry in entries.items():
                    if name not in (known := [metric.name for metric in metrics[task]]):
                        raise KprobeError(
                            f"The policy names {name!r}, which is no metric of {task}. "
                            f"{suggestion(name, known)}"
                        )
                    changes = entry.model_dump(exclude_unset=True)
                    rules[task, name] = rules[task, name].model_copy(update=changes)
        for task, declared in metrics.items():
            for metric in declared:
                _check_fit(rules[task, metric.name], metric, task)
        return rules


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
        fields = tomllib.loads(InputFile(str(path), path.read_bytes()).text())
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
