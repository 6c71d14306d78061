"""Reads a policy: the TOML file of the tolerances, gains and limits that a release must meet."""

import math
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lm_eval_kprobe.common import KprobeError, suggestion
from lm_eval_kprobe.data.parsing import InputFile, explain, reading
from lm_eval_kprobe.results.matching import matching, matching_tasks
from lm_eval_kprobe.results.store import too_new
from lm_eval_kprobe.stats.metrics import Metric

_VERSION = 1
_STRICT = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)
_Margin = Annotated[float, Field(ge=0)]


@dataclass(frozen=True)
class Gateable:
    """The metrics and relations of one task, which a policy can set rules for."""

    metrics: Mapping[str, Metric]
    relations: Collection[str]
    has_own_files: bool = False
    """Whether it asks about the user's files, and so about what a fine-tune was to learn."""


class Rule(BaseModel):
    """The limits that one metric of one task must meet, in the metric's own units."""

    model_config = _STRICT

    tolerance: _Margin | None = None
    """How much worse than the baseline the candidate may be."""
    min_gain: _Margin | None = None
    """How much better than the baseline the candidate must be."""
    floor: float | None = None
    ceiling: float | None = None
    """The floor's counterpart, for a metric where lower is better."""

    def given(self) -> dict[str, float]:
        """Return those of tolerance, min_gain, floor and ceiling that are set, as a dictionary."""
        return self.model_dump(include=set(Rule.model_fields), exclude_none=True)


Target = tuple[str, str | None]
"""A metric's name, and a relation or None for the whole task."""
TaskRules = dict[Target, Rule]
_Setting = tuple[str, Target, dict[str, float]]
"""A task, a target in it, and the keys that a policy sets in that target's rule."""


class MetricRule(Rule):
    """A table of a policy: the rule for a metric over the whole task, and within relations."""

    relations: dict[str, Rule] = {}
    """By relation or glob."""


class Policy(BaseModel):
    """The rules of a release check, as its TOML file states them."""

    model_config = _STRICT

    format_version: int = _VERSION
    tolerance: _Margin | None = None
    """For each headline metric that has none of its own."""
    min_gain: _Margin | None = None
    """For the headline metrics of the tasks on the user's files or, without such tasks, of all."""
    tasks: dict[str, dict[str, MetricRule]] = {}
    """By task name or glob, then by metric. A name overrides a glob, a longer glob a shorter."""

    def for_tasks(self, chosen: Collection[str], known: Collection[str]) -> "Policy":
        """Return the policy without its sections for `known` tasks that are not being checked.

        Sections with a misspelt task or a required gain stay, so that `rules` reports them as
        errors.
        """
        kept = {
            pattern: table
            for pattern, table in self.tasks.items()
            if matching([pattern], chosen)
            or not matching([pattern], known)
            or any(rule.min_gain is not None for rule in _all_rules(table))
        }
        return self.model_copy(update={"tasks": kept})

    def rules(self, tasks: Mapping[str, Gateable]) -> dict[str, TaskRules]:
        """Resolve the policy into limits for each task and metric. Raise on a useless setting."""
        rules: dict[str, TaskRules] = {
            name: {(metric, None): Rule() for metric in tasks[name].metrics} for name in tasks
        }
        settings = list(self._headline_settings(tasks))
        for pattern in _specific_last(self.tasks):
            settings += _table_settings(pattern, self.tasks[pattern], tasks)
        for name, target, keys in settings:
            rules[name][target] = Rule(**rules[name].get(target, Rule()).given() | keys)
        for name, own in rules.items():
            for (metric, _), rule in own.items():
                _check_rule_suits_metric(rule, tasks[name].metrics[metric], name)
        return rules

    def _headline_settings(self, tasks: Mapping[str, Gateable]) -> Iterator[_Setting]:
        """Yield the policy-wide tolerance and min_gain, for the main metrics that they apply to."""
        to_learn = [name for name in tasks if tasks[name].has_own_files] or list(tasks)
        for key, names in (("tolerance", list(tasks)), ("min_gain", to_learn)):
            if (value := getattr(self, key)) is None:
                continue
            headlines = [(n, m) for n in names for m in tasks[n].metrics.values() if m.headline]
            if not headlines:
                raise KprobeError(
                    f"The {key} is for headline metrics, and these tasks have none. "
                    "Set it for a metric by name, under [tasks.TASK.METRIC] in a --policy file."
                )
            yield from ((name, (metric.name, None), {key: value}) for name, metric in headlines)


def with_tolerance(rules: TaskRules, metric: str, tolerance: float) -> TaskRules:
    """Return the rules with a tolerance for `metric`, unless they have one already."""
    return rules | {(metric, None): Rule(**{"tolerance": tolerance} | rules[metric, None].given())}


def _specific_last(patterns: Iterable[str]) -> list[str]:
    """Sort patterns so that each overrides those before it: short globs, long ones, names."""
    return sorted(patterns, key=lambda pattern: (not set(pattern) & set("*?["), len(pattern)))


def _all_rules(table: Mapping[str, MetricRule]) -> list[Rule]:
    """Return all limits in a task's section of the policy, including the per-relation ones."""
    return [rule for entry in table.values() for rule in (entry, *entry.relations.values())]


def _table_settings(
    pattern: str, table: Mapping[str, MetricRule], tasks: Mapping[str, Gateable]
) -> Iterator[_Setting]:
    """Yield what the policy's table [tasks.PATTERN] sets for each task that the pattern matches."""
    matched = matching_tasks([pattern], tasks, "The policy")
    if not table or not all(rule.model_dump(exclude_defaults=True) for rule in _all_rules(table)):
        raise KprobeError(
            f"The policy has an empty table for {pattern}. "
            "Set a tolerance, a min_gain, a floor or a ceiling under [tasks.TASK.METRIC]."
        )
    for metric, entry in table.items():
        if not (having := [name for name in matched if metric in tasks[name].metrics]):
            raise _unknown_name(metric, "metric", pattern, (tasks[t].metrics for t in matched))
        yield from ((name, (metric, None), entry.given()) for name in having)
        for glob in _specific_last(entry.relations):
            found = [(t, name) for t in having for name in matching([glob], tasks[t].relations)]
            if not found:
                raise _unknown_name(glob, "relation", pattern, (tasks[t].relations for t in having))
            yield from ((t, (metric, name), entry.relations[glob].given()) for t, name in found)


def _unknown_name(name: str, kind: str, tasks: str, known: Iterable[Iterable[str]]) -> KprobeError:
    """Return the error for a metric or relation that none of the tasks has."""
    names = set(chain(*known))
    advice = suggestion(name, names) if names else "It has none."
    return KprobeError(f"The policy names {name!r}, which is no {kind} of {tasks}. {advice}")


def _check_rule_suits_metric(rule: Rule, metric: Metric, task: str) -> None:
    """Raise on a floor where lower is better (or the reverse), or on 5 written for 0.05."""
    better, right, wrong = (
        ("higher", "floor", "ceiling") if metric.higher_is_better else ("lower", "ceiling", "floor")
    )
    if wrong in rule.given():
        raise KprobeError(
            f"For {metric.name} of {task}, {better} is better. Give it a {right}, not a {wrong}."
        )
    for key, value in rule.given().items():
        # A tolerance of 1 is one point misspelt, and would let everything pass.
        too_large = value >= 1 if key in ("tolerance", "min_gain") else value > 1
        if too_large and metric.range[1] == 1:
            raise KprobeError(
                f"The {key} of {metric.name} of {task} is {value:g}, but the metric is a fraction. "
                f"For {value:g}%, write {value / 100:g}."
            )


def chosen_policy(file: Path | None, tolerance: float | None, min_gain: float | None) -> Policy:
    """Read the policy file, if any, and override its tolerance and min_gain with the flags'."""
    policy = read_policy(file) if file else Policy()
    for key, value in (("tolerance", tolerance), ("min_gain", min_gain)):
        if value is None:
            continue
        if not 0 <= value < math.inf:
            raise KprobeError(f"The {key} is {value}. For two points, write 0.02.")
        policy = policy.model_copy(update={key: value})
    return policy


def read_policy(path: Path) -> Policy:
    """Read a policy file, and refuse one with an unknown version or key."""
    try:
        with reading(f"the policy {path}"):
            fields = tomllib.loads(InputFile(str(path), path.read_bytes()).text)
    except tomllib.TOMLDecodeError as error:
        raise KprobeError(f"{path} is not valid TOML: {error}.") from error
    if isinstance(version := fields.get("format_version"), int) and version > _VERSION:
        raise too_new(str(path), version, _VERSION)
    if version != _VERSION:
        raise KprobeError(f"{path} must start with the line: format_version = {_VERSION}")
    try:
        return Policy.model_validate(fields)
    except ValidationError as error:
        raise KprobeError(f"{path}: {_describe_error(error)}") from error


def _describe_error(error: ValidationError) -> str:
    """Explain the first fault that validation found in a policy."""
    first: Mapping[str, Any] = error.errors()[0]
    *table, key = map(str, first["loc"])
    if first["type"] == "extra_forbidden":
        if not table and isinstance(first["input"], dict):
            return f"the table [{key}] is unknown. Write [tasks.TASK.METRIC]."
        known = MetricRule.model_fields if table else Policy.model_fields
        return f"the key {key!r} is unknown. {suggestion(key, known)}"
    if first["type"] in ("model_type", "dict_type"):
        return f"{'.'.join([*table, key])!r} is misplaced. Put keys under [tasks.TASK.METRIC]."
    return f"the key {explain(error)}"
