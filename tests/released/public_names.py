"""Lists the names that users' code and scripts can rely on."""

import inspect

from typer.main import get_command

import lm_eval_kprobe
from lm_eval_kprobe.cli import app


def public_names():
    """Return the parameters and attributes of each public name, and the flags of each command."""
    python = {name: _members(getattr(lm_eval_kprobe, name)) for name in lm_eval_kprobe.__all__}
    return python | dict(_flags("kprobe", get_command(app)))


def _members(public):
    if not inspect.isclass(public):
        return _parameters("", public)
    found = set()
    for owner in public.__mro__:
        if owner.__module__.startswith("lm_eval_kprobe"):
            found |= {*vars(owner), *inspect.get_annotations(owner)}
    names = sorted(name for name in found if not name.startswith("_") or name == "__init__")
    methods = [name for name in names if inspect.isfunction(getattr(public, name, None))]
    return names + [p for name in methods for p in _parameters(name, getattr(public, name))]


def _parameters(prefix, function):
    names = inspect.signature(function).parameters
    return [f"{prefix}({name})" for name in names if name not in ("self", "_")]


def _flags(name, command):
    yield name, [flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"]
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _flags(f"{name} {word}", subcommand)
