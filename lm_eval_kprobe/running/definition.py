"""A task as its YAML declares it, with the run's options laid over its own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from lm_eval_kprobe.common import KprobeError, log, suggestion, warn_once
from lm_eval_kprobe.data.parsing import validated
from lm_eval_kprobe.editors.base import EDITORS
from lm_eval_kprobe.options import FileOptions, Options
from lm_eval_kprobe.plugins import importable
from lm_eval_kprobe.probes.base import Probe, Setup
from lm_eval_kprobe.probes.registry import PROBES
from lm_eval_kprobe.stats.suite import Suite, shipped_suite_of

DATA_OPTIONS = ("facts", "prompts", "triples", "choices", "pairs", "edits", "questions")
_LAYOUT_OPTIONS = FileOptions.names() - Options.names()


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
    """A task's probe and its validated options. No data is read yet."""

    name: str
    tags: tuple[str, ...]
    version: int
    probe: str
    probe_type: type[Probe[Any]]
    setup: Setup
    options: Options
    accepted: frozenset[str]
    """The names of the options that it takes."""
    suite: Suite | None

    def own_files(self) -> dict[str, str]:
        """Map each option whose value is a file path to that path."""
        signed = self.options.model_dump()
        return {name: str(value) for name, value in signed.items() if isinstance(value, Path)}

    def scoring_options(self) -> dict[str, Any]:
        """Return the options that change scores. A file counts by its content, not its path.

        Unset ones are left out, so a new option that defaults to None keeps old runs comparable.
        """
        unsigned = {"scorer", "max_bad_records", *self.own_files()}
        return self.options.model_dump(
            mode="json", by_alias=True, exclude_none=True, exclude=unsigned
        )


def define_task(
    config: Mapping[str, Any], tags: Collection[str], run_options: object
) -> TaskDefinition:
    """Validate a task's YAML and options. Priority rises: YAML, run-wide, per tag, per task."""
    declared = validated(_TaskYaml, config, f"{config.get('task', 'A task')}: the YAML's key")
    name, (plain, scoped) = declared.task, _split_scopes(run_options)
    # A mapping under another name than the task's or a tag's may be the value of an option.
    mappings = {k: v for k, v in scoped.items() if k not in (name, *tags, *DATA_OPTIONS)}
    layers = [declared.options, mappings, plain, *(scoped.get(s, {}) for s in [*tags, name])]
    merged = {option: value for layer in layers for option, value in layer.items()}
    given = {option: value for option, value in merged.items() if value is not None}
    with importable(Path(declared.metadata.get("config_source", "")).parent):
        probe_type = PROBES[declared.probe]
        options_type = probe_type.options_for(given)
    setup = validated(probe_type.setup_type, declared.setup, f"{name}: setup")
    used = accepted = options_type.names()
    if setup.data == "mini":
        used = accepted = used - set(DATA_OPTIONS)
        if plain.pop("test_cases", None):  # it is meant for another file's ids
            return define_task(config, tags, plain | scoped)
    if not given.keys() & used & set(DATA_OPTIONS):  # they describe another task's file, or none
        if (idle := given.keys() & _LAYOUT_OPTIONS) and not given.keys() & set(DATA_OPTIONS):
            warn_once(f"No file of yours is named, so this is ignored: {', '.join(sorted(idle))}.")
        given = {option: value for option, value in given.items() if option not in idle}
    if "editor" in used and given.keys() - used - mappings.keys():
        accepted = used | {n for editor in EDITORS.known() for n in editor.options_type.names()}
    for option in [*declared.options, *scoped.get(name, {})]:
        if option not in accepted:
            raise KprobeError(f"{name} has no option {option!r}. {suggestion(option, used)}")
    for option in plain.keys() & declared.options.keys():
        if plain[option] != declared.options[option]:
            warn_once(
                f"{name} sets {option} to {declared.options[option]!r}, but your plain option "
                f"makes it {plain[option]!r}. To avoid that, scope the option to other tasks."
            )
    options = validated(options_type, {o: given[o] for o in given.keys() & used}, f"{name}: option")
    if ignored := sorted(given.keys() & accepted - used):
        editor = dict(options)["editor"]
        log.warning("%s has the editor %r, which ignores: %s.", name, editor, ", ".join(ignored))
    return TaskDefinition(
        name=name,
        tags=tuple(tags),
        version=declared.metadata.get("version", 1),
        probe=declared.probe,
        probe_type=probe_type,
        setup=setup,
        options=options,
        accepted=frozenset(accepted),
        suite=shipped_suite_of(name),
    )


def _split_scopes(
    run_options: object, tasks: Sequence[TaskDefinition] = ()
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Split run options into (those for all tasks, those keyed by a task's or tag's name)."""
    if not isinstance(run_options, Mapping):
        raise KprobeError(
            f"Options must be a JSON object, not {run_options!r}. "
            """For example: --metadata '{"kprobe": {"relations": ["P19"]}}'."""
        )
    options = _options_of(tasks) - {task.name for task in tasks} | {"columns"}
    scoped = {k: v for k, v in run_options.items() if isinstance(v, dict) and k not in options}
    plain = {key: value for key, value in run_options.items() if key not in scoped}
    if "kprobe" in scoped:
        raise KprobeError('The options are wrapped in {"kprobe": ...} once too often. Remove it.')
    return plain, scoped


def check_names(run_options: object, tasks: Sequence[TaskDefinition]) -> None:
    """Raise an error on an option name that no probe or editor has, and suggest a similar one."""
    plain, scoped = _split_scopes(run_options, tasks)
    ours = _options_of(tasks)
    for option in (option for layer in (plain, *scoped.values()) for option in layer):
        if option not in ours and option not in _all_option_names():
            raise KprobeError(f"No task has the option {option!r}. {suggestion(option, ours)}")


def _options_of(tasks: Sequence[TaskDefinition]) -> set[str]:
    """Return the names of the options that any of these tasks takes."""
    return {option for task in tasks for option in task.accepted}


def check_use(run_options: object, tasks: Sequence[TaskDefinition], known: Collection[str]) -> None:
    """Warn of options that no task uses. Raise if they name an unknown task or wrong editor."""
    plain, scoped = _split_scopes(run_options, tasks)
    running = {name for task in tasks for name in (task.name, *task.tags)}
    if unknown := sorted(scoped.keys() - running - set(known)):
        raise KprobeError(
            f"Options are scoped to {unknown[0]!r}, which is no task or tag. "
            f"{suggestion(unknown[0], {*known, *running})}"
        )
    unused = scoped.keys() - running
    for scope, options in [(None, plain), *scoped.items()]:
        if reached := [task for task in tasks if scope in (None, task.name, *task.tags)]:
            unheard = options.keys() - _options_of(reached)
            if "editor" in unheard:
                _refuse_other_editors(options["editor"], reached)
            unused |= unheard
    if unused:
        log.warning("These options apply to no task of this run: %s.", ", ".join(sorted(unused)))


def check_wrapping(metadata: Mapping[str, Any]) -> None:
    """Warn of our options outside --metadata's key "kprobe". Raise on keys like "kprobe_x"."""
    # The metadata also holds the model's arguments, of which `seed` is one.
    options = _all_option_names() - {"seed"}
    for key in metadata:
        fix = f"""Write --metadata '{{"kprobe": {{"{key}": ...}}}}'."""
        if key != "kprobe" and key.startswith("kprobe"):
            raise KprobeError(f"Options go under the key 'kprobe', and {key!r} is beside it. {fix}")
        if key in options:
            warn_once(f"The kprobe tasks ignore {key!r} outside the key 'kprobe'. {fix}")


def _refuse_other_editors(wanted: object, tasks: Sequence[TaskDefinition]) -> None:
    """Raise an error if any task has a fixed editor other than `wanted`."""
    for task in tasks:
        if (fixed := getattr(task.probe_type, "fixed_editor", None)) not in (None, wanted):
            raise KprobeError(
                f"{task.name} always has the editor {fixed!r}, so the option editor cannot make it "
                f"{wanted!r}. Run kprobex_counterfact, which takes any editor."
            )


def all_options_types() -> list[type[Options]]:
    """Return the options classes of all probes and editors that are known so far."""
    of_probes = [probe.options_for({}) for probe in PROBES.known()]
    return of_probes + [editor.options_type for editor in EDITORS.known()]


def _all_option_names() -> set[str]:
    return {name for options_type in all_options_types() for name in options_type.names()}
