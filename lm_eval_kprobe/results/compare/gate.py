"""Turns differences and rules into verdicts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from lm_eval_kprobe.results.compare.policy import Rule
from lm_eval_kprobe.stats.metrics import Metric
from lm_eval_kprobe.stats.paired import Difference
from lm_eval_kprobe.stats.significance import ALPHA, holm

Verdict = Literal["pass", "inconclusive", "fail"]

# So that 0.52 - 0.50 does not count as more than a tolerance of 0.02.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Evidence:
    metric: Metric
    rule: Rule
    difference: Difference
    own_value: float
    """The candidate's value on all its items, paired or not. Floors and ceilings hold for it."""
    unscored: int = 0
    """Items that the baseline scored and the candidate did not."""

    @property
    def is_tested(self) -> bool:
        """Whether a significant drop fails the gate, and so whether Holm's correction counts it."""
        return self.metric.headline or self.rule.tolerance is not None


@dataclass(frozen=True)
class Finding:
    """All that is reported of one metric. The fields are those of the JSON output."""

    metric: str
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


def judge(all_evidence: Sequence[Evidence]) -> list[Finding]:
    """Judge the metrics of all tasks together, as one family of tests."""
    adjusted = holm([e.difference.p if e.is_tested else math.nan for e in all_evidence])
    tests = sum(not math.isnan(p) for p in adjusted)
    return [_finding(e, p_holm, tests) for e, p_holm in zip(all_evidence, adjusted, strict=True)]


def overall(findings: Iterable[Finding]) -> Verdict:
    verdicts = {finding.verdict for finding in findings}
    return (
        "fail" if "fail" in verdicts else "inconclusive" if "inconclusive" in verdicts else "pass"
    )


def _finding(evidence: Evidence, p_holm: float, tests: int) -> Finding:
    metric, difference = evidence.metric, evidence.difference
    verdict, reason = _verdict(evidence, p_holm)
    return Finding(
        metric=metric.name,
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
        detectable_drop=math.nan if math.isnan(p_holm) else difference.smallest_detectable(tests),
        rule=evidence.rule,
        verdict=verdict,
        reason=reason,
    )


def _verdict(evidence: Evidence, p_holm: float) -> tuple[Verdict | None, str | None]:
    rule, difference, value = evidence.rule, evidence.difference, evidence.own_value
    drop, largest_drop = (
        (-difference.value, -difference.low)
        if evidence.metric.higher_is_better
        else (difference.value, difference.high)
    )
    if p_holm <= ALPHA and drop > (rule.tolerance or 0) + _ROUNDING:
        beyond = f", beyond the tolerance of {rule.tolerance:g}" if rule.tolerance else ""
        return "fail", f"significantly worse, by {drop:.4f}{beyond}"
    if rule.floor is not None and value < rule.floor - _ROUNDING:
        return "fail", f"{value:.4f} is below the floor of {rule.floor:g}"
    if rule.ceiling is not None and value > rule.ceiling + _ROUNDING:
        return "fail", f"{value:.4f} is above the ceiling of {rule.ceiling:g}"

    has_limit = rule.floor is not None or rule.ceiling is not None
    if evidence.unscored and (has_limit or evidence.is_tested):
        return "inconclusive", f"{evidence.unscored:,} of the baseline's items were not scored"
    if has_limit and math.isnan(value):
        return "inconclusive", "these items do not define the metric"
    if rule.tolerance is not None and math.isnan(largest_drop):
        return "inconclusive", "these items do not define an interval"
    if rule.tolerance is not None and largest_drop > rule.tolerance:
        return "inconclusive", (
            f"could be worse by {largest_drop:.4f}, beyond the tolerance of {rule.tolerance:g}"
        )
    return "pass" if has_limit or not math.isnan(p_holm) else None, None
