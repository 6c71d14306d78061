"""Brings the runs of earlier releases up to date, and keeps new runs comparable with them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from lm_eval_kprobe.results.format import BATCH_OPTIONS, FORMAT_VERSION, Signature, TaskRecord
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Metric, Outcome, headline, with_skill
from lm_eval_kprobe.stats.suite import shipped_suite_of

_FACT_PROBES = ("lama", "lama_ensemble", "bear")
_EDITORS = ("prompt", "ike", "ike_paper", "ft", "ft_l", "rome")
METRICS_OF_PROBE: dict[str, Sequence[Metric]] = {
    "lama": standard.LAMA,
    "lama_ensemble": standard.ENSEMBLE,
    "bear": standard.BEAR,
    "counterfact_base": standard.UNEDITED,
    **{f"counterfact_{editor}": standard.EDITED for editor in _EDITORS},
    "templama": standard.TEMPLAMA,
    "commonsense_pmi": standard.PMI,
    "commonsense_lm": standard.LIKELIHOOD,
    "commonsense_hits": standard.HITS,
    "commonsense_opposites": standard.OPPOSITES,
    "cats": standard.CHOICE,
    "dual": standard.DUAL,
}
_GAINED = {
    **dict.fromkeys(_FACT_PROBES, ("acc_blind", "acc_uncued")),
    **dict.fromkeys(("cats", "dual", "commonsense_lm"), ("logp",)),
}
# Their chance needs the answers that they judged, which the samples did not keep.
_WITHOUT_CHANCE = ("hits10", "acc_top1", "acc_top3", "acc_top5", "acc_oracle")
_YEAR = re.compile(r"(?:^|; )\d{4}: ")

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
_TEMPLAMA_WITHOUT_DEMONSTRATIONS = ("none", "prompt", "ft", "ft_l", "rome")


def canonical_signature(signature: Signature) -> Signature:
    """Return a task's signature with the options that cannot change a score at fixed values.

    Runs that differ only in those options then compare, whichever release made them.
    """
    probe, inputs, editor = signature.probe, signature.inputs, signature.options.get("editor")
    # A helper model is signed by its weights, under `inputs`, wherever it lies.
    fixed: dict[str, Any] = {k: v for k, v in _HELPER_NAMES.items() if k in inputs}
    if probe == "templama" and editor in _TEMPLAMA_WITHOUT_DEMONSTRATIONS:
        fixed |= _DEMONSTRATION_OPTIONS
        if editor == "rome":
            del fixed["seed"]  # it decides the text that ROME samples
    if probe == "lama_ensemble" and "facts" not in inputs:
        fixed["seed"] = 0  # it divides only the user's own facts
    options = signature.options | fixed
    if editor == "none" or probe == "counterfact_base":
        options = {k: v for k, v in options.items() if k not in BATCH_OPTIONS}
    return signature.model_copy(update={"options": options})


def migrated_record(task: str, record: TaskRecord) -> TaskRecord:
    """Upgrade a task's record, in place, to the current format version, and return it."""
    if record.format_version < 2:
        record.signature = canonical_signature(record.signature)
        record.metrics = _metrics_of_version_2(record)
    if record.format_version < 3:
        record.suite = shipped_suite_of(task)
        record.metrics = _with_corrected_skill(record)
    record.format_version = FORMAT_VERSION
    return record


def migrated_outcome(probe: str, outcome: Outcome, version: int) -> Outcome:
    """Bring a sample's outcome from the format `version` to the present one."""
    if version < 2:
        if "manual" in outcome.details:
            manual = outcome.details["manual"]
            outcome = replace(outcome, answers={"acc_manual": [] if manual is None else [manual]})
        outcome = replace(outcome, values=outcome.values | _gained_values(probe, outcome))
    if version < 3 and probe == "dual":
        contrast = standard.has_contrast([outcome.details["original"], outcome.details["dual"]])
        outcome = replace(outcome, values=outcome.values | {"acc_contrast": float(contrast)})
    return outcome


def _with_corrected_skill(record: TaskRecord) -> list[Metric]:
    """Return an old run's metrics, with its faulty `skill` redefined as new runs define it."""
    probe, main = record.signature.probe, headline(record.metrics)
    if probe == "dual":
        return with_skill([*record.metrics, standard.ACC_CONTRAST])
    if probe.startswith(("counterfact", "knowedit")) and main and main.name == "score":
        return with_skill([*record.metrics, standard.SELECTIVITY])
    return record.metrics


def _metrics_of_version_2(record: TaskRecord) -> list[Metric]:
    """Upgrade a format 1 record's metrics to format 2: add descriptions and the new metrics."""
    probe = record.signature.probe
    declared = {metric.name: metric for metric in METRICS_OF_PROBE.get(probe, ())}
    metrics = [_described(metric, declared.get(metric.name, metric)) for metric in record.metrics]
    return with_skill([*metrics, *(declared[name] for name in _GAINED.get(probe, ()))])


def _described(stored: Metric, declared: Metric) -> Metric:
    """Copy `stored`, with the range, chance level, label and description of `declared`."""
    return replace(
        stored,
        range=declared.range,
        chance=None if stored.name in _WITHOUT_CHANCE else declared.chance,
        label=declared.label,
        description=declared.description,
    )


def _gained_values(probe: str, outcome: Outcome) -> dict[str, float]:
    """Compute the metric values that format version 2 added, from an outcome of version 1."""
    values, details = outcome.values, outcome.details
    if probe in _FACT_PROBES and "acc" in values:
        # An id is "relation/subject/object", with a number behind it if the fact is repeated.
        subject = outcome.id.removeprefix(f"{outcome.group}/").rpartition(f"/{outcome.gold}")[0]
        return {} if standard.is_cued(subject, outcome.gold) else {"acc_uncued": values["acc"]}
    if probe == "cats":
        scores, sentences = details["scores"], outcome.question.split(" | ")
        chance = {"chance": 1 / len(scores)}
        if len(sentences) != len(scores):  # A sentence holds the separator.
            return chance
        return chance | {"logp": scores[sentences.index(outcome.gold)]}
    if probe == "dual":
        return {"logp": fmean(details[half]["scores"][0] for half in ("original", "dual"))}
    if probe == "commonsense_lm" and values["label"]:
        return {"logp": values["score"]}
    if probe == "templama":
        return {"chance": 1 / len(set(_YEAR.split(outcome.gold)[1:]))}
    return {}
