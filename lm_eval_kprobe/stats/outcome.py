"""What a model made of one item."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """One item's result. It is what a logged sample holds under `doc`."""

    id: str
    """Stable across runs, models and `--limit`."""
    group: str
    """The item's relation, or the empty string."""
    question: str
    gold: str
    prediction: str | None = None
    """None for a tie, or for an item that was not scored."""
    values: dict[str, float] = field(default_factory=dict)
    """The numbers that metrics reduce. An item counts only for the metrics it has values for."""
    counts: dict[str, int] = field(default_factory=dict)
    """What was dropped, shortened or tied, by reason."""
    details: dict[str, Any] = field(default_factory=dict)
    answers: dict[str, list[str]] = field(default_factory=dict)
    """For each value that judges something other than `prediction`, the answers that it judges."""
    golds: list[str] = field(default_factory=list)
    """The right answers, where values are the share found of several."""
