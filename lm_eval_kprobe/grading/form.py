"""Says when a low score comes from the form of the replies, and not from what the model knows."""

from collections import Counter
from collections.abc import Sequence

from lm_eval_kprobe.stats.metrics import Outcome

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


def form_label(outcomes: Sequence[Outcome]) -> str | None:
    """Name the main problem with the replies' form for a table, as in "31% no reply", or None."""
    if not (problem := _main_problem(outcomes)):
        return None
    name, count, replies = problem
    return f"{count / replies:.0%} {name.replace('_', ' ')}"


def form_warning(outcomes: Sequence[Outcome]) -> str | None:
    """Return a warning if 5% of the replies or more were missing, cut off or badly formed."""
    if not (problem := _main_problem(outcomes)):
        return None
    name, count, replies = problem
    warning = f"The score is partly a matter of form: {count:,} of {replies:,} replies "
    warning += _PROBLEMS[name]
    if name == "no_reply":
        counts = _total_counts([outcome for outcome in outcomes if "no_reply" in outcome.counts])
        warning += f", mostly because {_CAUSES[max(_CAUSES, key=counts.__getitem__)]}"
    return f"{warning}."


def _main_problem(outcomes: Sequence[Outcome]) -> tuple[str, int, int] | None:
    """Return the commonest problem of form, how many replies have it, and how many there are."""
    replies = sum(len(outcome.details.get("verdicts", ())) for outcome in outcomes)
    counts = _total_counts(outcomes)
    name = max(_PROBLEMS, key=counts.__getitem__)
    return (name, counts[name], replies) if counts[name] >= _TELLING_SHARE * replies > 0 else None


def _total_counts(outcomes: Sequence[Outcome]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for outcome in outcomes:
        counts.update(outcome.counts)
    return counts
