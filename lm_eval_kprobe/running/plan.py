"""A task with its data loaded, and the items that one run tests."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, cast

from more_itertools import map_reduce

from lm_eval_kprobe.common import KprobeError, digest, suggestion
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.probes.base import Item, Probe, Setup
from lm_eval_kprobe.results.format import Signature
from lm_eval_kprobe.results.migration import canonical_signature
from lm_eval_kprobe.running.definition import TaskDefinition
from lm_eval_kprobe.stats.metrics import with_headline


class LoadedTask:
    """A task whose probe is built, and whose data is read and checked."""

    def __init__(self, definition: TaskDefinition) -> None:
        self.definition = definition
        inputs = Inputs()
        build = cast(Callable[..., Probe[Any]], definition.probe_type)
        self.probe = build(definition.setup, definition.options, inputs)
        if not self.probe.items:
            files = ", ".join(definition.own_files().values()) or "its data"
            raise KprobeError(
                f"{definition.name} finds nothing to test in {files}. "
                "Leave this task out, or scope the option to the tasks that it suits."
            )
        ids = Counter(item.id for item in self.probe.items)
        if len(ids) < len(self.probe.items):
            raise KprobeError(
                f"{definition.name} has several items with the id {ids.most_common(1)[0][0]!r}. "
                "Its probe must give each item its own."
            )
        self._apply_sample_and_headline(definition.setup)
        if definition.suite:
            definition.suite.check_metrics(definition.name, self.probe.metrics)
        self.input_hashes = inputs.hashes()

    def _apply_sample_and_headline(self, setup: Setup) -> None:
        """Apply the task YAML's `sample` (keep the first N items) and `headline` (main metric)."""
        self.probe.items = self.probe.items[: setup.sample]
        if setup.headline:
            names = [metric.name for metric in self.probe.metrics]
            if setup.headline not in names:
                raise KprobeError(
                    f"{self.definition.name} has no metric {setup.headline!r} to be its headline. "
                    f"{suggestion(setup.headline, names)}"
                )
            self.probe.metrics = with_headline(self.probe.metrics, setup.headline)

    def plan(self, *, limit: int | None = None, samples: Sequence[int] | None = None) -> "Plan":
        """Choose the items to test: those at indices `samples`, else the first `limit`, or all."""
        items = self.probe.items
        if not samples:
            if limit is not None and limit < 1:
                raise KprobeError(f"The limit is {limit}. It must be at least 1.")
            return Plan(self, items[:limit])
        if len(set(samples)) < len(samples) or min(samples) < 0 or max(samples) >= len(items):
            raise KprobeError(
                f"{self.definition.name} has the items 0 to {len(items) - 1}. "
                "Choose among those, each at most once."
            )
        return Plan(self, [items[place] for place in samples])


@dataclass(frozen=True)
class Plan:
    """The items of a task that one run tests."""

    task: LoadedTask
    items: Sequence[Item[Any]]

    @property
    def name(self) -> str:
        return self.task.definition.name

    @property
    def partial(self) -> bool:
        """Whether some of the task's items are left out."""
        return len(self.items) < len(self.task.probe.items)

    @cached_property
    def training(self) -> dict[str, Sequence[Item[Any]]]:
        """The training items of each tested subset. Under --limit, no more than its test items."""
        probe = self.task.probe
        return {
            part: probe.training_items(part)[: len(tested) if self.partial else None]
            for part, tested in map_reduce(self.items, probe.part).items()
        }

    @cached_property
    def linked(self) -> Sequence[Sequence[Item[Any]]]:
        """The sets of items that must be scored together, if the probe has any."""
        return self.task.probe.linked(self.items)

    def signature(self, items: Sequence[Item[Any]] | None = None) -> Signature:
        """Describe the task's version, options, data and items. Runs compare if these are equal."""
        definition = self.task.definition
        signature = Signature(
            task_version=definition.version,
            probe=definition.probe,
            setup=definition.setup.model_dump(mode="json"),
            options=definition.scoring_options(),
            inputs=self.task.input_hashes,
            items=digest(sorted(item.id for item in items or self.items)),
        )
        return canonical_signature(signature)

    def cost(self, model: Model) -> int:
        """Count the answers and sentences to score, as a rough measure of the work."""
        items = chain(self.items, *self.training.values())
        return max(1, sum(self.task.probe.cost(item, model) for item in items))

    def describe_cost(self, model: Model) -> str:
        """Say how many items are tested and how much work that is, for the log."""
        probe = self.task.probe
        training = [item for items in self.training.values() for item in items]
        fitted_on = f", fitted on {len(training):,} more" if training else ""
        work = probe.describe_cost(model, [*self.items, *training])
        return f"{self.name}: {len(self.items):,} of {len(probe.items):,} items{fitted_on}; {work}"
