"""Says in one line whether a candidate may ship, and why."""

from dataclasses import replace

from lm_eval_kprobe.results.compare.comparison import Comparison
from lm_eval_kprobe.results.compare.gate import Finding
from lm_eval_kprobe.results.compare.reasons import reasons

_ADVICE = {"pass": "ready to ship", "fail": "do not ship", "inconclusive": "do not ship yet"}


def summarised(comparison: Comparison) -> Comparison:
    """Return the comparison with its `summary` filled in."""
    return replace(comparison, summary=[verdict_line(comparison), *reasons(comparison)])


def verdict_line(comparison: Comparison) -> str:
    """Return the verdict, what to do about it, and its main reason."""
    verdict, reason = comparison.verdict, _main_reason(comparison)
    if verdict == "pass" and not _findings_on_keeping(comparison):
        return f"PASS. {reason} Nothing tested what it lost: add kprobe-core to --tasks."
    advice = "" if comparison.pair else f": {_ADVICE[verdict]}"
    return f"{verdict.upper()}{advice}. {reason}"


def models_line(comparison: Comparison) -> str:
    """Name the two models."""
    return f"Candidate: {comparison.candidate.model}. Baseline: {comparison.baseline.model}."


def _findings_on_keeping(comparison: Comparison) -> list[Finding]:
    """Return the gated findings of the tasks that the candidate was not meant to learn."""
    return [
        finding
        for task, finding in comparison.gated_findings
        if all(other.rule.min_gain is None for other in task.findings)
    ]


def _main_reason(comparison: Comparison) -> str:
    """Say in one sentence what the candidate learned and lost, or why nothing is decided."""
    gated = [finding for _, finding in comparison.gated_findings]
    gains = {f.verdict for f in gated if f.rule.min_gain is not None}
    failed = [f for f in gated if f.rule.min_gain is None and f.verdict == "fail"]
    drops = [finding for finding in failed if not finding.misses_limit]
    if comparison.chat and comparison.chat.verdict == "fail":
        return "The candidate no longer works as a chat model."
    if not gated:
        return "No metric was gated, so nothing was tested. Give a metric a rule with --policy."
    clauses = []
    if "fail" in gains:
        clauses.append("did not learn enough")
    elif gains == {"pass"}:
        clauses.append("learned what was required")
    if any(finding.higher_is_better for finding in drops):
        clauses.append("lost knowledge that the baseline has")
    elif drops:
        clauses.append(f'has a higher "{drops[0].label}" score than the baseline, which is worse')
    elif failed:
        clauses.append("misses a limit of the policy")
    elif comparison.verdict == "inconclusive":
        if any(task.causes.missing_replies for task in comparison.tasks):
            return "Replies are missing, and the others are not enough for a pass."
        clauses.append("has not failed, but the evidence is too thin for a pass")
    elif comparison.verdict == "pass" and (others := _findings_on_keeping(comparison)):
        is_bounded = all(f.rule.given() for f in others)
        clauses.append(
            "kept what the baseline knows, within the tolerances"
            if is_bounded
            else "shows no loss, though only a tolerance could rule one out"
        )
    conjunction = ", but it " if gains == {"pass"} and failed else " and "
    return f"The candidate {conjunction.join(clauses)}."
