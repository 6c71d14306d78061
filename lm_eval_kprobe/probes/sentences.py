"""Picks the likeliest of several sentences: CATS (Zhou et al. 2020; Trinh and Le 2018).

A dual test asks a question, and then the same with one word added, deleted, changed or moved.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from more_itertools import longest_common_prefix

from lm_eval_kprobe.data.choices import Choice, read_choices, read_pairs
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import interleave_groups
from lm_eval_kprobe.data.parsing import InputFile
from lm_eval_kprobe.data.text import UNSPACED, has_unspaced_text
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Pll, Scores, Sentence
from lm_eval_kprobe.options import FileOptions
from lm_eval_kprobe.probes.base import Fit, Item, Probe, RecordT, Setup
from lm_eval_kprobe.probes.candidates import logp, winner
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome

_WORD_OR_MARK = re.compile(rf"\s*(?:[^\W{UNSPACED}]+|\S)")

_Test = Literal["ca", "wsc", "sm", "smr", "swag", "hella_swag", "arct_1", "arct_2"]
DualPair = tuple[Choice, Choice]
DualTest = Literal["add", "del", "sub", "swap"]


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


class SentenceProbe(Probe[RecordT]):
    """A probe that compares sentences per token. Its items' ids end in their line's number."""

    needs = ("scores", "tokenizer")

    def in_scoring_order(self, items: Sequence[Item[RecordT]]) -> Sequence[Item[RecordT]]:
        """Sort items by file and line, since neighbouring lines often begin alike."""
        return sorted(items, key=lambda item: (item.group, int(item.id.rpartition("/")[2])))


class SentenceChoice(SentenceProbe[Choice]):
    """Asks which of several sentences a model finds likeliest, per token."""

    setup_type = ChoiceSetup
    options_type = ChoiceOptions
    metrics = standard.CHOICE
    batch_size = 32
    tokens_per_item = 24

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
    """Open the named CATS test files, keyed by test name, or by "" if `tests` is one string."""
    groups = {"": tests} if isinstance(tests, str) else {test: test for test in tests}
    return {group: inputs.published(f"{folder}/{test}.txt") for group, test in groups.items()}


def in_turns(items: Iterable[Item[RecordT]]) -> list[Item[RecordT]]:
    """Shuffle items by hash, interleave their groups, and prefix each id with its group.

    The ids come in as line numbers. An item whose group is empty, as when there is only one file,
    keeps its id.
    """
    return [
        replace(item, id=f"{item.group}/{item.id}") if item.group else item
        for item in interleave_groups(items)
    ]


def choose(scored: Sequence[Scores]) -> tuple[int | None, list[float]]:
    """Return the index of the likeliest sentence per token (None on a tie), and all scores."""
    means = np.array([scores.overall_mean for scores in scored])
    return winner(means), means.round(4).tolist()


def shared_ending(texts: Sequence[str]) -> str:
    """Return the whole words and punctuation that follow the last place where the texts differ."""
    backwards = (reversed(_WORD_OR_MARK.findall(text)) for text in texts)
    return "".join(reversed(list(longest_common_prefix(backwards))))


@dataclass(frozen=True)
class Contribution:
    """A word that both sentences have, or the words in which they differ at one place."""

    right: str
    wrong: str
    q: float
    """log P(these words | the right sentence) - log P(these words | the wrong sentence)."""


def by_word(text: str) -> Sentence:
    """Split a text into words to be scored one by one. Unspaced scripts split by character."""
    return Sentence(tuple(re.findall(rf"\s*(?:[^\s{UNSPACED}]+|\S)", text)))


def contributions(sentences: Sequence[Sentence], scores: Sequence[Scores]) -> list[Contribution]:
    """Split the log-probability difference of a right and a wrong sentence over aligned words."""
    right, wrong = ([piece.strip() for piece in sentence.pieces] for sentence in sentences)
    blocks, matcher = [], SequenceMatcher(None, right, wrong, autojunk=False)
    for tag, i, i_end, j, j_end in matcher.get_opcodes():
        if tag == "equal":
            blocks += [(slice(i + n, i + n + 1), slice(j + n, j + n + 1)) for n in range(i_end - i)]
        else:
            blocks.append((slice(i, i_end), slice(j, j_end)))
    return [
        Contribution(
            _joined_words(sentences[0].pieces[a]),
            _joined_words(sentences[1].pieces[b]),
            float(scores[0].totals[a].sum() - scores[1].totals[b].sum()),
        )
        for a, b in blocks
    ]


def _joined_words(pieces: Sequence[str]) -> str:
    """Join pieces of a sentence, with single spaces and none at the ends."""
    return " ".join("".join(pieces).split())


def shared_total(parts: Sequence[Contribution]) -> float:
    """Sum right-minus-wrong log-probabilities over the words that both sentences share (Q)."""
    return sum(part.q for part in parts if part.right == part.wrong)


class DualSetup(Setup):
    """Which of the published dual tests to ask: one, or a list."""

    test: DualTest | tuple[DualTest, ...] = "add"


class DualOptions(PllOptions):
    """`pairs` names a file of the user's own pairs."""

    pairs: Path | None = None


class Dual(SentenceProbe[DualPair]):
    """Asks which of two sentences is likelier, and again after a word in them is changed."""

    setup_type = DualSetup
    options_type = DualOptions
    metrics = standard.DUAL
    batch_size = 16
    tokens_per_item = 36

    def __init__(self, setup: DualSetup, options: DualOptions, inputs: Inputs) -> None:
        self._pll = options.pll
        if setup.data == "mini":
            files = {"": inputs.mini("duals.tsv")}
        elif options.pairs:
            files = {"": inputs.open("pairs", options.pairs)}
        else:
            files = published_tests(inputs, "cats/Robust_commonsense_test", setup.test)
        items = [
            Item(
                str(line),
                test,
                question=" / ".join(" | ".join(half.sentences) for half in pair),
                gold=" / ".join(half.sentences[half.gold] for half in pair),
                record=pair,
            )
            for test, file in files.items()
            for line, pair in enumerate(read_pairs(file, options.layout()), start=1)
        ]
        # Published files are sorted. The mini set is not, and stored runs have its first items.
        self.items = items if setup.data == "mini" else in_turns(items)
        self.counts = inputs.counts()

    def cost(self, item: Item[DualPair], model: Model) -> int:
        sentences = [by_word(text) for half in item.record for text in half.sentences]
        return sum(len(s.pieces) if model.asks_piece_by_piece else 1 for s in sentences)

    def score(self, model: Model, items: Sequence[Item[DualPair]], fit: Fit) -> list[Outcome]:
        texts = dict.fromkeys(t for item in items for half in item.record for t in half.sentences)
        sentences = {text: by_word(text) for text in texts}
        scored = model.score_sentences(list(sentences.values()), self._pll)
        scores = dict(zip(texts, scored, strict=True))
        outcomes = []
        for item in items:
            original, dual = (_judge(half, sentences, scores) for half in item.record)
            right, dual_right = original["right"], dual["right"]
            predictions = [original["prediction"], dual["prediction"]]
            values = {
                "acc": right,
                "acc_dual": dual_right,
                "acc_both": right and dual_right,
                "consistency": right == dual_right and None not in predictions,
                "acc_contrast": standard.has_contrast([original, dual]),
                **logp([scores[half.sentences[half.gold]].overall_mean for half in item.record]),
            }
            outcomes.append(
                item.outcome(
                    " / ".join(prediction or "?" for prediction in predictions),
                    values,
                    {"tied": predictions.count(None)},
                    {"original": original, "dual": dual},
                )
            )
        return outcomes


def _judge(
    choice: Choice, sentences: dict[str, Sentence], scores: dict[str, Scores]
) -> dict[str, Any]:
    """Pick the likelier of two sentences. Return the pick, if it is right, and per-word scores."""
    texts = (choice.sentences[choice.gold], choice.sentences[1 - choice.gold])
    best, means = choose([scores[text] for text in texts])
    parts = contributions([sentences[text] for text in texts], [scores[text] for text in texts])
    return {
        "prediction": None if best is None else texts[best],
        "right": best == 0,
        "scores": means,
        "words": [(part.right, part.wrong, round(part.q, 3)) for part in parts],
        "Q": round(shared_total(parts), 3),
    }
