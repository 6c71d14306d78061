"""Turns differences and rules into verdicts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

from lm_eval_kprobe.results.compare.evidence import Evidence, UnsureRule
from lm_eval_kprobe.results.compare.policy import Rule
from lm_eval_kprobe.stats.intervals import ALPHA, critical_z
from lm_eval_kprobe.stats.paired import holm

Verdict = Literal["pass", "inconclusive", "fail"]

LARGE_DROP = 0.1
# So that 0.52 - 0.50 does not count as more than a tolerance of 0.02.
ROUNDING = 1e-12


@dataclass(frozen=True)
class Finding:
    """One metric's values, statistics and verdict. The fields are those of the JSON output."""

    metric: str
    label: str
    """The metric's plain name."""
    is_fraction: bool
    """Whether the metric runs from 0 to 1."""
    relation: str | None
    """None for the whole task."""
    headline: bool
    higher_is_better: bool
    unit: str
    paired: int
    unpaired: int
    baseline: float
    candidate: float
    difference: float
    low: float
    high: float
    p: float
    """It allows for the stages of a check, as the interval does."""
    p_holm: float
    """It also allows for the other gated metrics."""
    detectable_drop: float
    rule: Rule
    verdict: Verdict | None
    """None for a metric that is not gated."""
    reason: str | None
    items_needed: int | None
    """About how many items in all would settle an inconclusive verdict, if any number would."""

    @property
    def misses_limit(self) -> bool:
        """Whether the candidate is below the metric's floor or above its ceiling."""
        floor, ceiling = self.rule.floor, self.rule.ceiling
        return (floor is not None and self.candidate < floor - ROUNDING) or (
            ceiling is not None and self.candidate > ceiling + ROUNDING
        )


@dataclass(frozen=True)
class _Ruling:
    """A verdict and its reason."""

    verdict: Verdict | None
    reason: str | None = None
    growth: float = math.inf
    """The factor by which the sample would have to grow to settle it."""


def judge(by_task: Mapping[str, Sequence[Evidence]]) -> dict[str, list[Finding]]:
    """Decide pass, fail or inconclusive for each metric, with Holm's correction over all."""
    all_evidence = list(chain(*by_task.values()))
    # Each stage at a growing sample is one more chance of a false alarm.
    p_values = [e.difference.p * e.stage.planned if e.is_tested else math.nan for e in all_evidence]
    adjusted = holm(p_values)
    tests = sum(not math.isnan(p) for p in adjusted)
    findings = []
    for place, (evidence, p_holm) in enumerate(zip(all_evidence, adjusted, strict=True)):
        # The worst result is to lose all that can be lost, and k losses in a row have p = 2 / 2^k.
        least_p = evidence.stage.planned * 2 * 0.5**evidence.losable
        could_fail = holm([*p_values[:place], least_p, *p_values[place + 1 :]])[place] <= ALPHA
        ruling = _failing_ruling(evidence, p_holm) or _pass_or_inconclusive(
            evidence, tests, could_fail
        )
        findings.append(_as_finding(evidence, ruling, p_holm, tests, could_fail))
    in_turn = iter(_withhold_if_guessing(all_evidence, findings))
    return {task: [next(in_turn) for _ in own] for task, own in by_task.items()}


def overall(findings: Iterable[Finding]) -> Verdict:
    """Return the worst of the metrics' verdicts, or "inconclusive" if no metric has one."""
    verdicts = {finding.verdict for finding in findings}
    if "fail" in verdicts:
        return "fail"
    return "pass" if verdicts - {None} == {"pass"} else "inconclusive"


def _failing_ruling(evidence: Evidence, p_holm: float) -> _Ruling | None:
    """Return the verdict and reason if a metric dropped too far or missed a limit, else None."""
    rule, value = evidence.rule, evidence.candidate_value
    if p_holm <= ALPHA and evidence.drop > (rule.tolerance or 0) + ROUNDING:
        beyond = f", beyond the tolerance of {rule.tolerance:g}" if rule.tolerance else ""
        reason = f"significantly worse, by {evidence.drop:.4f}{beyond}"
        if isinstance(rule, UnsureRule):
            return _Ruling("inconclusive", f"{reason}, unless the tokenizers differ")
        return _Ruling("fail", reason)
    lowest, highest = evidence.candidate_interval or (value, value)
    if rule.floor is not None and highest < rule.floor - ROUNDING:
        return _Ruling("fail", f"{value:.4f} is below the floor of {rule.floor:g}")
    if rule.ceiling is not None and lowest > rule.ceiling + ROUNDING:
        return _Ruling("fail", f"{value:.4f} is above the ceiling of {rule.ceiling:g}")
    if rule.min_gain is not None and (most := evidence.largest_gain) < rule.min_gain:
        return _Ruling("fail", f"gained at most {most:.4f}, where {rule.min_gain:g} is required")
    return None


def _pass_or_inconclusive(evidence: Evidence, tests: int, could_fail: bool) -> _Ruling:
    """Decide whether a metric that has not failed passes, is inconclusive, or is not gated."""
    rule, drop, largest_drop = evidence.rule, evidence.drop, evidence.largest_drop
    low, high = evidence.difference.low, evidence.difference.high
    if not (evidence.is_tested or evidence.has_target):
        return _Ruling(None)
    if evidence.obstacle:
        return _Ruling("inconclusive", evidence.obstacle)
    if math.isnan(evidence.candidate_value):
        return _Ruling("inconclusive", "these items do not define the metric")
    if evidence.candidate_interval and not _is_clear_of_limits(rule, *evidence.candidate_interval):
        return _Ruling("inconclusive", "the items so far leave it near its limit")
    if math.isnan(largest_drop) and (rule.tolerance, rule.min_gain) != (None, None):
        return _Ruling("inconclusive", "these items do not define an interval")
    if rule.min_gain is not None:
        return _ruling_on_gain(evidence, rule.min_gain)
    if not evidence.is_tested:
        return _Ruling("pass")

    losses_to_fail = math.ceil(math.log2(2 * max(tests, 1) * evidence.stage.planned / ALPHA))
    if rule.tolerance is not None:
        if largest_drop > rule.tolerance:
            reason = f"could be worse by {largest_drop:.4f}, beyond the tolerance of"
            growth = (
                _growth_to_fail(evidence, tests, losses_to_fail)
                if drop > rule.tolerance + ROUNDING
                else _growth_to_clear(evidence, rule.tolerance)
            )
            return _Ruling("inconclusive", f"{reason} {rule.tolerance:g}", growth)
    elif not could_fail and not evidence.has_target:
        growth = losses_to_fail / evidence.losable if evidence.losable else math.inf
        return _Ruling("inconclusive", "no result on these items could have failed", growth)
    elif drop >= LARGE_DROP - ROUNDING and (high <= 0 or low >= 0):
        reason = f"worse by {drop:.4f}, which is not yet significant"
        return _Ruling("inconclusive", reason, _growth_to_fail(evidence, tests, losses_to_fail))
    return _Ruling("pass")


def _ruling_on_gain(evidence: Evidence, min_gain: float) -> _Ruling:
    """Return "pass" if the gain's whole interval is above `min_gain`, and else "inconclusive"."""
    if (least := -evidence.largest_drop) > min_gain:
        return _Ruling("pass")
    reason = f"could have gained as little as {least:z.4f}, where {min_gain:g} is required"
    return _Ruling("inconclusive", reason, _growth_to_clear(evidence, -min_gain))


def _is_clear_of_limits(rule: Rule, lowest: float, highest: float) -> bool:
    """Tell whether an interval lies wholly within the policy's minimum and maximum for a metric."""
    return (rule.floor is None or lowest >= rule.floor) and (
        rule.ceiling is None or highest <= rule.ceiling
    )


def _growth_to_fail(evidence: Evidence, tests: int, losses_to_fail: int) -> float:
    """Estimate by what factor the sample must grow for the present drop to be significant."""
    difference, z = evidence.difference, critical_z(ALPHA / tests / evidence.stage.planned)
    by_noise = (z * difference.stderr / evidence.drop) ** 2
    return max(by_noise, losses_to_fail * difference.step / evidence.drop)


def _growth_to_clear(evidence: Evidence, allowed_drop: float) -> float:
    """Estimate how many times more items would show that the drop is within `allowed_drop`."""
    if (room := allowed_drop - evidence.drop) <= ROUNDING:
        return math.inf
    # One part of the interval shrinks with the root of the sample's size, the rest with its size.
    noise = critical_z(evidence.stage.alpha) * evidence.difference.stderr
    rest = max(0.0, evidence.largest_drop - evidence.drop - noise)
    return ((noise + math.sqrt(noise**2 + 4 * room * rest)) / (2 * room)) ** 2


def _withhold_if_guessing(
    all_evidence: Sequence[Evidence], findings: list[Finding]
) -> list[Finding]:
    """Turn "pass" into "inconclusive" if the baseline is no better than chance on every metric."""
    gated = [e for e, finding in zip(all_evidence, findings, strict=True) if finding.verdict]
    if not all(evidence.rewards_guessing for evidence in gated):
        return findings
    reason = "the baseline is not above chance, so a model that guesses could pass"
    return [
        replace(f, verdict="inconclusive", reason=reason) if f.verdict == "pass" else f
        for f in findings
    ]


def _as_finding(
    evidence: Evidence, ruling: _Ruling, p_holm: float, tests: int, could_fail: bool
) -> Finding:
    """Combine a metric's measured difference and its verdict into the record that is reported."""
    metric, difference = evidence.metric, evidence.difference
    detectable = math.nan
    if could_fail and not math.isnan(p_holm):
        detectable = difference.smallest_detectable(tests * evidence.stage.planned)
    return Finding(
        metric=metric.name,
        label=metric.label,
        is_fraction=metric.range == (0, 1),
        relation=evidence.relation,
        headline=metric.headline,
        higher_is_better=metric.higher_is_better,
        unit=metric.unit,
        paired=difference.paired,
        unpaired=difference.unpaired,
        baseline=difference.baseline,
        candidate=difference.candidate,
        difference=difference.value,
        low=difference.low,
        high=difference.high,
        p=min(difference.p * (ALPHA / evidence.stage.alpha), 1.0),
        p_holm=p_holm,
        detectable_drop=detectable,
        rule=evidence.rule,
        verdict=ruling.verdict,
        reason=ruling.reason,
        items_needed=_items_needed(difference.paired, ruling.growth),
    )


def _items_needed(paired: int, growth: float) -> int | None:
    """Return the current number of items times `growth`, rounded up, or None if infinite."""
    if not math.isfinite(growth):
        return None
    items = max(paired + 1, math.ceil(paired * growth))
    unit = 10 ** max(0, len(str(items)) - 2)
    return int(math.ceil(items / unit) * unit)
