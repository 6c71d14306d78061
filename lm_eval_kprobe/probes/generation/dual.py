"""The dual tests (Zhou et al. 2020), asked as a choice between A and B in both orders."""

import re
from collections.abc import Sequence
from typing import get_args

from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.probes.base import Item, Setup
from lm_eval_kprobe.probes.generation.base import (
    DUAL,
    Questions,
    ReplyOptions,
    ReplyProbe,
    load_template,
)
from lm_eval_kprobe.probes.generation.matching import contains, words
from lm_eval_kprobe.probes.sentences.dual import Dual, DualOptions, DualPair, DualSetup, DualTest
from lm_eval_kprobe.stats.metrics import Outcome

# Where it opens a sentence, "A" before most words is the article.
_LETTER = re.compile(
    r"(?<![\w'])(?:B|(?<=[a-z] )A|A(?! +(?!(?:is|makes|does|because|and|or|nor)\b)\w))(?![\w'])"
    r"|^\W*[ab]\W*$"
)
_PLACE = re.compile(r"\b(first|second) (?:sentence|one)\b", re.I)
_UNDECIDED = re.compile(
    r"\W*(?:both|neither)\b|\W*(?:sentences? )?[AB](?: and| or| &|,) [AB]\b", re.I
)


class GeneratedDualOptions(ReplyOptions, DualOptions):
    """The options of `kprobex_generate_dual`."""


class GeneratedDual(ReplyProbe[DualPair]):
    """Asks which of two sentences makes sense, in both orders, before and after a small change."""

    options_type = GeneratedDualOptions
    metrics = DUAL
    batch_size = 32

    def __init__(self, setup: Setup, options: GeneratedDualOptions, inputs: Inputs) -> None:
        self.options = options
        self._template = load_template(inputs, options.template, "dual.jinja", a="90001", b="90002")
        all_tests = DualSetup(data=setup.data, test=get_args(DualTest))
        self.items = Dual(all_tests, options, inputs).items
        self.counts = inputs.counts()

    def questions(self, model: Model, item: Item[DualPair]) -> Questions:
        orders = _in_both_orders(item.record)
        return Questions([self._template.render(a=a, b=b).strip() for a, b in orders])

    def judge(self, item: Item[DualPair], lines: Sequence[str]) -> Outcome:
        orders = _in_both_orders(item.record)
        chosen = [chosen_sentence(*pair) for pair in zip(lines, orders, strict=True)]
        halves = [chosen[:2], chosen[2:]]
        predictions = [one if one == other else None for one, other in halves]
        right, dual_right = (
            prediction == half.sentences[half.gold]
            for prediction, half in zip(predictions, item.record, strict=True)
        )
        return item.outcome(
            " / ".join(prediction or "?" for prediction in predictions)
            if any(predictions)
            else None,
            {"acc": right, "acc_dual": dual_right, "acc_both": right and dual_right},
            {
                "no_choice": chosen.count(None),
                "order_decided": sum(None not in half and half[0] != half[1] for half in halves),
            },
        )


def chosen_sentence(line: str, sentences: Sequence[str]) -> str | None:
    """Return the sentence that a line names by its letter or place, or else repeats."""
    if _UNDECIDED.match(line):
        return None
    unquoted = line
    for sentence in sorted(sentences, key=len, reverse=True):  # they may hold a letter themselves
        unquoted = unquoted.replace(sentence, "")
    if letter := _LETTER.search(unquoted):
        return sentences["B" in letter[0].upper()]
    if place := _PLACE.search(unquoted):
        return sentences[place[1].lower() == "second"]
    repeated = [sentence for sentence in sentences if contains(words(line), words(sentence))]
    # Of two that differ by a word at one end, the longer holds the shorter.
    longest = max(repeated, key=len, default=None)
    return (
        longest if longest and all(contains(words(longest), words(s)) for s in repeated) else None
    )


def _in_both_orders(pair: DualPair) -> list[Sequence[str]]:
    return [order for half in pair for order in (half.sentences, half.sentences[::-1])]
