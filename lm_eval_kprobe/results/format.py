"""What a run stores: a record per task in the results file, and a `doc` per logged sample.

Users keep these files, so a change here needs a new version and a migration from the old one.
"""

from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Any, Literal, Self

from pydantic import BaseModel, field_serializer

from lm_eval_kprobe.models.source import public_name
from lm_eval_kprobe.stats.metrics import Metric, Outcome, headline
from lm_eval_kprobe.stats.suite import Suite

BATCH_OPTIONS = ("edits_at_once", "sequential")
FORMAT_VERSION = 3


class Signature(BaseModel):
    """What was asked. Runs with equal signatures can be compared, whatever their models."""

    task_version: int
    probe: str
    setup: dict[str, Any]
    options: dict[str, Any]
    """Those that change scores. An option that names a file is under `inputs` instead."""
    inputs: dict[str, str]
    """Hashes of the data, templates and helper models."""
    items: str
    """A hash of the ids of the tested items."""


class ModelSource(BaseModel):
    """What `lm_eval` takes as `--model` and `--model_args` to load a model again."""

    backend: str
    arguments: dict[str, Any]
    """Keys, passwords and servers' addresses are replaced by "..."."""


class ModelRecord(BaseModel):
    """The model that answered a task, and the settings under which it did."""

    name: str
    kind: Literal["causal", "masked", "reader", "generative"]
    """A reader marks answers in a passage, and a generative model was asked to write them."""
    fingerprint: str
    """A hash of the model's weights or, where those cannot be seen, of its answers."""
    settings: dict[str, str]
    parameters: int | None = None
    makeup: dict[str, dict[str, Any]] = {}
    """Its config, tokenizer, chat template and so on, as far as they could be seen."""
    source: ModelSource | None = None
    """None for an edited model, an object in memory, or one that the harness loaded by itself."""

    def shares_tokenizer(self, other: Self) -> bool | None:
        """Tell whether two models have the same tokenizer, or None if one does not record it."""
        own, theirs = self.settings.get("tokenizer"), other.settings.get("tokenizer")
        return own == theirs if own and theirs else None


class TrainingStep(BaseModel):
    """The training that a checkpoint belongs to, and how far it had got."""

    run: str
    step: int


@dataclass(frozen=True)
class EditCount:
    """How many edits a task made at once, and how many held together."""

    at_once: int = 1
    together: int = 1
    """How many edits held when a question was asked."""

    @property
    def way(self) -> str:
        """The mode: "at once", "in batches of N", "in sequence", or "" for single edits."""
        if self.together == self.at_once:
            return "at once" if self.together > 1 else ""
        return f"in batches of {self.at_once:,}" if self.at_once > 1 else "in sequence"

    def __str__(self) -> str:
        return f"{self.together:,} {self.way}".strip()


class TaskRecord(BaseModel):
    """What was asked in one task, and of whom. It is stored at `configs[TASK].metadata.kprobe`."""

    format_version: int = FORMAT_VERSION
    kprobe_version: str
    signature: Signature
    model: ModelRecord
    training: TrainingStep | None = None
    suite: Suite | None = None
    """The suite by which the task was named, or else the shipped one that has it."""
    metrics: list[Metric]
    tested: int
    partial: bool
    """Whether `--limit` or `--samples` left items out."""
    limit: int | None = None
    """The number of items that `--limit` asked for."""
    run_options: dict[str, Any] | None = None
    """The options as the run was given them, under "kprobe". None if they were not recorded."""
    own_files: dict[str, str]
    """The user's files that stood in for the task's own, by option."""
    counts: dict[str, int]
    """What was dropped, shortened or tied, by reason."""
    groups: dict[str, dict[str, float | None]]
    """For each relation, its number of items and its metrics."""
    fits: dict[str, dict[str, Any]]
    """What was chosen for this model, by relation or else under "all"."""
    seconds: float

    @property
    def headline(self) -> Metric | None:
        """The task's main metric, if it has one."""
        return headline(self.metrics)

    @property
    def editor(self) -> str | None:
        """The name of the task's editor, or None if it is no editing task."""
        family, _, fixed = self.signature.probe.partition("_")
        if family == "counterfact" and fixed:
            return "none" if fixed == "base" else fixed
        return self.signature.options.get("editor")

    @property
    def edit_count(self) -> EditCount:
        """The batch size of an editing task's edits, and how many were active at question time."""
        if self.editor in (None, "none"):
            return EditCount()
        at_once = min(self.signature.options.get("edits_at_once", 1), self.tested)
        is_sequential = self.signature.options.get("sequential")
        return EditCount(at_once, self.tested if is_sequential else at_once)

    def metric(self, name: str) -> Metric | None:
        """Return the task's metric of this name, if it has one."""
        return next((metric for metric in self.metrics if metric.name == name), None)

    def readable_signature(self) -> dict[str, Any]:
        """Return what identifies the task as asked (options, data, items) as a readable dict."""
        items = f"{self.tested:,} with hash {self.signature.items}"
        return self.signature.model_dump() | {"items": items}

    def own_file_names(self) -> list[str]:
        """Return the names of the user's files, without their folders."""
        return [PurePath(path).name for path in self.own_files.values()]

    @field_serializer("run_options")
    def _without_keys(self, options: dict[str, Any] | None) -> dict[str, Any] | None:
        """Copy the options, with each `judge` cut to its name so that no API key is stored."""
        if options is None:
            return None
        kept = {k: self._without_keys(v) if isinstance(v, dict) else v for k, v in options.items()}
        judge = options.get("judge")
        return kept | ({"judge": public_name(judge)} if isinstance(judge, str) else {})


def sample_doc(outcome: Outcome) -> dict[str, Any]:
    """Return an outcome as a logged sample stores it, under `doc`."""
    return {"format_version": FORMAT_VERSION, **asdict(outcome)}
