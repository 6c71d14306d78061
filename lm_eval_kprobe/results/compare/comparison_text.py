"""Writes a comparison as words and tables, for a terminal or a pull request."""

import math
from collections import Counter
from collections.abc import Iterator
from html import escape

from lm_eval_kprobe.results.compare.comparison import Comparison, TaskComparison
from lm_eval_kprobe.results.compare.explanation import GradedAnswer, ItemChange, RelationChange
from lm_eval_kprobe.results.compare.gate import Finding
from lm_eval_kprobe.results.names import relation_name
from lm_eval_kprobe.results.text import (
    Block,
    Grid,
    join_first,
    markdown,
    markdown_text,
    number,
    printable,
    shortened,
)

_RELATIONS_SHOWN = 5
_FINDING_HEADERS = ("metric", "baseline", "candidate", "difference", "95% interval", "p")


def tally(comparison: Comparison) -> str:
    """Return the verdict, with the number of gated metrics that failed and passed."""
    counts = Counter(finding.verdict for _, finding in comparison.gated_findings)
    return (
        f"{comparison.verdict.upper()}. Gated metrics: {counts['fail']} failed, "
        f"{counts['inconclusive']} inconclusive, {counts['pass']} passed."
    )


def statistics(comparison: Comparison) -> Iterator[Block]:
    """Yield the gated metrics, why any of them did not pass, and the notes."""
    if gated := comparison.gated_findings:
        rows = [(task.task, *_finding_cells(f), _margin(f), f.verdict or "") for task, f in gated]
        yield Grid(("task", *_FINDING_HEADERS, "margin", "verdict"), rows)
        yield (
            "The margin is the tolerance; or, after +, the gain that is required; or, after ~, "
            "about the smallest drop that this sample could have shown. A drop is significant if "
            "p stays under 0.05 after Holm's correction for the number of gated metrics."
        )
    scored = sum(task.items_scored for task in comparison.tasks)
    total = sum(task.items_total for task in comparison.tasks)
    if scored < total:
        yield f"Scored {scored:,} of {total:,} items ({scored / total:.1%})."
    yield from (f"{task.task} {_metric_name(f)}: {_reason(f)}" for task, f in gated if f.reason)
    yield from (f"Note: {note}" for note in comparison.notes)
    for role, side in (("baseline", comparison.baseline), ("candidate", comparison.candidate)):
        if side.file:
            yield f"The {role}'s run is {side.file}"


def details(task: TaskComparison) -> Iterator[Block]:
    """Yield a table of all a task's metrics, and the relations and items whose scores changed."""
    rows = [(*_finding_cells(finding), f"{finding.paired:,}") for finding in task.metrics]
    yield Grid((*_FINDING_HEADERS, f"{task.metrics[0].unit}s"), rows)
    yield from _describe_causes(task)
    yield from _describe_changes(task)


def as_markdown(comparison: Comparison) -> str:
    """Write the verdict and its reasons, and then the statistics, folded."""
    verdict, *reasons = map(markdown_text, comparison.summary)
    bullets = "\n".join(f"- {reason}" for reason in reasons)
    parts = [f"### {verdict}", markdown_text(comparison.models_line), bullets]
    if comparison.tasks:
        tasks = [_folded(task.task, markdown(details(task))) for task in comparison.tasks]
        table = markdown([tally(comparison), *statistics(comparison)])
        parts.append(_folded("Statistics", "\n\n".join([table, *tasks])))
    return "\n\n".join(filter(None, parts)) + "\n"


def _folded(title: str, body: str) -> str:
    """Wrap Markdown in a section that is closed until the reader clicks its title."""
    return f"<details><summary>{escape(printable(title))}</summary>\n\n{body}\n\n</details>"


def _finding_cells(finding: Finding) -> tuple[str, ...]:
    """Format a finding as table cells: metric, both values, difference, interval and p."""
    interval = "n/a" if math.isnan(finding.low) else f"{finding.low:+.3f} to {finding.high:+.3f}"
    p = "<0.001" if finding.p < 0.001 else number(finding.p)
    return _metric_name(finding), *_value_cells(finding), interval, p


def _metric_name(finding: Finding) -> str:
    """Name a finding's metric, with its relation and whether lower is better."""
    name = finding.metric if finding.relation is None else f"{finding.metric} in {finding.relation}"
    return name if finding.higher_is_better else f"{name} (lower is better)"


def _reason(finding: Finding) -> str:
    """Return why a metric did not pass, with the number of items that would settle it."""
    if finding.items_needed is None:
        return f"{finding.reason}."
    return (
        f"{finding.reason}. About {finding.items_needed:,} items would settle it; "
        f"there are {finding.paired:,}."
    )


def _describe_causes(task: TaskComparison) -> Iterator[str]:
    """Yield hints on why a score fell, such as one answer given to most questions."""
    if task.causes.answers_changed > 0:
        yield f"{task.causes.answers_changed:.1%} of the answers changed."
    phrases = [
        ("a tie" if t.answer is None else f'"{shortened(t.answer)}"')
        + (f" in {relation_name(t.relation)}" if t.relation else "")
        + f" from {t.baseline:,} to {t.candidate:,} of {t.items:,}"
        for t in task.causes.takeovers
    ]
    if phrases:
        yield f"Answers that took over: {join_first(phrases, _RELATIONS_SHOWN)}."
    drops = [
        f"{relation_name(change.relation)} from {change.baseline:.2f} to {change.candidate:.2f}"
        for change in task.causes.collapsed
    ]
    if drops:
        yield f"Relations that collapsed: {join_first(drops, _RELATIONS_SHOWN)}."


def _value_cells(change: Finding | RelationChange) -> tuple[str, ...]:
    """Format the baseline's value, the candidate's and their difference as table cells."""
    return number(change.baseline), number(change.candidate), number(change.difference, "+.3f")


def _margin(finding: Finding) -> str:
    """Format the required gain, or the tolerance, or else the smallest detectable drop."""
    if finding.rule.min_gain is not None:
        return f"+{finding.rule.min_gain:g}"
    if finding.rule.tolerance is not None:
        return f"{finding.rule.tolerance:g}"
    if math.isnan(finding.p_holm):
        return ""
    drop = finding.detectable_drop
    return "too few items" if math.isnan(drop) else f"~{drop:.3f}"


def _describe_changes(task: TaskComparison) -> Iterator[Block]:
    """Yield the counts of lost and gained items, the relations that moved, and examples."""
    changes = task.changes
    yield f"By {changes.metric}, items lost: {changes.lost:,}; gained: {changes.gained:,}."
    if shown := changes.relations[:_RELATIONS_SHOWN]:
        rows = [(_relation_cell(c.relation), *_value_cells(c), f"{c.paired:,}") for c in shown]
        title = f"moved most ({len(shown)} of {len(changes.relations)})"
        yield Grid((title, "baseline", "candidate", "difference", "items"), rows)
    for title, items in {"lost": changes.lost_examples, "gained": changes.gained_examples}.items():
        if items:
            yield Grid((title, "gold", "baseline", "candidate"), list(map(_example_cells, items)))


def _relation_cell(relation: str) -> str:
    """Give a relation's name, and the id by which a policy knows it."""
    name = relation_name(relation)
    return name if name == relation else f"{name} ({relation})"


def _example_cells(item: ItemChange) -> tuple[str, ...]:
    """Format an item as table cells: its question, its gold answer and both models' answers."""
    answers = map(_format_answer, (item.baseline, item.candidate))
    return shortened(item.question), shortened(item.gold), *answers


def _format_answer(answer: GradedAnswer) -> str:
    """Format an answer, with its credit if that is neither 0 nor 1."""
    text = "(tie)" if answer.prediction is None else shortened(answer.prediction)
    return text if answer.credit in (0, 1) else f"{text} ({answer.credit:.2f})"
