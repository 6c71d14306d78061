"""Brings runs of format version 1 up to date, with whatever their samples allow."""

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from lm_eval_kprobe.results.format import FORMAT_VERSION, TaskRecord
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Metric, Outcome, with_skill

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


def migrated_record(record: TaskRecord) -> TaskRecord:
    probe = record.signature.probe
    declared = {metric.name: metric for metric in METRICS_OF_PROBE.get(probe, ())}
    metrics = [_described(metric, declared.get(metric.name, metric)) for metric in record.metrics]
    metrics += [declared[name] for name in _GAINED.get(probe, ())]
    changes = {"format_version": FORMAT_VERSION, "metrics": with_skill(metrics)}
    return record.model_copy(update=changes)


def _described(stored: Metric, declared: Metric) -> Metric:
    return replace(
        stored,
        range=declared.range,
        chance=None if stored.name in _WITHOUT_CHANCE else declared.chance,
        label=declared.label,
        description=declared.description,
    )


def migrated_outcome(probe: str, outcome: Outcome) -> Outcome:
    if "manual" in outcome.details:
        manual = outcome.details["manual"]
        outcome = replace(outcome, answers={"acc_manual": [] if manual is None else [manual]})
    return replace(outcome, values=outcome.values | _gained_values(probe, outcome))


def _gained_values(probe: str, outcome: Outcome) -> dict[str, float]:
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
