"""What a run stores: a record per task in the results file, and a `doc` per logged sample.

Users keep these files, so a change here needs a new version and a migration from the old one.
"""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from lm_eval_kprobe.stats.metrics import Metric, Outcome

# An option that cannot change a score is signed with one fixed value. These are the values that
# stored runs have by default, so they must stay as they are even if a default changes.
_HELPER_NAMES = {
    "encoder": "sentence-transformers/all-MiniLM-L6-v2",
    "coherency_model": "openai-community/gpt2",
}
_DEMONSTRATION_OPTIONS = {
    "k": 32,
    "ratio": [1, 3, 4],
    "seed": 0,
    "selection": "nearest",
    "order": "similarity",
    "encoder": _HELPER_NAMES["encoder"],
}
BATCH_OPTIONS = ("edits_at_once", "sequential")
_TEMPLAMA_WITHOUT_DEMONSTRATIONS = ("none", "prompt", "ft", "ft_l", "rome")

FORMAT_VERSION = 2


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

    @model_validator(mode="after")
    def _sign_only_what_changes_scores(self) -> Self:
        # A helper model is signed by its weights, under `inputs`, wherever it lies.
        fixed: dict[str, Any] = {k: v for k, v in _HELPER_NAMES.items() if k in self.inputs}
        editor = self.options.get("editor")
        if self.probe == "templama" and editor in _TEMPLAMA_WITHOUT_DEMONSTRATIONS:
            fixed |= _DEMONSTRATION_OPTIONS
            if editor == "rome":
                del fixed["seed"]  # it decides the text that ROME samples
        if self.probe == "lama_ensemble" and "facts" not in self.inputs:
            fixed["seed"] = 0  # it divides only the user's own facts
        self.options = self.options | fixed
        if editor == "none" or self.probe == "counterfact_base":
            self.options = {k: v for k, v in self.options.items() if k not in BATCH_OPTIONS}
        return self


class ModelRecord(BaseModel):
    """Who answered, and how."""

    name: str
    kind: Literal["causal", "masked", "reader", "generative"]
    """A reader marks answers in a passage, and a generative model was asked to write them."""
    fingerprint: str
    """A hash of the model's weights or, where those cannot be seen, of its answers."""
    settings: dict[str, str]
    parameters: int | None = None


class TrainingStep(BaseModel):
    """The training that a checkpoint belongs to, and how far it had got."""

    run: str
    step: int


class TaskRecord(BaseModel):
    """Stored at `configs[TASK].metadata.kprobe`."""

    format_version: int = FORMAT_VERSION
    kprobe_version: str
    signature: Signature
    model: ModelRecord
    training: TrainingStep | None = None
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


def sample_doc(outcome: Outcome) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **asdict(outcome)}


@dataclass(frozen=True)
class EditCount:
    at_once: int = 1
    together: int = 1
    """How many edits held when a question was asked."""

    @classmethod
    def of(cls, record: TaskRecord) -> Self:
        options = record.signature.options
        if editor_of(record) in (None, "none"):
            return cls()
        at_once = min(options.get("edits_at_once", 1), record.tested)
        return cls(at_once, record.tested if options.get("sequential") else at_once)

    @property
    def way(self) -> str:
        """Empty for edits that were made one at a time."""
        if self.together == self.at_once:
            return "at once" if self.together > 1 else ""
        return f"in batches of {self.at_once:,}" if self.at_once > 1 else "in sequence"

    def __str__(self) -> str:
        return f"{self.together:,} {self.way}".strip()


def editor_of(record: TaskRecord) -> str | None:
    family, _, fixed = record.signature.probe.partition("_")
    if family == "counterfact" and fixed:
        return "none" if fixed == "base" else fixed
    return record.signature.options.get("editor")
