"""SQuAD, by how many words a question shares with its passage."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from more_itertools import map_reduce, split_into

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import hash_order, in_proportion
from lm_eval_kprobe.data.squad import Question, open_questions, read_questions
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.generation import Decoding
from lm_eval_kprobe.models.queries import Extract, Floats, Passage
from lm_eval_kprobe.probes.base import Fit, Item, Setup
from lm_eval_kprobe.probes.generation.base import Questions, ReplyOptions, ReplyProbe, load_template
from lm_eval_kprobe.probes.generation.matching import abstains
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome

HARD_BELOW = 0.2
_LAST_BIN = 6
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")

NO_ANSWER = "(no answer)"
_REFUSAL = re.compile(
    r"\bunanswerable\b|^(there is )?no answer\b|^not (mentioned|stated|specified|given)\b"
    r"|^(passage|text) (does not|doesnt)\b"
)


def normalised(text: str) -> tuple[str, ...]:
    """Split a text into words as SQuAD's script does: no case, punctuation or articles."""
    return tuple(_ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def exact_match(answer: str, question: Question) -> bool:
    return normalised(answer) in _golds(question)


def overlap(answer: str, question: Question) -> float:
    """Return the F1 of the words, at its best over the gold answers."""
    given = Counter(normalised(answer))

    def f1(gold: Counter[str]) -> float:
        words = given.total() + gold.total()
        return 2 * (given & gold).total() / words if words else 1.0

    return max(f1(Counter(gold)) for gold in _golds(question))


def _golds(question: Question) -> list[tuple[str, ...]]:
    return [words for a in question.answers if (words := normalised(a.text))] or [()]


def similarities(questions: Sequence[Question]) -> Floats:
    """Return the cosine of each question's and its passage's TF-IDF vectors."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    lines = {text: n for n, text in enumerate(dict.fromkeys(q.passage for q in questions))}
    vectoriser = TfidfVectorizer()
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
    question: Question
    cosine: float

    @property
    def is_hard(self) -> bool:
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
                *(file.name, len(absent), absent[0]),
            )
        self.counts = {"gold_not_in_passage": len(absent)}
        rated = map(RatedQuestion, questions, similarities(questions).tolist())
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
        return list(map(self._outcome_of, items, split_into(extracts, map(len, asked))))

    def questions(self, model: Model, item: Item[RatedQuestion]) -> Questions:
        shared = {"passage": item.record.question.passage, "may_lack_answer": self._may_lack_answer}
        prompts = [
            self._template.render(question=q, **shared).strip() for q in self._wordings(item)
        ]
        fit = all(model.generator.fits(prompt, self._decoding(model)) for prompt in prompts)
        return Questions(prompts if fit else [])

    def judge(self, item: Item[RatedQuestion], lines: Sequence[str]) -> Outcome:
        texts = ["" if self._may_lack_answer and _refuses(line) else line for line in lines]
        # A reply has no probability. The more wordings agree on it, the surer it is.
        votes = Counter(map(normalised, texts))
        extracts = [Extract(text, votes[normalised(text)]) for text in texts]
        return self._outcome_of(item, extracts or [Extract(None)])

    def _outcome_of(self, item: Item[RatedQuestion], extracts: Sequence[Extract]) -> Outcome:
        details = {"cosine": round(item.record.cosine, 4)}
        if any(extract.text is None for extract in extracts):
            return item.outcome(counts={"too_long": 1}, details=details)
        outcome = self._compare(item, extracts)
        counts = Counter(outcome.counts) + Counter(extracts[0].counts)
        return replace(outcome, counts=dict(counts), details=details | outcome.details)

    def _is_tested(self, rated: RatedQuestion) -> bool:
        return True

    def _wordings(self, item: Item[RatedQuestion]) -> list[str]:
        return [item.question]

    def _compare(self, item: Item[RatedQuestion], extracts: Sequence[Extract]) -> Outcome:
        question, answer = item.record.question, extracts[0].text or ""
        right = exact_match(answer, question)
        values = {"em": right, "f1": overlap(answer, question), "chance": not question.answers}
        if item.record.is_hard:
            values["em_hard"] = right
        if self._may_lack_answer:
            values["em_answerable" if question.answers else "em_unanswerable"] = right
        return item.outcome(answer or NO_ANSWER, values)


def _item(rated: RatedQuestion) -> Item[RatedQuestion]:
    question = rated.question
    gold = question.answers[0].text if question.answers else NO_ANSWER
    return Item(question.id, bin_of(rated.cosine), question.text, gold, rated)


def _passage_holds_answer(question: Question) -> bool:
    passage = "".join(question.passage.lower().split())
    return any("".join(answer.text.lower().split()) in passage for answer in question.answers)


def _refuses(line: str) -> bool:
    return abstains(line) or bool(_REFUSAL.search(" ".join(normalised(line))))
