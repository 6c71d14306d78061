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
class RatedQuestion:
    """A question, with the TF-IDF cosine between it and its passage."""

    question: Question
    cosine: float

    @property
    def is_hard(self) -> bool:
        """Whether the question has an answer, and shares few words with its passage."""
        return bool(self.question.answers) and self.cosine < HARD_BELOW


class Squad(ReplyProbe[RatedQuestion]):
    """Asks questions on passages. A reader marks its answer, and any other model writes it."""

    setup_type = SquadSetup
    options_type = SquadOptions
    needs = ()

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
        rated = map(RatedQuestion, questions, cosines.tolist())
        items = hash_order(map(_item, filter(self._is_tested, rated)), lambda item: item.id)
        # In proportion, so that a limit's mean is that of the whole file.
        strata = map_reduce(items, lambda item: (not item.record.question.answers, item.group))
        self.items = in_proportion(strata[key] for key in sorted(strata))
        self.metrics = standard.SQUAD2 if self._may_lack_answer else standard.SQUAD1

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

    def cost(self, item: Item[RatedQuestion], model: Model) -> int:
        return len(self._wordings(item))

    def score(self, model: Model, items: Sequence[Item[RatedQuestion]], fit: Fit) -> list[Outcome]:
        if model.lacks("reading"):
            return super().score(model, items, fit)
        asked = [
            [
                Passage(text, item.record.question.passage, self._may_lack_answer)
                for text in self._wordings(item)
            ]
            for item in items
        ]
        extracts = model.extract([passage for own in asked for passage in own])
        return list(map(self._marked_outcome, items, split_into(extracts, map(len, asked))))

    def prompts(self, model: Model, item: Item[RatedQuestion]) -> Prompts:
        shared = {"passage": item.record.question.passage, "may_lack_answer": self._may_lack_answer}
        prompts = [
            self._template.render(question=q, **shared).strip() for q in self._wordings(item)
        ]
        fit = all(model.generator.fits(prompt, self._decoding(model)) for prompt in prompts)
        return Prompts(prompts if fit else [])

    def grade(self, item: Item[RatedQuestion], replies: Sequence[Reply]) -> Outcome:
        if not replies:
            return with_verdicts(self._too_long(item), [], [])
        extracts, grades, wordy = read_replies(item.question, replies, self._key(item))
        outcome = self._compare(item, extracts)
        outcome.counts["extra_words"] = wordy
        return with_verdicts(outcome, replies, grades)

    def _marked_outcome(self, item: Item[RatedQuestion], extracts: Sequence[Extract]) -> Outcome:
        """Score the answers that a reader marked, unless the question was too long for it."""
        if any(extract.text is None for extract in extracts):
            return self._too_long(item)
        outcome = self._compare(item, extracts)
        return replace(outcome, counts=dict(Counter(outcome.counts) + Counter(extracts[0].counts)))

    def _too_long(self, item: Item[RatedQuestion]) -> Outcome:
        """Build the outcome of a question that did not fit the model, and so has no values."""
        return replace(self._blank(item), counts={"too_long": 1})

    def _blank(self, item: Item[RatedQuestion]) -> Outcome:
        """Build an item's outcome before it is scored."""
        return item.outcome(details={"cosine": round(item.record.cosine, 4)})

    def _key(self, item: Item[RatedQuestion]) -> AnswerKey:
        """Return a question's true answers, with the rules by which they are matched."""
        golds = [answer.text for answer in item.record.question.answers]
        return AnswerKey(golds, self._may_lack_answer, item.record.is_hard, self._by_characters)

    def _is_tested(self, rated: RatedQuestion) -> bool:
        """Tell whether a question of the file belongs to this task."""
        return True

    def _wordings(self, item: Item[RatedQuestion]) -> list[str]:
        """Return the wordings in which a question is asked."""
        return [item.question]

    def _compare(self, item: Item[RatedQuestion], extracts: Sequence[Extract]) -> Outcome:
        """Score the answer to each wording against the gold answers."""
        return answer_outcome(self._blank(item), extracts, self._key(item))


def _item(rated: RatedQuestion) -> Item[RatedQuestion]:
    """Turn a question into an item, which is grouped by its similarity to the passage."""
    question = rated.question
    gold = question.answers[0].text if question.answers else NO_ANSWER
    return Item(question.id, bin_of(rated.cosine), question.text, gold, rated)


def _passage_holds_answer(question: Question) -> bool:
    passage = "".join(question.passage.lower().split())
    return any("".join(answer.text.lower().split()) in passage for answer in question.answers)


class ParaphraseOptions(SquadOptions, FileOptions):
    triples: Path | None = None


class ParaphrasedSquad(Squad):
    """Asks each hard question in several wordings, and scores the answer that is surest."""

    options_type = ParaphraseOptions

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

    def _is_tested(self, rated: RatedQuestion) -> bool:
        return rated.is_hard

    def _wordings(self, item: Item[RatedQuestion]) -> list[str]:
        """Return the question, and then each variant with one word replaced."""
        text, told = item.question, set(_WORD.findall(item.record.question.passage.lower()))
        variants = [
            text[: found.start()] + other + text[found.end() :]
            for found in _WORD.finditer(text)
            if (word := found[0].lower()) not in told and word not in stop_words()
            for other in sorted(self._related.get(word, set()) & told)
            if other not in stop_words()
        ]
        return [text, *variants]

    def _compare(self, item: Item[RatedQuestion], extracts: Sequence[Extract]) -> Outcome:
        return wordings_outcome(self._blank(item), extracts, self._key(item), self._wordings(item))
