"""Grades the stored replies of earlier releases again, so that they compare with new runs.

Samples hold the replies, but not everything that a run knew. What is lacking, such as aliases, is
recovered as far as possible from the verdicts that the earlier release gave.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from more_itertools import map_reduce

from lm_eval_kprobe.data.choices import Choice
from lm_eval_kprobe.grading import reading
from lm_eval_kprobe.grading.choices import pair_outcome
from lm_eval_kprobe.grading.extraction import answer_line, extract_answer, has_finished_line
from lm_eval_kprobe.grading.outcomes import AnswerIndex, edit_outcome, fact_outcome, with_verdicts
from lm_eval_kprobe.grading.words import plain_words
from lm_eval_kprobe.models.generation import Reply
from lm_eval_kprobe.results.format import TaskRecord
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome, metrics_by_group, total_counts, with_skill

# The counts that the earlier grader made. All others describe the prompts, and stay.
_GRADERS_COUNTS = frozenset(
    """empty cut_off abstained answer_not_first several_answers no_choice order_decided fixed
    broken fixed_by_oracle""".split()  # noqa: SIM905
)
_METRICS_TODAY = {
    "generate_lama": standard.WRITTEN_FACTS,
    "generate_ike": standard.WRITTEN_EDITS,
    "generate_dual": standard.WRITTEN_DUAL,
}
_END_OF_ALIAS = re.compile(r"[,;(/]|\.(?: |$)| or ")
_PARAPHRASES_IN_COUNTERFACT = 2


def has_old_verdicts(record: TaskRecord, stored_version: int) -> bool:
    """Tell whether a task's generated replies need regrading: those stored before format 3."""
    in_words = record.model.kind == "generative" and record.signature.probe in _REGRADERS
    return in_words and stored_version < 3


def regrade(record: TaskRecord, stored: Sequence[Outcome]) -> list[Outcome]:
    """Return the outcomes graded again, and update the record's metrics, counts and groups."""
    probe = record.signature.probe
    graded = _REGRADERS[probe](record, [o for o in stored if o.details.get("replies")])
    by_id = {outcome.id: outcome for outcome in graded}
    outcomes = [_with_stored_notes(by_id[o.id], o) if o.id in by_id else o for o in stored]

    gained = [m for m in _METRICS_TODAY.get(probe, ()) if m.name in ("wrong", "declined")]
    record.metrics = with_skill([*record.metrics, *gained])
    counts = Counter(record.counts) + total_counts(outcomes) - total_counts(stored)
    record.counts = dict(sorted(counts.items()))
    record.groups = metrics_by_group(record.metrics, outcomes)
    return outcomes


def _with_stored_notes(graded: Outcome, stored: Outcome) -> Outcome:
    """Return `graded`, plus the counts and details of `stored` that regrading doesn't replace."""
    counts = {name: n for name, n in stored.counts.items() if name not in _GRADERS_COUNTS}
    return replace(graded, counts=counts | graded.counts, details=stored.details | graded.details)


def _blank(stored: Outcome) -> Outcome:
    """Return an outcome with only the stored item's id, group, question and gold answer."""
    return Outcome(stored.id, stored.group, stored.question, stored.gold)


def _replies(stored: Outcome) -> list[Reply]:
    """Rebuild a stored sample's replies, and guess which were truncated by the token limit.

    Old samples kept only their number, so the longest replies without a finished line are taken.
    """
    texts = stored.details["replies"]
    unfinished = [place for place, text in enumerate(texts) if not has_finished_line(Reply(text))]
    unfinished.sort(key=lambda place: -len(texts[place]))
    cut_off = unfinished[: stored.counts.get("cut_off", 0)]
    return [Reply(text, place in cut_off) for place, text in enumerate(texts)]


def _regrade_facts(record: TaskRecord, stored: Sequence[Outcome]) -> list[Outcome]:
    """Grade facts again, with the candidates and aliases that the run's samples show."""
    graded = []
    for relation in map_reduce(stored, lambda outcome: outcome.group).values():
        true = map_reduce(relation, lambda o: o.question, lambda o: o.gold, set)
        for outcome in relation:
            if outcome.values["acc_filtered"] and outcome.prediction:
                true[outcome.question].add(outcome.prediction)
        names = set().union(*true.values())
        named = map_reduce((o for o in relation if o.prediction in names), lambda o: o.prediction)
        aliases = {str(name): set(filter(None, map(_alias, own))) for name, own in named.items()}
        candidates = AnswerIndex(names, aliases)
        for outcome in relation:
            (reply,), is_cued = _replies(outcome), "acc_uncued" not in outcome.values
            objects = true[outcome.question]
            graded.append(
                fact_outcome(_blank(outcome), reply, candidates, objects, is_cued=is_cued)
            )
    return graded


def _alias(stored: Outcome) -> str | None:
    """Return the other name, such as "UK", that a stored reply used for its answer, or None."""
    line = answer_line(extract_answer(_replies(stored)[0]))
    said = _END_OF_ALIAS.split(line.removeprefix(stored.question.partition("___")[0]))[0]
    is_own_name = set(plain_words(stored.prediction or "")) <= set(plain_words(line))
    return None if is_own_name else said


def _regrade_edits(record: TaskRecord, stored: Sequence[Outcome]) -> list[Outcome]:
    """Grade an old editing run's replies again, inferring which of them answered paraphrases."""
    possible = [_possible_paraphrases(outcome, record) for outcome in stored]
    votes = Counter(
        (len(outcome.details["replies"]), count)
        for outcome, counts in zip(stored, possible, strict=True)
        for count in counts
    )
    graded = []
    for outcome, counts in zip(stored, possible, strict=True):
        replies = _replies(outcome)
        usual = _PARAPHRASES_IN_COUNTERFACT
        ranked = sorted(counts, key=lambda n: (-votes[len(replies), n], abs(n - usual)))
        prompts, old = [outcome.question] * len(replies), outcome.details["old"]
        best, *others = (edit_outcome(_blank(outcome), prompts, replies, old, n) for n in ranked)
        if any(
            (o.values["ps"], o.values["ns"]) != (best.values["ps"], best.values["ns"])
            for o in others
        ):
            best.counts["paraphrases_guessed"] = 1
        graded.append(best)
    return graded


def _possible_paraphrases(stored: Outcome, record: TaskRecord) -> list[int]:
    """List how many of an old sample's replies could be to paraphrases, given its stored scores."""
    _, *texts = stored.details["replies"]
    if "ps" not in stored.values or "ns" not in stored.values:
        return [len(texts) if "ps" in stored.values else 0]
    if "edits" not in record.own_files and len(texts) > _PARAPHRASES_IN_COUNTERFACT:
        return [_PARAPHRASES_IN_COUNTERFACT]
    new = set(plain_words(stored.gold))
    has_new = [new <= set(plain_words(text)) for text in texts]

    def agrees(share: float, flags: Sequence[bool]) -> bool:
        """Tell whether a stored hit rate `share` could have come from replies with these hits."""
        hits = share * len(flags)
        return math.isclose(hits, round(hits), abs_tol=1e-6) and round(hits) <= sum(flags)

    counts = range(1, len(texts))
    ps, spoilt = stored.values["ps"], 1 - stored.values["ns"]
    agreeing = [n for n in counts if agrees(ps, has_new[:n]) and agrees(spoilt, has_new[n:])]
    return agreeing or list(counts)


def _regrade_pairs(record: TaskRecord, stored: Sequence[Outcome]) -> list[Outcome]:
    """Grade again the stored replies to "which sentence makes sense?" question pairs."""
    return [pair_outcome(_blank(o), _replies(o), _pair_of(o)) for o in stored]


def _pair_of(stored: Outcome) -> list[Choice]:
    """Rebuild a pair of two-sentence questions from the strings that a stored sample holds."""
    for question in _splits(stored.question, " / "):
        for golds in _splits(stored.gold, " / "):
            halves = [
                Choice(sentences, sentences.index(gold))
                for half, gold in zip(question, golds, strict=True)
                for sentences in _splits(half, " | ")
                if gold in sentences
            ]
            if len(halves) == len(question):
                return halves
    raise ValueError("not a pair of choices")


def _splits(text: str, separator: str) -> list[tuple[str, str]]:
    """Return each way to cut a text in two at a separator."""
    return [(text[: m.start()], text[m.end() :]) for m in re.finditer(re.escape(separator), text)]


def _regrade_readings(record: TaskRecord, stored: Sequence[Outcome]) -> list[Outcome]:
    """Grade stored SQuAD replies again, adding past exact matches to the one stored true answer."""
    graded = []
    for outcome in stored:
        wordings = outcome.details.get("answers", {})
        golds = [outcome.gold] if outcome.gold != reading.NO_ANSWER else []
        if golds and outcome.values["em"]:
            golds.append(str(outcome.prediction))
        if outcome.values.get("em_before"):
            golds.append(next(iter(wordings.values())))
        may_lack_answer = record.signature.setup["release"] == "2.0"
        key = reading.AnswerKey(golds, may_lack_answer, "em_hard" in outcome.values)
        replies = _replies(outcome)
        extracts, grades, wordy = reading.read_replies(outcome.question, replies, key)
        if wordings:
            new = reading.wordings_outcome(_blank(outcome), extracts, key, list(wordings))
            before, after = list(wordings.values()), list(new.details["answers"].values())
        else:
            new = reading.answer_outcome(_blank(outcome), extracts, key)
            before, after = [outcome.prediction], [new.prediction]
        if [a and key.words(a) for a in before] == [a and key.words(a) for a in after]:
            new = replace(new, values=outcome.values)  # they were scored against all gold answers
        new.counts["extra_words"] = wordy
        graded.append(with_verdicts(new, replies, grades))
    return graded


_REGRADERS: dict[str, Callable[[TaskRecord, Sequence[Outcome]], list[Outcome]]] = {
    "generate_lama": _regrade_facts,
    "generate_ike": _regrade_edits,
    "generate_dual": _regrade_pairs,
    "squad": _regrade_readings,
    "squad_paraphrase": _regrade_readings,
}
