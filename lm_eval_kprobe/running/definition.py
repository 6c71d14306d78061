"""A task as its YAML declares it, with the run's options laid over its own."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from lm_eval_kprobe.common import KprobeError, suggestion
from lm_eval_kprobe.data.parsing import explain
from lm_eval_kprobe.probes.base import Options, Setup
from lm_eval_kprobe.probes.registry import PROBES

ModelT = TypeVar("ModelT", bound=BaseModel)

_DATA_OPTIONS = ("edits",)


@dataclass(frozen=True)
class TaskDefinition:
    name: str
    version: int
    probe: str
    setup: Setup
    options: Options

    def own_files(self) -> dict[str, str]:
        """Return the user's files that the options name."""
        return {name: str(value) for name, value in self.options if isinstance(value, Path)}

    def scoring_options(self) -> dict[str, Any]:
        """Return the options that change scores. A file counts by its content, not its path."""
        return self.options.model_dump(
            mode="json", by_alias=True, exclude_none=True, exclude={"scorer", *self.own_files()}
        )


def define_task(
    config: Mapping[str, Any], tags: Collection[str], run_options: object
) -> TaskDefinition:
    """Resolve a task's options. Later ones win: the YAML's, plain ones, a tag's, the task's."""
    name, probe = config["task"], str(config.get("probe"))
    if probe not in PROBES:
        raise KprobeError(f"{name}: there is no probe {probe!r}. {suggestion(probe, PROBES)}")
    setup = _validated(PROBES[probe].setup_type, config.get("setup", {}), f"{name}: setup")
    plain, scoped = split_scopes(run_options)

    accepted = option_names(PROBES[probe].options_type)
    if setup.data == "mini":
        accepted -= set(_DATA_OPTIONS)
    chosen = dict(config.get("options", {}))
    for option in [*chosen, *scoped.get(name, {})]:
        if option not in accepted:
            raise KprobeError(f"{name} has no option {option!r}. {suggestion(option, accepted)}")
    for layer in [plain, *(scoped.get(scope, {}) for scope in [*tags, name])]:
        chosen |= {option: value for option, value in layer.items() if option in accepted}

    options = _validated(PROBES[probe].options_type, chosen, f"{name}: option")
    return TaskDefinition(name, config["metadata"].get("version", 1), probe, setup, options)


def split_scopes(run_options: object) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Separate plain options from those under the name of a task or tag, and check their names."""
    if not isinstance(run_options, Mapping):
        raise KprobeError(
            f"Options must be a JSON object, not {run_options!r}. "
            """For example: --metadata '{"kprobe": {"relations": ["P19"]}}'."""
        )
    scoped = {key: value for key, value in run_options.items() if isinstance(value, dict)}
    plain = {key: value for key, value in run_options.items() if key not in scoped}
    known = {option for probe in PROBES.values() for option in option_names(probe.options_type)}
    for layer in [plain, *scoped.values()]:
        for option in layer:
            if option not in known:
                raise KprobeError(f"No task has the option {option!r}. {suggestion(option, known)}")
    return plain, scoped


def option_names(options_type: type[Options]) -> set[str]:
    return {field.alias or name for name, field in options_type.model_fields.items()}


def _validated(model: type[ModelT], fields: object, place: str) -> ModelT:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise KprobeError(f"{place} {explain(error)}") from error
