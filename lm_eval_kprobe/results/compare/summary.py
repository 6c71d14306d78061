"""Says in plain words whether a candidate may ship, and what it learned, lost and kept."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lm_eval_kprobe.results.compare.comparison import Comparison, TaskComparison
from lm_eval_kprobe.results.compare.explanation import RelationChange, describe_changes
from lm_eval_kprobe.results.compare.gate import Finding
from lm_eval_kprobe.results.names import relation_name
from lm_eval_kprobe.results.text import shortened
from lm_eval_kprobe.stats.intervals import ALPHA
from lm_eval_kprobe.stats.metrics import LOGP

_Found = tuple[TaskComparison, Finding]

_ADVICE = {"pass": "ready to ship", "fail": "do not ship", "inconclusive": "do not ship yet"}
# With the verdict, the models' names and the blank lines between them, these make 15 lines.
_MOST_REASONS = 11
_MOST_OF_A_KIND = 3
_MOST_KEPT_LINES = 6
_FEWEST_IN_RELATION = 4
_NO_CHANGE = 1e-4


def summarised(comparison: Comparison) -> Comparison:
    """Return the comparison with its `summary` filled in."""
    return replace(comparison, summary=[_verdict_line(comparison), *_reasons(comparison)])


def _verdict_line(comparison: Comparison) -> str:
    """Return the verdict, what to do about it, and its main reason."""
    verdict, reason = comparison.verdict, _main_reason(comparison)
    if verdict == "pass" and not _findings_on_keeping(comparison):
        return f"PASS. {reason} Nothing tested what it lost: add kprobe-core to --tasks."
    advice = "" if comparison.pair else f": {_ADVICE[verdict]}"
    return f"{verdict.upper()}{advice}. {reason}"


def _findings_on_keeping(comparison: Comparison) -> list[Finding]:
    """Return the checked metrics that guard old knowledge: those of tasks with no required gain."""
    return [
        finding
        for task, finding in comparison.gated_findings
        if all(other.rule.min_gain is None for other in task.findings)
    ]


def _main_reason(comparison: Comparison) -> str:
    """Return one sentence that gives the main reason for the pass, fail or inconclusive verdict."""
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


def _reasons(comparison: Comparison) -> list[str]:
    """Return the summary's bullet points: which scores rose, fell or held, most important first."""
    gated = comparison.gated_findings
    gains = [(task, f) for task, f in gated if f.rule.min_gain is not None]
    others = [(task, f) for task, f in gated if f.rule.min_gain is None]
    lost, undecided, kept = (
        [(task, f) for task, f in others if f.verdict == verdict]
        for verdict in ("fail", "inconclusive", "pass")
    )
    chat = comparison.chat
    lines = [
        *([f"Chat: {chat.reason}"] if chat and chat.verdict != "pass" else []),
        *_missing_replies(comparison.tasks),
        *_first_few([_describe_gain(*found) for found in gains]),
        *_describe_losses(lost, undecided),
        *_describe_undecided(undecided, briefly=comparison.verdict == "fail"),
        *_describe_kept(kept, briefly=comparison.verdict != "pass"),
        *([f"Chat: {chat.reason}"] if chat and chat.verdict == "pass" else []),
    ]
    closing = list(_describe_sides(comparison))
    return lines[: _MOST_REASONS - len(closing)] + closing


def _missing_replies(tasks: Sequence[TaskComparison]) -> Iterator[str]:
    """Yield a line for each side that lacks replies, with the cause."""
    for side in ("baseline", "candidate"):
        own = [m for task in tasks for m in task.causes.missing_replies if m.side == side]
        if not own:
            continue
        cause = (
            "They were empty, cut off, filtered or errors. Repeat the check once the model replies."
        )
        if thinking := sum(missing.cut_off_thinking for missing in own):
            cause = f"It was cut off while thinking in {thinking:,}: raise the option max_tokens."
        replies = sum(missing.replies for missing in own)
        yield f"No reply: {replies:,} of the {side}'s replies are missing. {cause}"


def _describe_gain(task: TaskComparison, finding: Finding) -> str:
    """Say whether a metric with a `min_gain` made that gain."""
    assert finding.rule.min_gain is not None
    required = f"A gain of {_format_difference(finding, finding.rule.min_gain)} is required"
    if finding.verdict == "inconclusive":
        return (
            f"Undecided: {_describe_change(task, finding)}. {required}. {_why_undecided(finding)}"
        )
    if finding.verdict == "pass":
        return f"Learned: {_describe_change(task, finding)}. {required}."
    limit = _describe_limit(finding) if finding.misses_limit else f" {required}."
    return f"Not learned: {_describe_change(task, finding)}.{limit}"


def _describe_losses(failed: Sequence[_Found], undecided: Sequence[_Found]) -> Iterator[str]:
    """Yield a line for each failed metric, then the relations and an item that got worse."""
    # A policy may fail `logp` for a floor, which the line on probabilities would not explain.
    unlikely = [(task, f) for task, f in failed if f.metric == LOGP and not f.misses_limit]
    scores = [(task, f) for task, f in failed if f.metric != LOGP or f.misses_limit]
    # A task stops at its first failure, which may leave a clear drop in its headline undecided.
    scores += [(t, f) for t, f in undecided if _has_failed(t) and f.headline and _is_clear_drop(f)]
    scores.sort(key=lambda found: -abs(found[1].difference / (found[1].baseline or 1)))
    lines = []
    for task, finding in scores:
        opening = "Lost" if finding.higher_is_better else "Worse"
        lines.append(f"{opening}: {_describe_change(task, finding)}.{_describe_limit(finding)}")
    yield from _first_few(lines)
    if unlikely:
        ratio = math.exp(-min(finding.difference for _, finding in unlikely))
        yield (
            f"Lost: the right answers became less likely in {_list_titles(unlikely)}. At worst, "
            f"they are {ratio:,.{0 if ratio >= 10 else 1}f} times less likely per token."
        )
    if tasks := [task for task, _ in (*scores, *unlikely) if task.changes.lost]:
        yield from _locate_loss(next((t for t in tasks if t.changes.relations), tasks[0]))


def _has_failed(task: TaskComparison) -> bool:
    """Tell whether any of a task's metrics got the verdict "fail"."""
    return any(finding.verdict == "fail" for finding in task.findings)


def _is_clear_drop(finding: Finding) -> bool:
    """Tell whether the candidate is significantly worse in a metric, before Holm's correction."""
    return finding.p <= ALPHA and (finding.difference < 0) == finding.higher_is_better


def _locate_loss(task: TaskComparison) -> Iterator[str]:
    """Yield sentences that name the relations in which a task lost most, and one lost item."""
    metric = next(finding for finding in task.metrics if finding.metric == task.changes.metric)
    sign = 1 if metric.higher_is_better else -1
    # In a relation of very few items, a loss is mostly luck.
    large = [change for change in task.changes.relations if change.paired >= _FEWEST_IN_RELATION]
    worse = [change for change in large if sign * change.difference < 0]
    # By the number of items lost, since the largest differences are those of the least relations.
    worse.sort(key=lambda change: sign * change.difference * change.paired)
    if worse:
        yield f'Most was lost in "{task.title}", on {_list_relations(metric, worse)}.'
    if (top := next(iter(task.causes.takeovers), None)) and top.relation and top.answer:
        yield (
            f'The candidate answers "{shortened(top.answer)}" to {top.candidate:,} of the '
            f'{top.items:,} questions on "{relation_name(top.relation)}".'
        )
    if examples := task.changes.lost_examples:
        # Under several wordings, an item can lose credit while its first answer stays the same.
        telling = (e for e in examples if e.baseline.prediction != e.candidate.prediction)
        item = next(telling, examples[0])
        before, after = (
            "nothing" if answer.prediction is None else f'"{shortened(answer.prediction)}"'
            for answer in (item.baseline, item.candidate)
        )
        yield (
            f'For example, asked "{shortened(item.question)}", the baseline chose {before} and the '
            f"candidate {after}."
        )


def _describe_undecided(undecided: Sequence[_Found], *, briefly: bool) -> Iterator[str]:
    """Yield a line for each inconclusive metric or, `briefly`, one for them all."""
    if briefly:
        if unfailed := [(task, finding) for task, finding in undecided if not _has_failed(task)]:
            yield f"Undecided: {_list_titles(unfailed)}."
    else:
        yield from _first_few(
            [f"Undecided: {_describe_change(t, f)}. {_why_undecided(f)}" for t, f in undecided]
        )


def _why_undecided(finding: Finding) -> str:
    """Say how many items an inconclusive metric needs, or why no number would do."""
    if finding.items_needed is None:
        return f"It cannot pass: {finding.reason}."
    return f"It takes about {finding.items_needed:,} items to tell; there are {finding.paired:,}."


def _describe_kept(passed: Sequence[_Found], *, briefly: bool) -> Iterator[str]:
    """Yield lines on the tasks that passed, warning of any relation there that fell by half."""
    whole = [
        (task, finding)
        for task, finding in passed
        if finding.metric == task.changes.metric and finding.relation is None
        if all(f.verdict in ("pass", None) for f in task.findings)
    ]
    for task, finding in whole:
        if collapsed := task.causes.collapsed:
            yield f'Warning: "{task.title}" collapsed in {_list_relations(finding, collapsed)}.'
    better = [(t, f) for t, f in whole if f.p <= ALPHA and not _is_clear_drop(f)]
    for opening, own in (
        ("Kept and improved", better),
        ("Kept", [w for w in whole if w not in better]),
    ):
        if not briefly and len(whole) <= _MOST_KEPT_LINES:
            yield from (f"{opening}: {_describe_change(*found)}." for found in own)
        elif own:
            yield f"{opening}: {_list_titles(own)}."


def _describe_sides(comparison: Comparison) -> Iterator[str]:
    """Yield what the models differ in, and a warning if they score exactly alike."""
    if comparison.differences:
        yield f"The two models differ in: {describe_changes(comparison.differences)}."
    has_moved = any(
        task.causes.answers_changed or task.causes.missing_replies or abs(f.difference) > _NO_CHANGE
        for task in comparison.tasks
        for f in task.metrics
    )
    if comparison.tasks and not has_moved:
        yield "No score changed. Make sure that the candidate is the model that you meant."


def _describe_limit(finding: Finding) -> str:
    """Return a sentence, with a leading space, on the limit that a metric failed. Else empty."""
    rule = finding.rule
    if finding.verdict != "fail":
        return ""
    if finding.misses_limit:
        bound, limit = ("least", rule.floor) if finding.higher_is_better else ("most", rule.ceiling)
        assert limit is not None
        return f" It must be at {bound} {_format_value(finding, limit)}."
    if rule.tolerance:
        return f" The tolerance is {_format_difference(finding, rule.tolerance)}."
    return " That is more than luck explains."


def _describe_change(task: TaskComparison, finding: Finding) -> str:
    """Describe a finding as "TASK. METRIC went from A to B"."""
    where = f'"{task.title}"'
    if finding.relation is not None:
        where += f', for "{relation_name(finding.relation)}"'
    label = finding.label
    score = label[:1].upper() + label[1:] if finding.higher_is_better else f'The "{label}" score'
    if math.isnan(finding.difference):
        return f"{where}. {score} was not measured"
    return f"{where}. {score} went {_format_move(finding, finding)}"


def _list_relations(metric: Finding, changes: Sequence[RelationChange]) -> str:
    """List the first few relations by name, each with its scores and its number of items."""
    return ", ".join(
        f'"{relation_name(c.relation)}" ({c.paired:,} items, {_format_move(metric, c)})'
        for c in changes[:_MOST_OF_A_KIND]
    )


def _format_move(metric: Finding, change: Finding | RelationChange) -> str:
    """Write a change as "from A to B", in the units of `metric`."""
    before, after = (_format_value(metric, value) for value in (change.baseline, change.candidate))
    return f"from {before} to {after}"


def _format_value(metric: Finding, value: float) -> str:
    """Format a value of the metric, as a percentage if it is a fraction."""
    return f"{value:.1%}" if metric.is_fraction else f"{value:.3f}"


def _format_difference(metric: Finding, difference: float) -> str:
    """Format a difference in the metric, in points if it is a fraction."""
    return f"{100 * difference:g} points" if metric.is_fraction else f"{difference:g}"


def _list_titles(found: Sequence[_Found]) -> str:
    """Name the tasks of some findings, or just count them if they are many."""
    titles = list({task.task: f'"{task.title}"' for task, _ in found}.values())
    return f"{len(titles)} tasks" if titles[_MOST_OF_A_KIND:] else ", ".join(titles)


def _first_few(lines: Sequence[str]) -> list[str]:
    """Return the first three lines, with a note on the last of how many were left out."""
    shown = list(lines[:_MOST_OF_A_KIND])
    if more := len(lines) - len(shown):
        shown[-1] += f" The statistics list {more} more."
    return shown
