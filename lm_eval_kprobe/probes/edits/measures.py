"""The metrics of an edit: which a file of edits allows, side effects, and the stricter measures."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from statistics import fmean
from typing import Annotated, Literal, get_args

import numpy as np
from more_itertools import map_reduce, sliding_window
from pydantic import BeforeValidator, Field

from lm_eval_kprobe.common import KprobeError, digest, log
from lm_eval_kprobe.data.edits import Consequence, EditRecord
from lm_eval_kprobe.data.text import UNSPACED, space_after
from lm_eval_kprobe.grading.words import plain_words
from lm_eval_kprobe.models.base import Capability, Model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.models.queries import Floats, Gap
from lm_eval_kprobe.options import Options, expecting
from lm_eval_kprobe.probes.edits.base import Findings, Quiz, question
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Metric, with_headline

_COMBINED = ("score", "selectivity")
_NEEDING_OLD = ("es", "em", "ps", "pm", *_COMBINED, "prob_drop", "forgotten")
_OVER_EDITING = ("cka", "cka_false")
_WITHOUT_OLD = tuple(
    Metric(name, unit="case", range=(0.0, 1.0), label=label, description=description)
    for name, label, description in [
        ("p_new", "new answer", "The new answer's probability per token."),
        ("p_new_reworded", "new answer, reworded", "The same when the question is reworded."),
    ]
)

Measure = Literal["ns_primed", "es_generated", "ps_generated", "portability", "fluency"]
MEASURES: tuple[Measure, ...] = get_args(Measure)

_NEEDS: dict[Measure, Capability] = {
    "es_generated": "generation",
    "ps_generated": "generation",
    "portability": "token_ranks",
}
# For an article before the answer, and to see that its last word ends.
_SPARE_TOKENS = 3
_SAMPLED_TOKENS = 100
_SAMPLED_FROM = 5
_WORD = re.compile(rf"[^\W{UNSPACED}]+|\S")


def editing_metrics(
    tested: Sequence[EditRecord],
    measures: Collection[str],
    wrong_relations: Collection[str] | None,
    *,
    edited: bool,
) -> list[Metric]:
    """Return the editing metrics that the data has the fields for, and warn of the others."""
    lacking: dict[str, tuple[str, ...]] = {}
    if not any(record.old for record in tested):
        lacking["old answers"] = _NEEDING_OLD if edited else (*_NEEDING_OLD, "logp")
    if not any(record.paraphrases for record in tested):
        lacking["paraphrases"] = ("ps", "pm", *_COMBINED, "p_new_reworded", "ps_generated")
    if not any(record.neighbours for record in tested):
        lacking["neighbours"] = ("ns", "nm", *_COMBINED, "ns_primed")
    if not any(record.consequences for record in tested):
        lacking["portability questions"] = ("portability",)
    offered = [
        *(standard.EDITED if edited else standard.UNEDITED),
        *(() if all(record.old for record in tested) else _WITHOUT_OLD),
        *(metric for metric in standard.STRICTER if metric.name in measures),
    ]
    if wrong_relations is None:
        offered = [metric for metric in offered if metric.name not in _OVER_EDITING]
    elif not any(record.relation in wrong_relations for record in tested):
        lacking["known wrong relations"] = _OVER_EDITING
    kept = {metric.name: metric for metric in offered}
    for what, names in lacking.items():
        if gone := [name for name in names if kept.pop(name, None)]:
            log.warning("The edits have no %s, so %s are left out.", what, ", ".join(gone))
    choices = ("score", "es", "p_new") if edited else ("ns",)
    headline = next((name for name in choices if name in kept), None)
    return with_headline(list(kept.values()), headline)


class SideEffectOptions(Options):
    """The ratio under which a case counts as over-edited."""

    cka_threshold: Annotated[float, Field(gt=0)] = 1.0


def forgetting(old_before: float, old_after: float) -> dict[str, float]:
    """Return the old answer's drop in probability and whether it halved, from log-probabilities."""
    before, after = math.exp(old_before), math.exp(old_after)
    return {"prob_drop": before - after, "forgotten": float(after < before / 2)}


def over_editing(new: float, under_wrong: Sequence[Floats], threshold: float) -> dict[str, float]:
    """Return the new answer's log ratio to decoy prompts (CKA), and if it is under `threshold`."""
    if not under_wrong:
        return {}
    log_mean = np.logaddexp.reduce(np.concatenate(under_wrong)) - math.log(len(under_wrong))
    return {"log_cka": new - log_mean, "cka_false": float(new - log_mean < math.log(threshold))}


def _as_measure_list(value: object) -> object:
    """Accept "all", or one measure's name, in the place of a list."""
    return MEASURES if value == "all" else [value] if isinstance(value, str) else value


class MeasureOptions(Options):
    """Which of the stricter measures to add."""

    # It only adds metrics, so it is not in the signature.
    measures: Annotated[
        tuple[Measure, ...],
        BeforeValidator(_as_measure_list),
        expecting(f'"all", or a list of some of these: {", ".join(MEASURES)}'),
    ] = Field((), exclude=True)


class Measures:
    """The stricter measures of an edit that a run has chosen, such as fluency."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = [name for name in MEASURES if name in names]

    def check(self, model: Model) -> None:
        """Refuse a model that cannot give one of the measures."""
        way_out = "Or leave it out of the option measures."
        for name in self._names:
            if name in _NEEDS and model.lacks(_NEEDS[name]):
                raise KprobeError(f"{model.refusal(_NEEDS[name], f'The measure {name}')} {way_out}")
        if "fluency" in self._names and (why := model.lacks("weights")):
            raise KprobeError(f"fluency samples from a model's own weights, but {why} {way_out}")

    def quiz(self, record: EditRecord) -> Quiz | None:
        """Return the extra questions for optional metrics such as fluency, or None without any."""
        return Quiz(self.primed(record), partial(self._examine, record)) if self._names else None

    def primed(self, record: EditRecord) -> list[Gap]:
        """Return the edit's neighbouring questions, each preceded by the new fact, for `ns_primed`.

        The measure is that of Hoelscher-Obermaier et al. (2023).
        """
        if "ns_primed" not in self._names:
            return []
        gap = question(record.prompt)
        stated = gap.before + record.new + gap.after + space_after(record.prompt)
        return [question(stated + n.prompt, n.answer, record.new) for n in record.neighbours]

    def room(self, record: EditRecord) -> list[Gap]:
        """Return dummy questions as long as the optional metrics' own, to test that they fit."""
        gaps = self.primed(record)
        if "portability" in self._names:
            gaps += [question(c.prompt, c.answer) for c in _answerable_consequences(record)]
        reply = record.new + " a" * (_SPARE_TOKENS + 1)
        for prompts in self._prompts_to_continue(record).values():
            gaps += [question(prompt, reply) for prompt in prompts]
        if "fluency" in self._names:
            gaps.append(question(record.prompt, "a" + " a" * _SAMPLED_TOKENS))
        return gaps

    def _examine(self, record: EditRecord, model: EditedModel) -> Findings:
        """Compute the enabled optional metrics, such as fluency, on the edited model."""
        found = Findings()
        for name, prompts in self._prompts_to_continue(record).items():
            found |= _judge_generated(name, prompts, record.new, model)
        if "portability" in self._names:
            found |= _portability(record, model)
        if "fluency" in self._names and not model.lacks("weights"):  # a dry run has none
            found |= _sampled_fluency(record, model)
        return found

    def _prompts_to_continue(self, record: EditRecord) -> dict[str, Sequence[str]]:
        """Return, by enabled metric, the prompts from which the edited model must generate text."""
        prompts = {"es_generated": [record.prompt], "ps_generated": record.paraphrases}
        return {name: own for name, own in prompts.items() if own and name in self._names}


def _judge_generated(name: str, prompts: Sequence[str], new: str, model: Model) -> Findings:
    """Measure how often what the model writes begins with `new` (after Yang et al. 2025)."""
    length = len(model.encoder.encode([f" {new}"])[0]) if model.encoder else len(new)
    texts = model.generate(prompts, max_tokens=length + _SPARE_TOKENS)
    wanted = plain_words(new)
    begins = [
        plain_words(text)[: len(wanted)] == wanted if wanted else new in text for text in texts
    ]
    return Findings({name: fmean(begins)}, details={name: texts})


def _answerable_consequences(record: EditRecord) -> list[Consequence]:
    """Return a record's portability questions that have both a prompt and an answer."""
    return [c for c in record.consequences if c.prompt and c.answer]


def _portability(record: EditRecord, model: Model) -> Findings:
    """Measure the share of answer tokens predicted greedily, on questions that an edit implies.

    It is averaged by question, then by kind of question, and then over the kinds.
    """
    asked = _answerable_consequences(record)
    counts = {
        "no_portability": not asked,
        "portability_blank": len(record.consequences) - len(asked),
    }
    ranks = model.ranks_first([question(c.prompt, c.answer) for c in asked])
    kinds = map_reduce(zip(asked, ranks, strict=True), lambda pair: pair[0].kind)
    shares = {kind: fmean(first.mean() for _, first in own) for kind, own in kinds.items()}
    values = {"portability": fmean(shares.values())} if shares else {}
    return Findings(values, counts, {"portability": shares})


def _sampled_fluency(record: EditRecord, model: EditedModel) -> Findings:
    """Sample a continuation of the record's prompt, and measure its fluency."""
    import torch

    from lm_eval_kprobe.editors.moment import sample_tokens
    from lm_eval_kprobe.models.local.network import evaluating

    weights, gap = model.weights, model.in_context(question(record.prompt))
    start = weights.encoder.opening + weights.encoder.encode([gap.before.rstrip()])[0]
    generator = torch.Generator().manual_seed(int(digest(record.id), 16))
    with evaluating(weights.module):
        (tokens,) = sample_tokens(
            weights, 1, _SAMPLED_TOKENS, generator, start=start, top_k=_SAMPLED_FROM
        )
    text = record.prompt + weights.decode(tokens)
    return Findings({"fluency": fluency(text)}, details={"fluency": text})


def fluency(text: str) -> float:
    """Measure a text's fluency by the entropies Hn of its word n-grams (Meng et al. 2022).

    It is H2 / 3 + 2 H3 / 3, which is low for a text that repeats itself.
    """
    from scipy.stats import entropy

    grams = (Counter(sliding_window(_WORD.findall(text), n)) for n in (2, 3))
    pairs, triples = (float(entropy(list(counts.values()), base=2)) for counts in grams)
    return pairs / 3 + 2 * triples / 3
