"""Catches a run's options that would silently have no effect."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lm_eval_kprobe.common import KprobeError, log, suggestion, warn_once
from lm_eval_kprobe.editors.registry import EDITORS
from lm_eval_kprobe.probes.registry import PROBES
from lm_eval_kprobe.running.definition import TaskDefinition, split_scopes


def check_names(run_options: object) -> None:
    """Refuse an option that no probe and no editor has. Call it once all tasks are defined."""
    plain, scoped = split_scopes(run_options)
    if given := [option for layer in (plain, *scoped.values()) for option in layer]:
        known = _all_option_names()
        for option in given:
            if option not in known:
                raise KprobeError(f"No task has the option {option!r}. {suggestion(option, known)}")


def check_use(run_options: object, tasks: Sequence[TaskDefinition], known: Collection[str]) -> None:
    """Point out what applies to none of a run's tasks. `known` names other tasks and tags."""
    plain, scoped = split_scopes(run_options)
    running = {name for task in tasks for name in (task.name, *task.tags)}
    if unknown := sorted(scoped.keys() - running - set(known)):
        raise KprobeError(
            f"Options are scoped to {unknown[0]!r}, which is no task or tag. "
            f"{suggestion(unknown[0], {*known, *running})}"
        )
    unused = scoped.keys() - running
    for scope, options in [(None, plain), *scoped.items()]:
        if reached := [task for task in tasks if scope in (None, task.name, *task.tags)]:
            unheard = options.keys() - {option for task in reached for option in task.accepted}
            if "editor" in unheard:
                _refuse_other_editors(options["editor"], reached)
            unused |= unheard
    if unused:
        log.warning("These options apply to no task of this run: %s.", ", ".join(sorted(unused)))


def check_wrapping(metadata: Mapping[str, Any]) -> None:
    """Catch options that stand beside "kprobe" in the harness's metadata, not inside it."""
    # The metadata also holds the model's arguments, of which `seed` is one.
    options = _all_option_names() - {"seed"}
    for key in metadata:
        fix = f"""Write --metadata '{{"kprobe": {{"{key}": ...}}}}'."""
        if key != "kprobe" and key.startswith("kprobe"):
            raise KprobeError(f"Options go under the key 'kprobe', and {key!r} is beside it. {fix}")
        if key in options:
            warn_once(f"The kprobe tasks ignore {key!r} outside the key 'kprobe'. {fix}")


def _refuse_other_editors(wanted: object, tasks: Sequence[TaskDefinition]) -> None:
    """Their numbers would be taken for those of the wanted editor."""
    for task in tasks:
        if (fixed := getattr(task.probe_type, "fixed_editor", None)) not in (None, wanted):
            raise KprobeError(
                f"{task.name} always has the editor {fixed!r}, so the option editor cannot make it "
                f"{wanted!r}. Run kprobex_counterfact, which takes any editor."
            )


def _all_option_names() -> set[str]:
    types = [probe.options_for({}) for probe in PROBES.known()]
    types += [editor.options_type for editor in EDITORS.known()]
    return {name for options_type in types for name in options_type.names()}
