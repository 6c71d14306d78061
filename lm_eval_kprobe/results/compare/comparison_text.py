"""Writes a comparison as words and tables, for a terminal or a pull request."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape

from lm_eval_kprobe.results.compare.comparison import Comparison, TaskComparison
from lm_eval_kprobe.results.compare.explanation import (
    Causes,
    Changes,
    GradedAnswer,
    ItemChange,
    RelationChange,
)
from lm_eval_kprobe.results.compare.gate import Finding
from lm_eval_kprobe.results.text import Block, Grid, markdown, markdown_text, number, printable

_RELATIONS_SHOWN = 5
_LONGEST_TEXT = 120
_VALUE_HEADERS = ("baseline", "candidate", "difference", "95% interval")


def conclusion(comparison: Comparison) -> str:
    """Return the verdict in one line."""
    counts = Counter(finding.verdict for _, finding in _gated_findings(comparison))
    if not counts:
        return "PASS, but no metric was gated."
    return (
        f"{comparison.verdict.upper()}. Gated metrics: {counts['fail']} failed, "
        f"{counts['inconclusive']} inconclusive, {counts['pass']} passed."
    )


def summary(comparison: Comparison) -> Iterator[Block]:
    """Yield the runs, the gated metrics, and why any of them did not pass."""
    for role, side in (("Baseline", comparison.baseline), ("Candidate", comparison.candidate)):
        yield f"{role}: {side.model} ({side.file})" if side.file else f"{role}: {side.model}"
    gated = _gated_findings(comparison)
    if gated:
        rows = [
            (
                task,
                _metric_name(f),
                *_value_cells(f),
                _interval(f),
                _format_p(f.p_holm),
                _margin(f),
                f.verdict or "",
            )
            for task, f in gated
        ]
        yield Grid(("task", "metric", *_VALUE_HEADERS, "Holm p", "margin", "verdict"), rows)
        yield (
            "The margin is the tolerance or, after ~, about the smallest drop that this sample "
            "could have shown."
        )
    scored = sum(task.items_scored for task in comparison.tasks)
    total = sum(task.items_total for task in comparison.tasks)
    if scored < total:
        yield f"Scored {scored:,} of {total:,} items ({scored / total:.1%})."
    yield from (f"Note: {note}" for note in comparison.notes)
    for task in comparison.tasks:
        yield from (
            f"{task.task} {_metric_name(f)}: {_reason(f)}" for f in task.findings if f.reason
        )
        if any(finding.reason for finding in task.findings):
            yield from (f"{task.task}: {cause}" for cause in _describe_answers(task.causes))
        if task.causes.collapsed:
            drops = [
                f"{c.relation} from {c.baseline:.2f} to {c.candidate:.2f}"
                for c in task.causes.collapsed
            ]
            yield f"{task.task}: Relations that collapsed: {_join_first_few(drops)}."


def details(task: TaskComparison) -> Iterator[Block]:
    """Yield all of a task's metrics, and where the task moved."""
    yield Grid(
        ("metric", *_VALUE_HEADERS, "p", f"{task.metrics[0].unit}s"),
        [
            (_metric_name(f), *_value_cells(f), _interval(f), _format_p(f.p), f"{f.paired:,}")
            for f in task.metrics
        ],
    )
    yield from _describe_answers(task.causes)
    yield from _describe_changes(task.changes)


def as_markdown(comparison: Comparison) -> str:
    """Write the verdict and the summary, and then each task's details, folded."""
    parts = [f"### {markdown_text(conclusion(comparison))}", markdown(summary(comparison))]
    for task in comparison.tasks:
        title = f"<details><summary>{escape(printable(task.task))}</summary>"
        parts += [title, markdown(details(task)), "</details>"]
    return "\n\n".join(parts) + "\n"


def _gated_findings(comparison: Comparison) -> list[tuple[str, Finding]]:
    return [(task.task, f) for task in comparison.tasks for f in task.findings if f.verdict]


def _metric_name(finding: Finding) -> str:
    name = finding.metric if finding.relation is None else f"{finding.metric} in {finding.relation}"
    return name if finding.higher_is_better else f"{name} (lower is better)"


def _reason(finding: Finding) -> str:
    if finding.items_needed is None:
        return f"{finding.reason}."
    return (
        f"{finding.reason}. About {finding.items_needed:,} items would settle it; "
        f"there are {finding.paired:,}."
    )


def _describe_answers(causes: Causes) -> Iterator[str]:
    if causes.answers_changed > 0:
        yield f"{causes.answers_changed:.1%} of the answers changed."
    phrases = [
        ("a tie" if t.answer is None else f'"{_shortened(t.answer)}"')
        + (f" in {t.relation}" if t.relation else "")
        + f" from {t.baseline:,} to {t.candidate:,} of {t.items:,}"
        for t in causes.takeovers
    ]
    if phrases:
        yield f"Answers that took over: {_join_first_few(phrases)}."


def _join_first_few(phrases: Sequence[str]) -> str:
    more = [f"and {len(phrases) - _RELATIONS_SHOWN:,} more"] if phrases[_RELATIONS_SHOWN:] else []
    return "; ".join([*phrases[:_RELATIONS_SHOWN], *more])


def _value_cells(change: Finding | RelationChange) -> tuple[str, ...]:
    return number(change.baseline), number(change.candidate), number(change.difference, "+.3f")


def _interval(finding: Finding) -> str:
    return "n/a" if math.isnan(finding.low) else f"{finding.low:+.3f} to {finding.high:+.3f}"


def _format_p(p: float) -> str:
    return "<0.001" if p < 0.001 else number(p)


def _margin(finding: Finding) -> str:
    if finding.rule.tolerance is not None:
        return f"{finding.rule.tolerance:g}"
    if math.isnan(finding.p_holm):
        return ""
    drop = finding.detectable_drop
    return "too few items" if math.isnan(drop) else f"~{drop:.3f}"


def _describe_changes(changes: Changes) -> Iterator[Block]:
    yield f"By {changes.metric}, items lost: {changes.lost:,}; gained: {changes.gained:,}."
    if shown := changes.relations[:_RELATIONS_SHOWN]:
        rows = [(c.relation, *_value_cells(c), f"{c.paired:,}") for c in shown]
        title = f"moved most ({len(shown)} of {len(changes.relations)})"
        yield Grid((title, "baseline", "candidate", "difference", "items"), rows)
    yield from _example_table("lost", changes.lost_examples)
    yield from _example_table("gained", changes.gained_examples)


def _example_table(title: str, items: Sequence[ItemChange]) -> Iterator[Grid]:
    rows = [
        (
            _shortened(item.question),
            _shortened(item.gold),
            _format_answer(item.baseline),
            _format_answer(item.candidate),
        )
        for item in items
    ]
    if rows:
        yield Grid((title, "gold", "baseline", "candidate"), rows)


def _format_answer(answer: GradedAnswer) -> str:
    text = "(tie)" if answer.prediction is None else _shortened(answer.prediction)
    return text if answer.credit in (0, 1) else f"{text} ({answer.credit:.2f})"


def _shortened(text: str) -> str:
    """Cut the middle out of a long text. Its end is what tells two sentences apart."""
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}...{text[-half:]}"
