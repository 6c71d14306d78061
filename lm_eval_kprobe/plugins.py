"""Finds probes and editors by name: ours, those of installed packages, and `module:Class`."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

from more_itertools import map_reduce

from lm_eval_kprobe.common import KprobeError, digest, first_line, suggestion, warn_once
from lm_eval_kprobe.models.base import Capability
from lm_eval_kprobe.options import Options

T = TypeVar("T")


class Registry(Generic[T]):
    """Finds the classes of one kind of plugin by name. Each is imported on first use."""

    def __init__(self, kind: str, base: Any, built_in: Mapping[str, type[T] | str]) -> None:
        self._kind, self._base, self._built_in = kind, base, built_in
        self._group = f"lm_eval_kprobe.{kind}s"
        self._found: dict[str, type[T]] = {}
        self._added: set[str] = set()

    def __getitem__(self, name: str) -> type[T]:
        # A module's class is looked up each time, since the module may have been reloaded.
        if name not in self._found or (":" in name and name not in self._added):
            self._found[name] = self._find(name)
        return self._found[name]

    def add(self, plugin: type[T]) -> str:
        """Register a class that may not be importable, as in a notebook, and return its name."""
        name = f"{plugin.__module__}:{plugin.__qualname__}"
        self._found[name] = self._require_valid(plugin, name)
        self._added.add(name)
        return name

    def known(self) -> list[type[T]]:
        """Return the built-in, installed and already used plugin classes. Warn of broken ones."""
        for name, entries in self._installed.items():
            if name in self._built_in:
                warn_once(f"{_label(entries[0])} is ignored: a built-in {self._kind} has its name.")
            try:
                self[name]
            except KprobeError as error:
                warn_once(f"{error} Tasks that do not use it still run.")
        return [*(self[name] for name in self._built_in), *self._found.values()]

    @cached_property
    def _installed(self) -> dict[str, list[EntryPoint]]:
        return map_reduce(entry_points(group=self._group), lambda entry: entry.name)

    def _find(self, name: str) -> type[T]:
        """Import the plugin of this name: a built-in one, `module:Class`, or an installed one."""
        if ours := self._built_in.get(name):
            plugin = EntryPoint(name, ours, self._group).load() if isinstance(ours, str) else ours
            return self._require_valid(plugin, name)
        if ":" in name:
            with importable(Path.cwd()):
                return self._load(EntryPoint(name, name, self._group).load, repr(name))
        installed = self._installed
        if name not in installed:
            raise KprobeError(
                f"There is no {self._kind} {name!r}. "
                f"{suggestion(name, [*self._built_in, *installed])} "
                "For one of your own, install its package or write module:Class."
            )
        entry, *rivals = installed[name]
        if rivals:
            raise KprobeError(
                f"Two {self._kind}s have one name: {_label(entry)} and {_label(rivals[0])}. "
                "Uninstall one, or write module:Class."
            )
        return self._load(entry.load, _label(entry))

    def _load(self, load: Callable[[], object], label: str) -> type[T]:
        """Import a plugin class with `load`, validate it and return it. Errors call it `label`."""
        try:
            plugin = load()
        except (Exception, SystemExit) as error:  # importing it runs code that can raise anything
            raise KprobeError(
                f"The {self._kind} {label} cannot be loaded ({type(error).__name__}: "
                f"{first_line(error)}). Correct or uninstall it."
            ) from error
        return self._require_valid(plugin, label)

    def _require_valid(self, plugin: object, label: str) -> type[T]:
        """Return `plugin`, or raise unless it is a concrete subclass with valid declarations."""
        if not (isinstance(plugin, type) and issubclass(plugin, self._base)):
            problem = f"is not a subclass of lm_eval_kprobe.{self._base.__name__}"
        elif missing := sorted(getattr(plugin, "__abstractmethods__", ())):
            problem = f"lacks the method {', '.join(missing)}"
        elif not issubclass(getattr(plugin, "options_type"), Options):  # noqa: B009
            problem = "has an options_type that is not a subclass of lm_eval_kprobe.Options"
        elif not {*getattr(plugin, "needs")} <= {*get_args(Capability)}:  # noqa: B009
            problem = f"must declare `needs` as a tuple of names from {get_args(Capability)}"
        else:
            return plugin
        raise KprobeError(f"The {self._kind} {label} {problem}. Correct or uninstall it.")


@contextmanager
def importable(folder: Path) -> Iterator[None]:
    """Add a folder to the end of `sys.path` for a `with` block, so that it shadows nothing."""
    sys.path.append(entry := str(folder))
    try:
        yield
    finally:
        del sys.path[-1 - sys.path[::-1].index(entry)]


def source_hash(plugin: type) -> str:
    """Hash a class's source file, for cache keys. Without a file, hash the class's identity."""
    file = Path(getattr(sys.modules.get(plugin.__module__), "__file__", None) or "")
    # A class from a notebook has no file, and is a new object each time that its cell runs.
    return digest(file.read_bytes().hex() if file.is_file() else [os.getpid(), id(plugin)])


def _label(entry: EntryPoint) -> str:
    """Name a plugin and its package, for a message."""
    return f"{entry.name!r} of the package {entry.dist.name if entry.dist else entry.module}"
