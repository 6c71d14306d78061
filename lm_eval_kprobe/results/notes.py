"""Notes and warnings that a reader should see before trusting a result."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from more_itertools import map_reduce

from lm_eval_kprobe.results.format import TaskRecord
from lm_eval_kprobe.results.store import Run
from lm_eval_kprobe.stats.intervals import is_above_chance, value_interval
from lm_eval_kprobe.stats.metrics import Metric, Outcome, estimate, total_counts

_NEARLY_ALL = 0.8
# With fewer answers, or with right answers that are almost as alike, likeness is no symptom.
_FEWEST_ANSWERS = 8
_FEWEST_IN_RELATION = 4
_MORE_THAN_RIGHT = 0.15

_TELLING_SHARE = 0.05
_MORE_TOKENS = "raise the option max_tokens"
_PROBLEMS = {
    "no_reply": "are missing",
    "cut_off": f"were cut off before a right answer, so {_MORE_TOKENS}",
    "unreadable_verdict": "got no readable verdict from the judge, and were graded by rule",
    "no_choice": "name neither sentence",
    "extra_words": "hold the answer among other words, which exact match counts as wrong",
}
_CAUSES = {
    "cut_off_thinking": f"the model was cut off while thinking, so {_MORE_TOKENS}",
    "cut_off": f"the model was cut off before it answered, so {_MORE_TOKENS}",
    "failed": "their requests failed, so run again with the same cache",
    "judge_failed": "the judge's requests failed, so run again with the same cache",
    "filtered": "a content filter stopped them",
    "empty": "the model wrote nothing, so check the option chat",
}


def data_notes(run: Run, tasks: Sequence[str]) -> list[str]:
    """Return notes on which of `tasks` tested only some items, or ran on the user's files."""
    notes = own_file_notes(run, tasks)
    if cut := [task for task in tasks if task in run.tasks and run.tasks[task].partial]:
        notes.insert(0, f"Only some items were tested (--limit or --samples): {', '.join(cut)}.")
    return notes


def own_file_notes(run: Run, tasks: Sequence[str]) -> list[str]:
    """Return a sentence for each of `tasks` that ran on the user's files, naming the files."""
    return [
        f"{task} ran on {', '.join(files)}, in place of its own data."
        for task in tasks
        if task in run.tasks and (files := run.tasks[task].own_file_names())
    ]


def cautions(record: TaskRecord, outcomes: Sequence[Outcome]) -> list[str]:
    """Return warnings, as whole sentences, that a task's score may not reflect knowledge."""
    found = list(_same_answer_warnings([outcome for outcome in outcomes if outcome.values]))
    if warning := form_warning(outcomes):
        found.insert(0, warning)
    if lone := [part for part, fit in record.fits.items() if fit.get("candidates") == 1]:
        found.append(
            f"There is only one candidate answer in {', '.join(lone)}, so any model is right there."
        )
    if (edits := record.edit_count).together > 1:
        found.append(
            f"{edits.together:,} edits held together. The standard errors take them as given: they "
            "do not cover another choice of edits, or another order."
        )
    for metric in record.metrics:
        if metric.skill_of:
            found += _skill_warnings(metric, metric.skill_of, outcomes)
    return found


def _same_answer_warnings(scored: Sequence[Outcome]) -> Iterator[str]:
    """Yield a warning if nearly all predictions are the same, overall or within relations."""
    if alike := _count_alike([scored]):
        ((answer, _),) = Counter(outcome.prediction for outcome in scored).most_common(1)
        same = "ties" if answer is None else f"one answer, {answer!r}"
        # A probe that predicts nothing has no ties either.
        if answer is not None or any(outcome.counts.get("tied") for outcome in scored):
            yield f"{alike} predictions are {same}."
    elif alike := _count_alike(list(map_reduce(scored, lambda outcome: outcome.group).values())):
        yield f"{alike} predictions are the same answer as the rest of their relation."


def _count_alike(groups: Sequence[Sequence[Outcome]]) -> str | None:
    """Return "31 of 36" if nearly all predictions equal their group's commonest one, else None.

    They are not suspicious if the true answers are about as uniform.
    """
    total = same = rightly = 0
    for group in groups:
        if len(group) >= _FEWEST_IN_RELATION:
            ((answer, count),) = Counter(outcome.prediction for outcome in group).most_common(1)
            total, same = total + len(group), same + count
            rightly += sum(outcome.gold == answer for outcome in group)
    least = max(_NEARLY_ALL * total, rightly + _MORE_THAN_RIGHT * total)
    is_telling = total >= max(_FEWEST_ANSWERS, sum(map(len, groups)) / 2)
    return f"{same:,} of {total:,}" if is_telling and same >= least else None


def _skill_warnings(metric: Metric, basis: Metric, outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Yield a warning if a task's score is not significantly above chance, or that is unknown."""
    skill = estimate(metric, outcomes)
    if math.isnan(skill.value):
        need = " It needs a relation with two items whose answers differ."
        yield f"These items do not define skill.{need if basis.chance == 'blind' else ''}"
    elif not is_above_chance([metric], outcomes):
        low, high = value_interval(skill)
        yield (
            f"As far as {skill.items:,} items show, the result is not above chance: skill is "
            f"{skill.value:z.2f} (95% interval {low:z.2f} to {high:z.2f})."
        )


def form_label(outcomes: Sequence[Outcome]) -> str | None:
    """Label the replies' commonest format problem, as "31% no reply". None if it is under 5%."""
    if not (problem := _main_problem(outcomes)):
        return None
    name, count, replies = problem
    return f"{count / replies:.0%} {name.replace('_', ' ')}"


def form_warning(outcomes: Sequence[Outcome]) -> str | None:
    """Return a warning if one format problem, such as being cut off, affects 5% of replies."""
    if not (problem := _main_problem(outcomes)):
        return None
    name, count, replies = problem
    warning = f"The score is partly a matter of form: {count:,} of {replies:,} replies "
    warning += _PROBLEMS[name]
    if name == "no_reply":
        counts = total_counts(outcome for outcome in outcomes if "no_reply" in outcome.counts)
        warning += f", mostly because {_CAUSES[max(_CAUSES, key=counts.__getitem__)]}"
    return f"{warning}."


def _main_problem(outcomes: Sequence[Outcome]) -> tuple[str, int, int] | None:
    """Return the commonest fault in replies, such as truncation, with counts. None if under 5%."""
    replies = sum(len(outcome.details.get("verdicts", ())) for outcome in outcomes)
    counts = total_counts(outcomes)
    name = max(_PROBLEMS, key=counts.__getitem__)
    return (name, counts[name], replies) if counts[name] >= _TELLING_SHARE * replies > 0 else None
