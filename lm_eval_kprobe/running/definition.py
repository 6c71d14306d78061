"""A task as its YAML declares it, with the run's options laid over its own."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lm_eval_kprobe.common import KprobeError, suggestion, warn_once
from lm_eval_kprobe.data.parsing import explain
from lm_eval_kprobe.probes.base import Options, Setup
from lm_eval_kprobe.probes.registry import PROBES

ModelT = TypeVar("ModelT", bound=BaseModel)

_DATA_OPTIONS = ("facts", "prompts", "triples", "choices", "pairs", "edits")


class _TaskYaml(BaseModel):
    model_config = ConfigDict(extra="forbid")

    task: str
    probe: str
    setup: dict[str, Any] = {}
    options: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    # What only the harness reads.
    class_: Any = Field(None, alias="class")
    tag: Any = None
    task_alias: Any = None
    output_type: Any = None
    num_fewshot: Any = None


@dataclass(frozen=True)
class TaskDefinition:
    name: str
    tags: tuple[str, ...]
    version: int
    probe: str
    setup: Setup
    options: Options

    def own_files(self) -> dict[str, str]:
        """Return the user's files that the options name."""
        return {name: str(value) for name, value in self.options if isinstance(value, Path)}

    def scoring_options(self) -> dict[str, Any]:
        """Return the options that change scores. A file counts by its content, not its path.

        Unset ones are left out, so a new option that defaults to None keeps old runs comparable.
        """
        return self.options.model_dump(
            mode="json", by_alias=True, exclude_none=True, exclude={"scorer", *self.own_files()}
        )


def define_task(
    config: Mapping[str, Any], tags: Collection[str], run_options: object
) -> TaskDefinition:
    """Resolve a task's options. Later ones win: the YAML's, plain ones, a tag's, the task's."""
    declared = _validated(_TaskYaml, config, f"{config.get('task', 'A task')}: the YAML's key")
    name, probe = declared.task, declared.probe
    if probe not in PROBES:
        raise KprobeError(f"{name}: there is no probe {probe!r}. {suggestion(probe, PROBES)}")
    setup = _validated(PROBES[probe].setup_type, declared.setup, f"{name}: setup")
    plain, scoped = split_scopes(run_options)

    accepted = accepted_options(probe, setup)
    if setup.data == "mini":
        plain.pop("test_cases", None)  # it is meant for another file's ids
    chosen = dict(declared.options)
    for option in [*chosen, *scoped.get(name, {})]:
        if option not in accepted:
            raise KprobeError(f"{name} has no option {option!r}. {suggestion(option, accepted)}")
    for option in plain.keys() & chosen.keys():
        if plain[option] != chosen[option]:
            warn_once(
                f"{name} sets {option} to {chosen[option]!r}, but your plain option makes it "
                f"{plain[option]!r}. To avoid that, scope the option to other tasks."
            )
    for layer in [plain, *(scoped.get(scope, {}) for scope in [*tags, name])]:
        chosen |= {option: value for option, value in layer.items() if option in accepted}

    options = _validated(PROBES[probe].options_type, chosen, f"{name}: option")
    return TaskDefinition(
        name, tuple(tags), declared.metadata.get("version", 1), probe, setup, options
    )


def split_scopes(run_options: object) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Separate plain options from those under the name of a task or tag, and check their names."""
    if not isinstance(run_options, Mapping):
        raise KprobeError(
            f"Options must be a JSON object, not {run_options!r}. "
            """For example: --metadata '{"kprobe": {"relations": ["P19"]}}'."""
        )
    scoped = {key: value for key, value in run_options.items() if isinstance(value, dict)}
    plain = {key: value for key, value in run_options.items() if key not in scoped}
    if "kprobe" in scoped:
        raise KprobeError('The options are wrapped in {"kprobe": ...} once too often. Remove it.')
    known = _all_option_names()
    for layer in [plain, *scoped.values()]:
        for option in layer:
            if option not in known:
                raise KprobeError(f"No task has the option {option!r}. {suggestion(option, known)}")
    return plain, scoped


def check_wrapping(metadata: Mapping[str, Any]) -> None:
    """Catch options that stand beside "kprobe" in the harness's metadata, not inside it."""
    for key in metadata:
        fix = f"""Write --metadata '{{"kprobe": {{"{key}": ...}}}}'."""
        if key != "kprobe" and key.startswith("kprobe"):
            raise KprobeError(f"Options go under the key 'kprobe', and {key!r} is beside it. {fix}")
        # The metadata also holds the model's arguments, of which `seed` is one.
        if key != "seed" and key in _all_option_names():
            warn_once(f"The kprobe tasks ignore {key!r} outside the key 'kprobe'. {fix}")


def accepted_options(probe: str, setup: Setup) -> set[str]:
    names = _option_names(PROBES[probe].options_type)
    return names - set(_DATA_OPTIONS) if setup.data == "mini" else names


def _all_option_names() -> set[str]:
    return {option for probe in PROBES.values() for option in _option_names(probe.options_type)}


def _option_names(options_type: type[Options]) -> set[str]:
    return {field.alias or name for name, field in options_type.model_fields.items()}


def _validated(model: type[ModelT], fields: object, place: str) -> ModelT:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise KprobeError(f"{place} {explain(error)}") from error
