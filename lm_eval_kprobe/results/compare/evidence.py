"""Pairs two runs' outcomes of one task, and measures the difference that each rule is about."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
from more_itertools import unique_everseen

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.results.compare.policy import Rule, TaskRules, with_tolerance
from lm_eval_kprobe.results.format import TaskRecord
from lm_eval_kprobe.stats.intervals import critical_z, is_above_chance, value_interval
from lm_eval_kprobe.stats.metrics import LOGP, LOGP_TOLERANCE, Metric, Outcome, estimate, tabulate
from lm_eval_kprobe.stats.paired import Difference, paired_difference
from lm_eval_kprobe.stats.reducers import Table
from lm_eval_kprobe.stats.sequential import Stage

_FEW_MISSING = 0.01
"""The share of items that may lack a reply, where no tolerance says how much could be lost."""

OutcomePair = tuple[Outcome, Outcome]
"""The baseline's outcome of an item, and the candidate's."""


class UnsureRule(Rule):
    """The default rule on `logp` where the tokenizers may differ. It can only withhold a pass."""


@dataclass(frozen=True)
class TaskOutcomes:
    """One run's record and outcomes of one task, with the outcomes sorted by id."""

    record: TaskRecord
    outcomes: Sequence[Outcome]

    @cached_property
    def is_at_chance(self) -> bool:
        """Whether the task has a chance level, and the run is not surely above it."""
        return is_above_chance(self.record.metrics, self.outcomes) is False


@dataclass(frozen=True)
class TaskPair:
    """One task's outcomes under the baseline and the candidate, and the rules that judge them."""

    task: str
    before: TaskOutcomes
    after: TaskOutcomes
    rules: TaskRules
    stage: Stage

    def outcomes(self, relation: str | None = None) -> list[OutcomePair]:
        """Pair the two sides' outcomes, of one relation or of the whole task."""
        pairs = zip(self.before.outcomes, self.after.outcomes, strict=True)
        return [pair for pair in pairs if relation in (None, pair[0].group)]

    def answered(self, relation: str | None = None) -> list[OutcomePair]:
        """Return (baseline, candidate) outcomes of the items to which both models replied."""
        return [pair for pair in self.outcomes(relation) if not _lacks_reply(*pair)]

    @property
    def shares_tokenizer(self) -> bool | None:
        """Whether both models have the same tokenizer. None if a run does not record it."""
        return self.before.record.model.shares_tokenizer(self.after.record.model)

    def why_incomparable(self, metric: str) -> str | None:
        """Return why the two runs cannot be compared in a metric, or None if they can."""
        for role, side in (("baseline", self.before), ("candidate", self.after)):
            if not side.record.metric(metric):
                return f"the {role}'s run has no {metric}; repeat that run"
        if metric == LOGP and self.shares_tokenizer is False:
            return "the models have different tokenizers"
        return None

    def with_logp_gate(self) -> "TaskPair":
        """Return a copy that limits the drop in `logp` by default, unless the tokenizers differ."""
        if self.why_incomparable(LOGP):
            return self
        rules = with_tolerance(self.rules, LOGP, LOGP_TOLERANCE)
        if self.shares_tokenizer is None and not self.rules[LOGP, None].given():
            rules[LOGP, None] = UnsureRule(tolerance=LOGP_TOLERANCE)
        return replace(self, rules=rules)


@dataclass(frozen=True)
class Evidence:
    """The measured difference in one metric, with all else that its verdict depends on."""

    metric: Metric
    rule: Rule
    difference: Difference
    candidate_value: float
    """The candidate's value on all its items, paired or not. Floors and ceilings hold for it."""
    stage: Stage
    candidate_interval: tuple[float, float] | None = None
    """Where that value may yet end up, if there are items to come or replies are missing."""
    relation: str | None = None
    obstacle: str | None = None
    """Why this metric cannot pass, whatever its values."""
    losable: float = math.inf
    """The number of items on which the baseline has anything to lose."""
    missing: float = 0.0
    """The share of items that were left out for lack of a reply. Any might be lost or gained."""
    rewards_guessing: bool = False
    """Whether a model that knows nothing could match the baseline here."""

    @property
    def is_tested(self) -> bool:
        """Whether a significant drop fails the gate, and so whether Holm's correction counts it."""
        is_headline = self.metric.headline and self.relation is None
        return is_headline or self.rule.tolerance is not None

    @property
    def has_target(self) -> bool:
        """Whether the policy sets a floor, a ceiling or a required gain for this metric."""
        return (self.rule.floor, self.rule.ceiling, self.rule.min_gain) != (None, None, None)

    @property
    def drop(self) -> float:
        """How much worse the candidate is. A gain is negative."""
        return -self.difference.value if self.metric.higher_is_better else self.difference.value

    @property
    def largest_drop(self) -> float:
        """The worst drop that the interval allows, if each unanswered item became wrong."""
        low, high = self.difference.low, self.difference.high
        return _with_missing(-low if self.metric.higher_is_better else high, self.missing, 1)

    @property
    def largest_gain(self) -> float:
        """The best gain that the interval allows, if each unanswered item became right."""
        low, high = self.difference.low, self.difference.high
        return _with_missing(high if self.metric.higher_is_better else -low, self.missing, 1)


def _with_missing(value: float, missing: float, assumed: float) -> float:
    """Extend a mean over the answered items to all items, with `assumed` for the missing share."""
    return (1 - missing) * value + missing * assumed


def _lacks_reply(before: Outcome, after: Outcome) -> bool:
    """Tell whether an item cannot be compared, because one or both models did not reply.

    An item with several questions is still compared if both left equally many unanswered.
    """
    first, second = (outcome.counts.get("no_reply", 0) for outcome in (before, after))
    return first != second or first >= (len(before.details.get("replies", ())) or 1)


def metrics_of(*records: TaskRecord) -> dict[str, Metric]:
    """Return all the metrics of the task records, by name. For a repeated name, the first wins."""
    metrics = chain.from_iterable(record.metrics for record in records)
    return {m.name: m for m in unique_everseen(metrics, key=lambda metric: metric.name)}


def weigh_task(pair: TaskPair) -> Iterator[Evidence]:
    """Yield the candidate-minus-baseline difference, with its statistics, for each task metric."""
    before, after, stage = pair.before, pair.after, pair.stage
    metrics = metrics_of(before.record, after.record)
    for (name, relation), rule in pair.rules.items():
        metric = metrics[name]
        if obstacle := pair.why_incomparable(name):
            if rule.given():
                unmeasured = Evidence(metric, rule, Difference(0, 0), math.nan, stage)
                yield replace(unmeasured, relation=relation, obstacle=obstacle)
            continue
        evidence = _weigh_answered(metric, rule, pair, relation)
        # To have scored none of a task's items is to lack the task.
        difference = evidence.difference
        if metric.headline and not relation and difference.unpaired and not difference.paired:
            raise KprobeError(
                f"{pair.task} cannot be compared: too few items have {name} in both runs. The "
                "'counts' in the results files say why. Choose the other tasks with --tasks."
            )
        if metric.headline and any(a.prediction != b.prediction for a, b in pair.outcomes()):
            # A target shows knowledge whatever the baseline knew, unless guessing meets it.
            is_guess = before.is_at_chance and (after.is_at_chance or not evidence.has_target)
            evidence = replace(evidence, rewards_guessing=is_guess)
        yield evidence


def _weigh_answered(metric: Metric, rule: Rule, pair: TaskPair, relation: str | None) -> Evidence:
    """Measure a metric's difference on the items that both sides replied to.

    A missing reply says nothing of knowledge, but too many of them keep the metric from passing.
    """
    asked, answered = pair.outcomes(relation), pair.answered(relation)
    before, after = ([outcomes[side] for outcomes in answered] for side in (0, 1))
    evidence = replace(weigh(metric, rule, before, after, pair.stage), relation=relation)
    if not (missing := len(asked) - len(answered)):
        return evidence
    share, value = missing / len(asked), evidence.candidate_value
    lowest, highest = evidence.candidate_interval or (value, value)
    interval = _with_missing(lowest, share, 0), _with_missing(highest, share, 1)
    evidence = replace(evidence, missing=share, candidate_interval=interval)
    if share < (_FEW_MISSING if rule.tolerance is None else rule.tolerance):
        return evidence
    return replace(evidence, obstacle=f"{missing:,} of {len(asked):,} items lack a reply")


def weigh(
    metric: Metric, rule: Rule, before: Sequence[Outcome], after: Sequence[Outcome], stage: Stage
) -> Evidence:
    """Measure one metric's difference between two lists of outcomes of the same items."""
    evidence = weigh_tables(metric, rule, tabulate(metric, before), tabulate(metric, after), stage)
    if rule.floor is None and rule.ceiling is None:
        return evidence
    own = estimate(metric, after)
    interval = value_interval(own, alpha=stage.alpha) if stage.items < stage.total else None
    return replace(evidence, candidate_value=own.value, candidate_interval=interval)


def weigh_tables(metric: Metric, rule: Rule, before: Table, after: Table, stage: Stage) -> Evidence:
    """Measure one metric's difference between two tables of values of the same items."""
    difference = paired_difference(metric.reducer, before, after, alpha=stage.alpha)
    scored_before, scored_after = (~np.isnan(table.values) for table in (before, after))
    unscored = (scored_before & ~scored_after).any(axis=1).sum()
    worst = 0 if metric.higher_is_better else 1
    return Evidence(
        metric,
        rule,
        _with_agreeing_p(difference, metric, stage.alpha),
        difference.candidate,
        stage,
        obstacle=f"{unscored:,} of the baseline's items were not scored" if unscored else None,
        losable=int((scored_before & scored_after & (before.values != worst)).any(axis=1).sum()),
    )


def _with_agreeing_p(difference: Difference, metric: Metric, alpha: float) -> Difference:
    """Make a difference's confidence interval and p-value agree on whether it is significant.

    On few items their methods can disagree. A gain then counts only if both show it, and a drop
    only if the exact test behind p does.
    """
    value, low, high, p = difference.value, difference.low, difference.high, difference.p
    if p > alpha and (low > 0 or high < 0):
        return replace(difference, low=min(low, 0.0), high=max(high, 0.0))
    if not (p <= alpha and low < 0 < high):
        return difference
    if (value > 0) != metric.higher_is_better:
        return replace(difference, low=0.0) if value > 0 else replace(difference, high=0.0)
    z = critical_z(alpha) * value / (value - (low if value > 0 else high))
    return replace(difference, p=math.erfc(z / math.sqrt(2)))
