"""Picks the likeliest of several sentences: CATS (Zhou et al. 2020; Trinh and Le 2018)."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Literal

import numpy as np

from lm_eval_kprobe.data.choices import Choice, read_choices
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import interleave_groups
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.text import UNSPACED, has_unspaced_text
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Pll, Scores, Sentence
from lm_eval_kprobe.options import FileOptions
from lm_eval_kprobe.probes.base import Fit, Item, Probe, RecordT, Setup
from lm_eval_kprobe.probes.candidates import winner
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome

_WORD_OR_MARK = re.compile(rf"\s*(?:[^\W{UNSPACED}]+|\S)")


_Test = Literal["ca", "wsc", "sm", "smr", "swag", "hella_swag", "arct_1", "arct_2"]


class ChoiceSetup(Setup):
    """Which of the published tests to ask: one, or a list."""

    test: _Test | tuple[_Test, ...] = "ca"


class PllOptions(FileOptions):
    """How a masked model scores a whole sentence."""

    pll: Pll = "original"


class ChoiceOptions(PllOptions):
    """A file of the user's own questions, and which part of a sentence is scored."""

    choices: Path | None = None
    span: Literal["whole", "after"] = "whole"


class SentenceChoice(Probe[Choice]):
    """Asks which of several sentences a model finds likeliest, per token."""

    setup_type = ChoiceSetup
    options_type = ChoiceOptions
    needs = ("scores", "tokenizer")
    metrics = standard.CHOICE
    batch_size = 32

    def __init__(self, setup: ChoiceSetup, options: ChoiceOptions, inputs: Inputs) -> None:
        self._options = options
        if options.choices:
            files = {"": inputs.open("choices", options.choices)}
        else:
            files = published_tests(inputs, "cats/commonsense_ability_test", setup.test)
        self.items = in_turns(
            Item(str(line), test, " | ".join(one.sentences), one.sentences[one.gold], one)
            for test, file in files.items()
            for line, one in enumerate(read_choices(file, options.layout()), start=1)
        )
        self.counts = inputs.counts()
        if options.span == "after" and any(has_unspaced_text(i.question) for i in self.items):
            for file in files.values():
                file.log.features.add("unspaced_text")

    def cost(self, item: Item[Choice], model: Model) -> int:
        return len(item.record.sentences)

    def in_scoring_order(self, items: Sequence[Item[Choice]]) -> Sequence[Item[Choice]]:
        return in_file_order(items)

    def score(self, model: Model, items: Sequence[Item[Choice]], fit: Fit) -> list[Outcome]:
        partial = self._options.span == "after"
        endings = [shared_ending(item.record.sentences) if partial else "" for item in items]
        sentences = [
            Sentence((ending,), given=text.removesuffix(ending)) if ending else Sentence((text,))
            for item, ending in zip(items, endings, strict=True)
            for text in item.record.sentences
        ]
        scored = iter(model.score_sentences(sentences, self._options.pll))
        outcomes = []
        for item, ending in zip(items, endings, strict=True):
            own, gold = list(islice(scored, len(item.record.sentences))), item.record.gold
            best, means = choose(own)
            outcomes.append(
                item.outcome(
                    None if best is None else item.record.sentences[best],
                    {"acc": best == gold, "chance": 1 / len(own), "logp": own[gold].overall_mean},
                    {"tied": best is None, "scored_whole": partial and not ending},
                    {"scores": means},
                )
            )
        return outcomes


def published_tests(
    inputs: Inputs, folder: str, tests: str | Sequence[str]
) -> dict[str, InputFile]:
    """Open CATS files, by the group that their items get. A single test needs no group."""
    groups = {"": tests} if isinstance(tests, str) else {test: test for test in tests}
    return {group: inputs.published(f"{folder}/{test}.txt") for group, test in groups.items()}


def in_turns(items: Iterable[Item[RecordT]]) -> list[Item[RecordT]]:
    """Order items whose ids are line numbers by hash, with their files taking turns.

    An item's group, which names its file if there are several, is put before its id.
    """
    return [
        replace(item, id=f"{item.group}/{item.id}") if item.group else item
        for item in interleave_groups(items)
    ]


def in_file_order(items: Iterable[Item[RecordT]]) -> list[Item[RecordT]]:
    """Sort items by file and line, since neighbouring lines often begin alike."""
    return sorted(items, key=lambda item: (item.group, int(item.id.rpartition("/")[2])))


def choose(scored: Sequence[Scores]) -> tuple[int | None, list[float]]:
    """Return the index of the likeliest sentence per token (None on a tie), and all scores."""
    means = np.array([scores.overall_mean for scores in scored])
    return winner(means), means.round(4).tolist()


def shared_ending(texts: Sequence[str]) -> str:
    """Return the whole words and punctuation that follow the last place where the texts differ."""
    backwards = (reversed(_WORD_OR_MARK.findall(text)) for text in texts)
    shared = takewhile(lambda words: len(set(words)) == 1, zip(*backwards, strict=False))
    return "".join(reversed([words[0] for words in shared]))
