"""Item ids and orders that do not depend on how a file happens to be sorted."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from more_itertools import map_reduce

T = TypeVar("T")


class _Grouped(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def group(self) -> str: ...


GroupedT = TypeVar("GroupedT", bound=_Grouped)


def unique_ids(names: Iterable[str]) -> list[str]:
    """Make ids from names by numbering repeats: the second "a" becomes "a#2"."""
    seen: Counter[str] = Counter()
    ids = []
    for name in names:
        seen[name] += 1
        ids.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return ids


def hash_order(items: Iterable[T], name: Callable[[T], str]) -> list[T]:
    """Shuffle items by the hash of their names, which gives the same order everywhere."""
    return sorted(items, key=lambda item: hashlib.sha256(name(item).encode()).digest())


def round_robin(groups: Iterable[Iterable[T]]) -> list[T]:
    """Take one item from each group in turn, so that any first N are a fair mix."""
    # `interleave_longest` would take quadratic time on one large group among many small ones.
    numbered = (pair for group in groups for pair in enumerate(group))
    return [item for _, item in sorted(numbered, key=lambda pair: pair[0])]


def interleave_groups(items: Iterable[GroupedT]) -> list[GroupedT]:
    """Take one item from each of the items' groups in turn, each group in hash order."""
    groups = map_reduce(items, lambda item: item.group).values()
    return round_robin(hash_order(group, lambda item: item.id) for group in groups)


def in_proportion(groups: Iterable[Sequence[T]]) -> list[T]:
    """Interleave groups in proportion to their sizes, starting with each group's first item."""
    placed = [(n / len(group), item) for group in groups for n, item in enumerate(group)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]


def listing(names: Iterable[str], most: int = 50) -> str:
    """Join names with commas for a message, and shorten the list if it is long."""
    shown = [name[:60] for name in names]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more
