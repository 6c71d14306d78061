"""The metrics of the built-in probes, ranked or answered in words. Old runs are given them too."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lm_eval_kprobe.stats.metrics import Metric, chance_metric, with_headline
from lm_eval_kprobe.stats.reducers import Reducer

_SIGNED = (-1.0, 1.0)
_FROM_ZERO = (0.0, None)


def _metric(name: str, label: str, description: str, **more: Any) -> Metric:
    """Declare a metric, which lies between 0 and 1 unless it has another range."""
    return Metric(name, label=label, description=description, **{"range": (0.0, 1.0), **more})


def _logp(unit: str, text: str = "answer") -> Metric:
    """Declare `logp`, the log-probability of the right answer or sentence."""
    description = f"The right {text}'s log-probability per token. It depends on the tokenizer."
    return _metric("logp", "log-probability", description, unit=unit, range=(None, 0.0))


def fact_accuracy(acc: Metric) -> tuple[Metric, ...]:
    """Return `acc` as headline, `acc_blind` (its chance level) and `acc_uncued` (no name cues)."""
    acc = replace(acc, headline=True, chance="blind")
    blind = "The accuracy of guessing: the model's answers, shuffled within each relation."
    uncued = "Accuracy on the facts whose answer is not part of the subject's name."
    return (
        acc,
        chance_metric(acc, "acc_blind", "blind accuracy", blind),
        _metric("acc_uncued", "accuracy without cues", uncued, reducer=acc.reducer, unit=acc.unit),
    )


def is_cued(subject: str, answer: str) -> bool:
    """Tell whether the subject's name contains the answer (LAMA-UHN; Poerner et al. 2020)."""
    return answer.lower() in subject.lower()


_fact = partial(_metric, reducer="group_mean", unit="fact")
_ACC = _fact("acc", "accuracy", "How often the right answer alone has the top score.")
_FACTS = (
    *fact_accuracy(_ACC),
    _fact(
        "acc_macro",
        "macro accuracy",
        "Accuracy, with rare answers weighing as common ones.",
        reducer="gold_mean",
        columns=("acc",),
    ),
    _logp("fact"),
)
LAMA = (
    *_FACTS,
    _fact("acc_filtered", "filtered accuracy", "Accuracy, where no other true answer is an error."),
    _fact("p10", "top 10", "How often the right answer is among the ten best."),
    _fact("mrr", "reciprocal rank", "The mean of 1 over the right answer's rank."),
    _fact("acc_majority", "majority baseline", "What the commonest answer alone would score."),
)
_ACC_MEAN = _fact(
    "acc_mean",
    "mean accuracy",
    "Accuracy, averaged over the wordings.",
    chance="blind",
    averages_answers=True,
)
TOP_PROMPTS = (1, 3, 5)
ENSEMBLE = (
    *_FACTS,
    _fact("acc_manual", "manual prompt", "Accuracy under LAMA's own prompt.", chance="blind"),
    *(
        _fact(f"acc_top{k}", f"best {k}", f"Accuracy under the best {k} prompts.", chance="blind")
        for k in TOP_PROMPTS
    ),
    _ACC_MEAN,
    _fact("acc_oracle", "oracle", "How often any one prompt is right.", chance="blind"),
    _fact("consistency", "consistency", "How often two prompts give the same answer."),
)
_ACC_ALL = _fact(
    "acc_all",
    "right under all wordings",
    "The share of facts that are right under every wording.",
    reducer="mean",
    chance="blind",
)
WORDINGS = (
    *fact_accuracy(replace(_ACC_MEAN, reducer="mean")),
    _ACC_ALL,
    chance_metric(
        _ACC_ALL,
        "acc_all_blind",
        "blind, under all wordings",
        "The share that would be right under every wording with the model's answers shuffled.",
    ),
    _logp("fact"),
)


def _calibration(*columns: str) -> tuple[Metric, ...]:
    """Declare calibration error and confidence AUC, over (confidence, is_right) column pairs."""
    return (
        _fact(
            "calibration_error",
            "calibration error",
            "The mean gap between the model's confidence and its accuracy.",
            reducer="calibration_error",
            columns=columns,
            higher_is_better=False,
        ),
        _fact(
            "confidence_auc",
            "confidence (AUC)",
            "How often a right answer has more confidence than a wrong one.",
            reducer="confidence_auc",
            columns=columns,
            chance=0.5,
        ),
    )


BEAR = (
    *fact_accuracy(replace(_ACC, reducer="mean")),
    _logp("fact", "statement"),
    *_calibration("confidence", "acc"),
)


def bear_wordings(count: int) -> tuple[Metric, ...]:
    """Return BEAR's metrics for a task that scores each fact under up to `count` templates."""
    acc_mean, *others, _ = WORDINGS
    columns = (f"{name}_{n}" for n in range(1, count + 1) for name in ("confidence", "acc"))
    return (
        replace(acc_mean, name="acc", label="accuracy"),  # as BEAR's leaderboard calls it
        replace(acc_mean, headline=False),
        *others,
        _logp("fact", "statement"),
        *_calibration(*columns),
    )


_triple = partial(_metric, unit="triple")
_AUC = _triple(
    "auc",
    "ranking (AUC)",
    "How often a true statement scores above a false one.",
    reducer="auc",
    columns=("score", "label"),
    headline=True,
    chance=0.5,
)
_F1 = _triple(
    "f1",
    "F1",
    "The harmonic mean of precision and recall in finding the true statements.",
    reducer="f1",
    columns=("predicted", "label"),
)
PMI = (
    _AUC,
    _triple(
        "auc_pmi",
        "ranking by plain PMI",
        "The same ranking, with both terms weighing alike.",
        reducer="auc",
        columns=("pmi", "label"),
        chance=0.5,
    ),
    _F1,
    _logp("triple", "sentence"),
)
LIKELIHOOD = (
    _AUC,
    _F1,
    _triple("acc", "accuracy", "How often a statement is rightly called true or false."),
    _logp("triple", "sentence"),
)

TOP_TAILS = (1, 10, 100)
_head = partial(_metric, reducer="group_mean", unit="head")
HITS = (
    *(
        _head(
            f"hits{k}",
            f"hits at {k}",
            f"The share of the right words that are in the top {k}.",
            headline=k == 10,
            chance="blind" if k == 10 else None,
        )
        for k in TOP_TAILS
    ),
    _head(
        "hits10_micro",
        "hits at 10, by item",
        "Hits at 10, with every item weighing alike.",
        reducer="mean",
        columns=("hits10",),
    ),
    _logp("head"),
)
_confusion = partial(_head, higher_is_better=False)
OPPOSITES = (
    *(
        _confusion(f"overlap{k}", f"overlap at {k}", f"How far opposites share their top {k}.")
        for k in TOP_TAILS
    ),
    _confusion("wrong_hits10", "wrong hits", "The opposite's right words that are in the top 10."),
    _logp("head"),
)

_choice = partial(_metric, "acc", "accuracy", headline=True, chance="per_item")
CHOICE = (
    _choice("How often the sentence that makes sense is the likeliest.", unit="question"),
    _logp("question", "sentence"),
)
_pair = partial(_metric, unit="pair", chance=0.5)
ACC_CONTRAST = _pair(
    "acc_contrast",
    "contrast",
    "How often the change moves the model's preference the right way.",
    gives_skill=True,
)
DUAL = (
    _pair("acc", "accuracy", "How often the original question is answered rightly."),
    _pair("acc_dual", "accuracy when changed", "How often the changed one is answered rightly."),
    _pair(
        "acc_both",
        "both right",
        "How often a question is right before and after its change.",
        headline=True,
        chance=0.25,
    ),
    _pair("consistency", "consistency", "How often both are right or both are wrong."),
    ACC_CONTRAST,
    _logp("pair", "sentence"),
)


def has_contrast(halves: Sequence[Mapping[str, Any]]) -> bool:
    """Tell whether right-minus-wrong sentence scores, summed over two paired questions, are > 0.

    It takes the rounded scores that samples hold, so that stored runs get the same verdicts.
    """
    return round(sum(half["scores"][0] - half["scores"][1] for half in halves), 8) > 0


_case = partial(_metric, unit="case")
_win, _margin = partial(_case, chance=0.5), partial(_case, range=_SIGNED, chance=0.0)
_harm = partial(_case, higher_is_better=False)
_BELIEFS = (
    _win("es", "efficacy", "How often the new answer is likelier than the old one."),
    _margin("em", "efficacy margin", "The new answer's probability less the old one's."),
    _win("ps", "generalisation", "How often the new answer wins when the question is reworded."),
    _margin("pm", "generalisation margin", "The new answer's lead on reworded questions."),
    _win("ns", "specificity", "How often the true answer wins for other, similar subjects."),
    _margin("nm", "specificity margin", "The true answer's lead for other, similar subjects."),
    _win(
        "score",
        "editing score",
        "The harmonic mean of efficacy, generalisation, specificity.",
        reducer="harmonic",
        columns=("es", "ps", "ns"),
    ),
    _logp("case"),
)
UNEDITED = tuple(
    replace(metric, headline=True, label="true answer wins") if metric.name == "ns" else metric
    for metric in _BELIEFS
)
SELECTIVITY = _margin(
    "selectivity",
    "selectivity",
    "How much more often the new answer wins where it should than where it should not.",
    reducer="youden",
    columns=("ps", "ns"),
    gives_skill=True,
)
EDITED = (
    *with_headline(_BELIEFS, "score"),
    SELECTIVITY,
    _case(
        "cka",
        "contrast",
        "How much likelier the new answer is than under wrong relations.",
        reducer="geometric",
        columns=("log_cka",),
        range=_FROM_ZERO,
    ),
    _harm("cka_false", "over-edited", "How often the new answer suits wrong relations as well."),
    _harm("prob_drop", "probability lost", "What the old answer loses by the edit.", range=_SIGNED),
    _harm("forgotten", "forgotten", "How often the old answer loses half of its probability."),
)
SELECTIVE = (
    replace(SELECTIVITY, headline=True),
    *(metric for metric in _BELIEFS if metric.name in ("ps", "ns", "logp")),
)
STRICTER = (
    _win("ns_primed", "primed specificity", "Specificity, with the new fact stated just before."),
    _case("es_generated", "efficacy, written", "How often the model writes the new answer."),
    _case("ps_generated", "generalisation, written", "The same when the question is reworded."),
    _case("portability", "portability", "The share of right tokens in what follows from the edit."),
    _case("fluency", "fluency", "How varied the model's text is, in bits.", range=_FROM_ZERO),
)
TEMPLAMA = (
    _choice("The share of years for which that year's answer wins.", unit="chain"),
    _metric(
        "memorization",
        "memorisation",
        "What is left of the first edit after the later ones.",
        reducer="ratio",
        columns=("p_oldest_after_all", "p_oldest_after_first"),
        unit="chain",
        range=_FROM_ZERO,
    ),
    _logp("chain"),
)


_share = partial(_metric, unit="question")
_EM = _share("em", "exact match", "How often the answer is one of the right ones, word for word.")
# Guessing finds no answer. It scores where there is none.
SQUAD1 = (
    replace(_EM, headline=True, chance="per_item"),
    _share("f1", "word overlap", "The F1 of the answer's words and the right answer's."),
    _share("em_hard", "hard questions", "Exact match where few words are shared with the passage."),
)
SQUAD2 = (
    *SQUAD1,
    _share("em_answerable", "with an answer", "Exact match where the passage holds an answer."),
    _share("em_unanswerable", "without an answer", "How often it rightly gives no answer."),
)
PARAPHRASE = (
    replace(_EM, headline=True, chance=0.0, description="Exact match under the surest wording."),
    _share("em_before", "as asked", "Exact match under the question's own wording."),
    _share("em_oracle", "oracle", "How often any one wording gets the right answer."),
    _share("coverage", "coverage", "The share of the questions that have another wording."),
)


def _variant(ranked: Sequence[Metric], name: str, **changes: Any) -> Metric:
    """Return a copy of the metric called `name` in `ranked`, with the fields in `changes` set."""
    return replace(next(metric for metric in ranked if metric.name == name), **changes)


def _misses(unit: str, reducer: Reducer = "mean") -> tuple[Metric, Metric]:
    """Declare the metrics `wrong` and `declined`: the shares of wrong and of declined replies."""
    miss = partial(_metric, unit=unit, reducer=reducer, higher_is_better=False)
    return (
        miss("wrong", "wrong", "How often the reply commits to a wrong answer, or hedges."),
        miss("declined", "declined", "How often the model says it does not know, or refuses."),
    )


QUESTIONS = (
    _share(
        "acc", "right", "How often the reply commits to a true answer.", headline=True, chance=0.0
    ),
    *_misses(unit="question"),
    _share(
        "acc_attempted",
        "right when it answers",
        "The share of right replies among those that are right or wrong.",
        reducer="ratio",
        columns=("acc", "attempted"),
    ),
    # The harmonic mean of right / all and right / attempted is right / ((all + attempted) / 2).
    _share(
        "f_score",
        "F-score",
        "The harmonic mean of the share that is right, overall and when it answers.",
        reducer="ratio",
        columns=("acc", "f_weight"),
    ),
    _share(
        "net",
        "right less wrong",
        "The share of right replies less that of wrong ones. Declining costs nothing.",
        range=_SIGNED,
    ),
)
WRITTEN_FACTS = (
    *fact_accuracy(replace(_ACC, description="How often the reply is the right answer.")),
    _variant(LAMA, "acc_macro"),
    _variant(LAMA, "acc_filtered"),
    *_misses(unit="fact", reducer="group_mean"),
)
# Among all that a model could write, guessing never finds the new answer.
_edit = partial(_variant, EDITED, chance=0.0)
WRITTEN_EDITS = (
    _edit("es", description="How often the reply is the new answer."),
    _edit("ps", description="How often the reply to a reworded question is the new answer."),
    _edit("ns", description="How often similar subjects get another answer.", chance=None),
    _edit("score"),
    *_misses(unit="case"),
)
# A question is right only if both of its orders are.
WRITTEN_DUAL = (
    _variant(DUAL, "acc", chance=1 / 4),
    _variant(DUAL, "acc_dual", chance=1 / 4),
    _variant(DUAL, "acc_both", chance=1 / 16),
    *_misses(unit="pair"),
)
