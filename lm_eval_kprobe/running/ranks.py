"""The processes that share a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """As one of them sees it. The default is a process on its own."""

    rank: int = 0
    count: int = 1
    gather: Callable[[list[Any]], list[Any]] = list
    """Joins the lists of all ranks. Every rank must call it equally often."""

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.count]
