"""SQuAD, by how many words a question shares with its passage.

Its hard questions can also be asked again, with a word of the passage in place of a related one.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from more_itertools import map_reduce, split_into

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import hash_order, in_proportion
from lm_eval_kprobe.data.squad import Question, open_questions, read_questions
from lm_eval_kprobe.data.text import UNSPACED, has_unspaced_text
from lm_eval_kprobe.data.triples import read_knowledge, stop_words
from lm_eval_kprobe.grading.outcomes import with_verdicts
from lm_eval_kprobe.grading.reading import (
    NO_ANSWER,
    AnswerKey,
    answer_outcome,
    read_replies,
    wordings_outcome,
)
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.generation import Decoding, Reply
from lm_eval_kprobe.models.queries import Extract, Floats, Passage
from lm_eval_kprobe.options import FileOptions
from lm_eval_kprobe.probes.base import Fit, Item, Setup
from lm_eval_kprobe.probes.generation.base import Prompts, ReplyOptions, ReplyProbe, load_template
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome

# A question is hard if it has an answer, and a lower cosine than this with its passage.
HARD_BELOW = 0.2
_LAST_BIN = 6
# Chinese and the like have no spaces, so each pair of neighbouring characters stands for a word.
_UNSPACED_WORD = rf"(?=([{UNSPACED}]{{2}}|\b[^\W{UNSPACED}]{{2,}}))"

# As for the difficulty, a word has two characters or more.
_WORD = re.compile(r"\w\w+")
_RELATIONS = ("Synonym", "SimilarTo", "IsA")


def similarities(questions: Sequence[Question], *, by_characters: bool = False) -> Floats:
    """Return the cosine of each question's and its passage's TF-IDF vectors."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    lines = {text: n for n, text in enumerate(dict.fromkeys(q.passage for q in questions))}
    vectoriser = TfidfVectorizer(**{"token_pattern": _UNSPACED_WORD} if by_characters else {})
    try:
        passages = vectoriser.fit_transform(list(lines))
    except ValueError as error:
        raise KprobeError(
            "The passages hold no words. Check each paragraph's 'context'."
        ) from error
    asked = vectoriser.transform([question.text for question in questions])
    cosines: Floats = asked.multiply(passages[[lines[q.passage] for q in questions]]).sum(axis=1).A1
    return cosines


def bin_of(cosine: float) -> str:
    """Name the range of similarities that a cosine falls in, such as "0.1-0.2"."""
    tenths = min(int(10 * cosine), _LAST_BIN)
    return f"{tenths / 10}-{1.0 if tenths == _LAST_BIN else (tenths + 1) / 10}"


class SquadSetup(Setup):
    release: Literal["1.1", "2.0"] = "1.1"
    """In 2.0, a passage may hold no answer."""


class SquadOptions(ReplyOptions):
    questions: Path | None = None


@dataclass(frozen=True)
class Reading:
    """A question's passage, the TF-IDF cosine between the two, and the true answers."""

    passage: str
    cosine: float
    key: AnswerKey


class Squad(ReplyProbe[Reading]):
    """Reading comprehension (SQuAD): a QA model extracts the answer, and others generate it."""

    setup_type = SquadSetup
    options_type = SquadOptions
    needs = ()
    asks_only_hard = False

    def __init__(self, setup: SquadSetup, options: Any, inputs: Inputs) -> None:
        self.options, self._may_lack_answer = options, setup.release == "2.0"
        self._template = load_template(
            inputs,
            options.template,
            "reading.jinja",
            question="90001",
            passage="90002",
            may_lack_answer=self._may_lack_answer,
        )
        file = open_questions(options.questions, f"dev-v{setup.release}", inputs)
        questions = read_questions(file)
        if not self._may_lack_answer and (odd := [q.id for q in questions if not q.answers]):
            raise KprobeError(
                f"{file.name} has {len(odd):,} questions without an answer, such as {odd[0]!r}, "
                "and this task lets no model say so. Use kprobex_squad2."
            )
        if absent := [q.id for q in questions if q.answers and not _passage_holds_answer(q)]:
            log.warning(
                "%s: %d questions have an answer that is not in their passage, such as %r. They "
                "are tested, and a reader cannot get them right.",
                file.name,
                len(absent),
                absent[0],
            )
        self.counts = {"gold_not_in_passage": len(absent)}
        self._by_characters = 2 * sum(has_unspaced_text(q.text) for q in questions) > len(questions)
        if self._by_characters:  # earlier releases scored such files by spaces
            inputs.record("questions", "by characters")
        cosines = similarities(questions, by_characters=self._by_characters)
        items = hash_order(map(self._item, questions, cosines.tolist()), lambda item: item.id)
        tested = [item for item in items if item.record.key.is_hard or not self.asks_only_hard]
        # In proportion, so that a limit's mean is that of the whole file.
        strata = map_reduce(tested, lambda item: (not item.record.key.golds, item.group))
        self.items = in_proportion(strata[key] for key in sorted(strata))
        self.metrics = standard.SQUAD2 if self._may_lack_answer else standard.SQUAD1

    def _item(self, question: Question, cosine: float) -> Item[Reading]:
        """Turn a question into an item, which is grouped by its similarity to the passage."""
        golds = [answer.text for answer in question.answers]
        is_hard = bool(golds) and cosine < HARD_BELOW
        key = AnswerKey(golds, self._may_lack_answer, is_hard, self._by_characters)
        reading, shown = Reading(question.passage, cosine, key), golds[0] if golds else NO_ANSWER
        return Item(question.id, bin_of(cosine), question.text, shown, reading)

    @property
    def only_generates(self) -> bool:
        return True

    def decoding(self, model: Model) -> Decoding | None:
        return self._decoding(model) if model.lacks("reading") else None

    def check(self, model: Model) -> None:
        if model.lacks("reading") and model.lacks("generation"):
            raise KprobeError(
                f"This {model.kind} model can neither mark an answer in a passage nor write "
                "one. Use a question-answering checkpoint under --model kprobe, or a model "
                "that generates."
            )
        super().check(model)

    def cost(self, item: Item[Reading], model: Model) -> int:
        return len(self._wordings(item))

    def score(self, model: Model, items: Sequence[Item[Reading]], fit: Fit) -> list[Outcome]:
        if model.lacks("reading"):
            return super().score(model, items, fit)
        asked = [
            [Passage(q, item.record.passage, self._may_lack_answer) for q in self._wordings(item)]
            for item in items
        ]
        extracts = model.extract([passage for own in asked for passage in own])
        return list(map(self._marked_outcome, items, split_into(extracts, map(len, asked))))

    def prompts(self, model: Model, item: Item[Reading]) -> Prompts:
        shared = {"passage": item.record.passage, "may_lack_answer": self._may_lack_answer}
        prompts = [
            self._template.render(question=q, **shared).strip() for q in self._wordings(item)
        ]
        fit = all(model.generator.fits(prompt, self._decoding(model)) for prompt in prompts)
        return Prompts(prompts if fit else [])

    def grade(self, item: Item[Reading], replies: Sequence[Reply]) -> Outcome:
        if not replies:
            return with_verdicts(self._too_long(item), [], [])
        extracts, grades, wordy = read_replies(item.question, replies, item.record.key)
        outcome = self._grade_answers(item, extracts)
        outcome.counts["extra_words"] = wordy
        return with_verdicts(outcome, replies, grades)

    def _marked_outcome(self, item: Item[Reading], extracts: Sequence[Extract]) -> Outcome:
        """Score the answers that a reader marked, unless the question was too long for it."""
        if any(extract.text is None for extract in extracts):
            return self._too_long(item)
        outcome = self._grade_answers(item, extracts)
        return replace(outcome, counts=dict(Counter(outcome.counts) + Counter(extracts[0].counts)))

    def _too_long(self, item: Item[Reading]) -> Outcome:
        """Build the outcome of a question that did not fit the model, and so has no values."""
        return replace(self._blank(item), counts={"too_long": 1})

    def _blank(self, item: Item[Reading]) -> Outcome:
        """Start an item's outcome, yet without a grade, with its question-passage similarity."""
        return item.outcome(details={"cosine": round(item.record.cosine, 4)})

    def _wordings(self, item: Item[Reading]) -> list[str]:
        """Return the versions of an item's question to ask. Here, that is only the original."""
        return [item.question]

    def _grade_answers(self, item: Item[Reading], extracts: Sequence[Extract]) -> Outcome:
        """Grade the answer to a question against the true answers, by exact match and F1."""
        return answer_outcome(self._blank(item), extracts, item.record.key)


def _passage_holds_answer(question: Question) -> bool:
    passage = "".join(question.passage.lower().split())
    return any("".join(answer.text.lower().split()) in passage for answer in question.answers)


class ParaphraseOptions(SquadOptions, FileOptions):
    triples: Path | None = None


class ParaphrasedSquad(Squad):
    """Paraphrases questions that share few words with their passage, and asks all versions."""

    options_type = ParaphraseOptions
    asks_only_hard = True

    def __init__(self, setup: SquadSetup, options: ParaphraseOptions, inputs: Inputs) -> None:
        super().__init__(setup, options, inputs)
        self.metrics = standard.PARAPHRASE
        self._related: defaultdict[str, set[str]] = defaultdict(set)
        for triple in read_knowledge(options.triples, options.layout(), inputs):
            if triple.relation in _RELATIONS:
                head, tail = triple.head.lower(), triple.tail.lower()
                self._related[head].add(tail)
                self._related[tail].add(head)
        if not self._related:
            raise KprobeError(
                f"{options.triples} has no triple of the relations {', '.join(_RELATIONS)}. "
                "Add some, or scope the option triples to other tasks."
            )
        if not self.items:
            raise KprobeError(
                f"{options.questions} has no hard question: none with an answer has a cosine under "
                f"{HARD_BELOW}. Add some that share fewer words with their passage."
            )
        self.counts = {**self.counts, **inputs.counts()}

    def _wordings(self, item: Item[Reading]) -> list[str]:
        """Return the question, then variants with one word swapped for a related passage word."""
        text, told = item.question, set(_WORD.findall(item.record.passage.lower()))
        variants = [
            text[: found.start()] + other + text[found.end() :]
            for found in _WORD.finditer(text)
            if (word := found[0].lower()) not in told and word not in stop_words()
            for other in sorted(self._related.get(word, set()) & told)
            if other not in stop_words()
        ]
        return [text, *variants]

    def _grade_answers(self, item: Item[Reading], extracts: Sequence[Extract]) -> Outcome:
        """Grade the answers to a question's paraphrases against the true answers."""
        return wordings_outcome(self._blank(item), extracts, item.record.key, self._wordings(item))
