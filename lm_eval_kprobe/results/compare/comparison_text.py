"""A comparison in words and tables, the same for a terminal and for a pull request."""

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
    counts = Counter(finding.verdict for _, finding in _gated(comparison))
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
    gated = _gated(comparison)
    if gated:
        rows = [
            (task, _name(f), *_values(f), _p(f.p_holm), _margin(f), f.verdict or "")
            for task, f in gated
        ]
        yield Grid(("task", "metric", *_VALUE_HEADERS, "Holm p", "margin", "verdict"), rows)
        yield (
            "The margin is the tolerance or, after ~, about the smallest drop that this sample "
            "could have shown."
        )
    scored, total = map(
        sum, zip(*((t.items_scored, t.items_total) for t in comparison.tasks), strict=True)
    )
    if scored < total:
        yield f"Scored {scored:,} of {total:,} items ({scored / total:.1%})."
    yield from (f"Note: {note}" for note in comparison.notes)
    for task in comparison.tasks:
        yield from (f"{task.task} {_name(f)}: {_reason(f)}" for f in task.findings if f.reason)
        if any(finding.reason for finding in task.findings):
            yield from (f"{task.task}: {cause}" for cause in _answers(task.causes))
        if task.causes.collapsed:
            yield f"{task.task}: {_collapsed(task.causes.collapsed)}"


def details(task: TaskComparison) -> Iterator[Block]:
    """Yield all of a task's metrics, and where the task moved."""
    yield Grid(
        ("metric", *_VALUE_HEADERS, "p", f"{task.metrics[0].unit}s"),
        [(_name(f), *_values(f), _p(f.p), f"{f.paired:,}") for f in task.metrics],
    )
    yield from _answers(task.causes)
    yield from _changes(task.changes)


def as_markdown(comparison: Comparison) -> str:
    parts = [f"### {markdown_text(conclusion(comparison))}", markdown(summary(comparison))]
    for task in comparison.tasks:
        title = f"<details><summary>{escape(printable(task.task))}</summary>"
        parts += [title, markdown(details(task)), "</details>"]
    return "\n\n".join(parts) + "\n"


def _gated(comparison: Comparison) -> list[tuple[str, Finding]]:
    return [(task.task, f) for task in comparison.tasks for f in task.findings if f.verdict]


def _name(finding: Finding) -> str:
    name = finding.metric if finding.relation is None else f"{finding.metric} in {finding.relation}"
    return name if finding.higher_is_better else f"{name} (lower is better)"


def _reason(finding: Finding) -> str:
    if finding.items_needed is None:
        return f"{finding.reason}."
    return (
        f"{finding.reason}. About {finding.items_needed:,} items would settle it; "
        f"there are {finding.paired:,}."
    )


def _answers(causes: Causes) -> Iterator[str]:
    if causes.answers_changed > 0:
        yield f"{causes.answers_changed:.1%} of the answers changed."
    phrases = [
        ("a tie" if t.answer is None else f'"{_short(t.answer)}"')
        + (f" in {t.relation}" if t.relation else "")
        + f" from {t.baseline:,} to {t.candidate:,} of {t.items:,}"
        for t in causes.takeovers
    ]
    if phrases:
        yield f"Answers that took over: {_listed(phrases)}."


def _collapsed(relations: Sequence[RelationChange]) -> str:
    phrases = [f"{c.relation} from {c.baseline:.2f} to {c.candidate:.2f}" for c in relations]
    return f"Relations that collapsed: {_listed(phrases)}."


def _listed(phrases: Sequence[str]) -> str:
    more = [f"and {len(phrases) - _RELATIONS_SHOWN:,} more"] if phrases[_RELATIONS_SHOWN:] else []
    return "; ".join([*phrases[:_RELATIONS_SHOWN], *more])


def _values(f: Finding) -> tuple[str, ...]:
    interval = "n/a" if math.isnan(f.low) else f"{f.low:+.3f} to {f.high:+.3f}"
    return number(f.baseline), number(f.candidate), number(f.difference, "+.3f"), interval


def _p(p: float) -> str:
    return "<0.001" if p < 0.001 else number(p)


def _margin(finding: Finding) -> str:
    if finding.rule.tolerance is not None:
        return f"{finding.rule.tolerance:g}"
    if math.isnan(finding.p_holm):
        return ""
    drop = finding.detectable_drop
    return "too few items" if math.isnan(drop) else f"~{drop:.3f}"


def _changes(changes: Changes) -> Iterator[Block]:
    yield f"By {changes.metric}, items lost: {changes.lost:,}; gained: {changes.gained:,}."
    if shown := changes.relations[:_RELATIONS_SHOWN]:
        rows = [
            (
                c.relation,
                *map(number, (c.baseline, c.candidate)),
                f"{c.difference:+.3f}",
                f"{c.paired:,}",
            )
            for c in shown
        ]
        title = f"moved most ({len(shown)} of {len(changes.relations)})"
        yield Grid((title, "baseline", "candidate", "difference", "items"), rows)
    yield from _examples("lost", changes.lost_examples)
    yield from _examples("gained", changes.gained_examples)


def _examples(title: str, items: Sequence[ItemChange]) -> Iterator[Grid]:
    rows = [
        (_short(item.question), _short(item.gold), _answer(item.baseline), _answer(item.candidate))
        for item in items
    ]
    if rows:
        yield Grid((title, "gold", "baseline", "candidate"), rows)


def _answer(answer: GradedAnswer) -> str:
    text = "(tie)" if answer.prediction is None else _short(answer.prediction)
    return text if answer.credit in (0, 1) else f"{text} ({answer.credit:.2f})"


def _short(text: str) -> str:
    """Cut the middle out of a long text. Its end is what tells two sentences apart."""
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}...{text[-half:]}"
