"""Turns differences and rules into verdicts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

from lm_eval_kprobe.results.compare.evidence import Evidence, UnsureRule
from lm_eval_kprobe.results.compare.policy import Rule
from lm_eval_kprobe.stats.intervals import critical_z
from lm_eval_kprobe.stats.significance import ALPHA, holm

Verdict = Literal["pass", "inconclusive", "fail"]

LARGE_DROP = 0.1
# So that 0.52 - 0.50 does not count as more than a tolerance of 0.02.
ROUNDING = 1e-12


@dataclass(frozen=True)
class Finding:
    """One metric's values, statistics and verdict. The fields are those of the JSON output."""

    metric: str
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
    p_holm: float
    detectable_drop: float
    rule: Rule
    verdict: Verdict | None
    """None for a metric that is not gated."""
    reason: str | None
    items_needed: int | None
    """About how many items in all would settle an inconclusive verdict, if any number would."""


@dataclass(frozen=True)
class _Ruling:
    """A verdict and its reason."""

    verdict: Verdict | None
    reason: str | None = None
    growth: float = math.inf
    """The factor by which the sample would have to grow to settle it."""


def judge(by_task: Mapping[str, Sequence[Evidence]]) -> dict[str, list[Finding]]:
    """Give each metric of each task its verdict. All tasks are one family of tests."""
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
    """Return the worst verdict among the findings."""
    verdicts = {finding.verdict for finding in findings}
    return (
        "fail" if "fail" in verdicts else "inconclusive" if "inconclusive" in verdicts else "pass"
    )


def _failing_ruling(evidence: Evidence, p_holm: float) -> _Ruling | None:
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
    return None


def _pass_or_inconclusive(evidence: Evidence, tests: int, could_fail: bool) -> _Ruling:
    """Rule on a metric that has not failed: only evidence lets it pass."""
    rule, drop, largest_drop = evidence.rule, evidence.drop, evidence.largest_drop
    low, high = evidence.difference.low, evidence.difference.high
    if not (evidence.is_tested or evidence.has_floor_or_ceiling):
        return _Ruling(None)
    if evidence.obstacle:
        return _Ruling("inconclusive", evidence.obstacle)
    if math.isnan(evidence.candidate_value):
        return _Ruling("inconclusive", "these items do not define the metric")
    if evidence.candidate_interval and not _is_clear_of_limits(rule, *evidence.candidate_interval):
        return _Ruling("inconclusive", "the items so far leave it near its limit")
    if not evidence.is_tested:
        return _Ruling("pass")

    losses_to_fail = math.ceil(math.log2(2 * max(tests, 1) * evidence.stage.planned / ALPHA))
    if rule.tolerance is not None:
        if math.isnan(largest_drop):
            return _Ruling("inconclusive", "these items do not define an interval")
        if largest_drop > rule.tolerance:
            reason = f"could be worse by {largest_drop:.4f}, beyond the tolerance of"
            growth = (
                _growth_to_fail(evidence, tests, losses_to_fail)
                if drop > rule.tolerance + ROUNDING
                else _growth_to_pass(evidence, rule.tolerance)
            )
            return _Ruling("inconclusive", f"{reason} {rule.tolerance:g}", growth)
    elif not could_fail:
        growth = losses_to_fail / evidence.losable if evidence.losable else math.inf
        return _Ruling("inconclusive", "no result on these items could have failed", growth)
    elif drop >= LARGE_DROP - ROUNDING and (high < 0 or low > 0):
        reason = f"worse by {drop:.4f}, which is not yet significant"
        return _Ruling("inconclusive", reason, _growth_to_fail(evidence, tests, losses_to_fail))
    return _Ruling("pass")


def _is_clear_of_limits(rule: Rule, lowest: float, highest: float) -> bool:
    return (rule.floor is None or lowest >= rule.floor) and (
        rule.ceiling is None or highest <= rule.ceiling
    )


def _growth_to_fail(evidence: Evidence, tests: int, losses_to_fail: int) -> float:
    """Estimate by what factor the sample must grow for the present drop to be significant."""
    difference, z = evidence.difference, critical_z(ALPHA / tests / evidence.stage.planned)
    by_noise = (z * difference.stderr / evidence.drop) ** 2
    return max(by_noise, losses_to_fail * difference.step / evidence.drop)


def _growth_to_pass(evidence: Evidence, tolerance: float) -> float:
    """Estimate by what factor the sample must grow for the interval to clear the tolerance."""
    if (room := tolerance - evidence.drop) <= ROUNDING:
        return math.inf
    # One part of the interval shrinks with the root of the sample's size, the rest with its size.
    noise = critical_z(evidence.stage.alpha) * evidence.difference.stderr
    rest = max(0.0, evidence.largest_drop - evidence.drop - noise)
    return ((noise + math.sqrt(noise**2 + 4 * room * rest)) / (2 * room)) ** 2


def _withhold_if_guessing(
    all_evidence: Sequence[Evidence], findings: list[Finding]
) -> list[Finding]:
    """Withhold a pass that rests only on metrics which a model that knows nothing could match."""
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
    metric, difference = evidence.metric, evidence.difference
    detectable = math.nan
    if could_fail and not math.isnan(p_holm):
        detectable = difference.smallest_detectable(tests * evidence.stage.planned)
    return Finding(
        metric=metric.name,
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
        p=difference.p,
        p_holm=p_holm,
        detectable_drop=detectable,
        rule=evidence.rule,
        verdict=ruling.verdict,
        reason=ruling.reason,
        items_needed=_items_needed(difference.paired, ruling.growth),
    )


def _items_needed(paired: int, growth: float) -> int | None:
    """Return the size of the grown sample, rounded up to two digits since it is an estimate."""
    if not math.isfinite(growth):
        return None
    items = max(paired + 1, math.ceil(paired * growth))
    unit = 10 ** max(0, len(str(items)) - 2)
    return int(math.ceil(items / unit) * unit)
