"""Edits that pile up over the years, on TempLAMA (Dhingra et al. 2022; Zheng et al. 2023)."""

import math
from collections.abc import Sequence

from more_itertools import chunked

from lm_eval_kprobe.data.edits import Chain, read_chains
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import interleave_groups
from lm_eval_kprobe.editors.base import Edit, NewFact
from lm_eval_kprobe.editors.cases import Cases
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.options import Options
from lm_eval_kprobe.probes.base import Fit, Item, Setup
from lm_eval_kprobe.probes.candidates import logp, winner
from lm_eval_kprobe.probes.edits.base import EditedAnswers, EditingProbe, Quiz, question
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome


class TempLama(EditingProbe[Chain]):
    """Teaches a fact's answers year by year, and tests whether the model keeps them all."""

    metrics = standard.TEMPLAMA

    def __init__(self, setup: Setup, options: Options, inputs: Inputs) -> None:
        chains = read_chains(inputs)
        self.items = interleave_groups(
            Item(chain.id, chain.relation, f"{chain.question} ___", _by_year(chain.answers), chain)
            for chain in chains
        )
        records = [chain.as_record() for chain in chains]
        super().__init__(options, Cases(records, tested=records, pool=records), inputs)

    def cost(self, item: Item[Chain], model: Model) -> int:
        return len(item.record.answers) ** 2 + 1

    def score(self, model: Model, items: Sequence[Item[Chain]], fit: Fit) -> list[Outcome]:
        """Teach each fact's yearly answers as edits, and test how many the model then recalls."""
        asked = [edit for item in items for edit in _edits(item.record)]
        answers = chunked(self.ask_under_edits(model, asked), 2)
        return [_judge(item, *own) for item, own in zip(items, answers, strict=True)]


def _judge(item: Item[Chain], after_first: EditedAnswers, after_all: EditedAnswers) -> Outcome:
    """Compute a changing fact's accuracy over the years, and how its oldest answer faded."""
    years, golds = zip(*item.record.answers, strict=True)
    answers, final = tuple(dict.fromkeys(golds)), [row for _, row in after_all.scored]
    can_read = [after_all.can_read[answer] for answer in answers]
    ((_, oldest),) = after_first.scored
    winners = [winner(logprobs) for logprobs in final]
    predicted = [answers[w] if w is not None and can_read[w] else "?" for w in winners]
    right = [row[answers.index(gold)] for row, gold in zip(final, golds, strict=True)]
    values = {
        "acc": sum(map(str.__eq__, predicted, golds)) / len(golds),
        "chance": 1 / len(answers),
        **logp(right if all(can_read) else []),
        "p_oldest_after_first": math.exp(oldest[0]),
        "p_oldest_after_all": math.exp(final[0][0]),
    }
    counts = after_all.findings.counts | {
        "tied": winners.count(None),
        "answer_unreadable": not all(can_read),
    }
    prediction = _by_year(list(zip(years, predicted, strict=True)))
    return item.outcome(prediction, values, counts, after_all.findings.details)


def _edits(chain: Chain) -> list[tuple[Edit, Sequence[Quiz]]]:
    """Build two edits and their test questions: one teaches the first year, one teaches all."""
    record, answers = chain.as_record(), dict.fromkeys(gold for _, gold in chain.answers)
    facts = [NewFact(chain.prompt(y), gold, chain.subject_span(y)) for y, gold in chain.answers]
    questions = [question(fact.prompt, *answers) for fact in facts]
    oldest = question(facts[0].prompt, facts[0].answer)
    return [
        (Edit(record, facts[:1], questions, later_facts=facts[1:]), [Quiz([oldest])]),
        (Edit(record, facts, questions), [Quiz(questions)]),
    ]


def _by_year(answers: Sequence[tuple[str, str]]) -> str:
    """Write answers as "2010: A; 2011: B"."""
    return "; ".join(f"{year}: {answer}" for year, answer in answers)
