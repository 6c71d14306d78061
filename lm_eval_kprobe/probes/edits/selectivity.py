"""A short test of editing, which asks only what `selectivity` needs."""

from collections.abc import Sequence
from dataclasses import replace

from lm_eval_kprobe.data.edits import EditRecord
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.ordering import hash_order
from lm_eval_kprobe.editors.base import Edit, NewFact
from lm_eval_kprobe.editors.cases import CaseOptions, load_cases
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.queries import Gap
from lm_eval_kprobe.probes.base import Fit, Item
from lm_eval_kprobe.probes.candidates import logp, winner
from lm_eval_kprobe.probes.edits.base import EditedAnswers, EditingProbe, Quiz, question
from lm_eval_kprobe.probes.edits.counterfact import NEW, OLD, KnowEditSetup, preference
from lm_eval_kprobe.stats import standard
from lm_eval_kprobe.stats.metrics import Outcome

# A case's neighbours tend to go the same way, so further tokens are better spent on further cases.
_NEIGHBOURS = 2


class Selectivity(EditingProbe[EditRecord]):
    """A short editing test: does the new answer win on a paraphrase, but not on other facts?"""

    setup_type = KnowEditSetup
    options_type = CaseOptions
    metrics = standard.SELECTIVE

    def __init__(self, setup: KnowEditSetup, options: CaseOptions, inputs: Inputs) -> None:
        cases = load_cases(options, inputs, mini=setup.data == "mini", published=setup.file)
        super().__init__(options, cases, inputs)
        complete = [_shortened(r) for r in cases.tested if r.old and r.paraphrases and r.neighbours]
        self.counts = cases.counts | {"cases_incomplete": len(cases.tested) - len(complete)}
        self.items = [
            Item(record.id, "", f"{question(record.paraphrases[0]).before}___", record.new, record)
            for record in hash_order(complete, lambda record: record.id)
        ]

    def cost(self, item: Item[EditRecord], model: Model) -> int:
        return sum(len(gap.answers) for gap in _questions(item.record))

    def score(self, model: Model, items: Sequence[Item[EditRecord]], fit: Fit) -> list[Outcome]:
        edits = [Edit(i.record, [NewFact.of(i.record)], _questions(i.record)) for i in items]
        asked = [(edit, [Quiz(edit.questions)]) for edit in edits]
        return list(map(_judge, items, self.ask_under_edits(model, asked)))


def _shortened(record: EditRecord) -> EditRecord:
    """Return the record with only one paraphrase and up to two neighbours, chosen by hash."""
    return replace(
        record,
        paraphrases=tuple(hash_order(record.paraphrases, str)[:1]),
        neighbours=tuple(hash_order(record.neighbours, lambda other: other.prompt)[:_NEIGHBOURS]),
    )


def _questions(record: EditRecord) -> list[Gap]:
    """Return the paraphrase and then the neighbours, each with its true answer and the new one."""
    return [
        question(record.paraphrases[0], record.old, record.new),
        *(question(other.prompt, other.answer, record.new) for other in record.neighbours),
    ]


def _judge(item: Item[EditRecord], answered: EditedAnswers) -> Outcome:
    """Compute whether an edit's new answer won on the paraphrase and lost on the neighbours."""
    record, asked, can_read = item.record, answered.scored, answered.can_read
    gap, reworded = asked[0]
    values = {
        "ps": preference("p", asked[:1], NEW, can_read)["ps"],
        "ns": preference("n", asked[1:], OLD, can_read)["ns"],
        **logp(reworded[NEW] if can_read[record.new] else []),
    }
    counts = {
        "answer_unreadable": not all(can_read.values()),
        "new_equals_old": record.new == record.old,
        "tied": sum(winner(pair) is None for _, pair in asked),
    }
    best = winner(reworded)
    return item.outcome(
        None if best is None else gap.answers[best],
        values,
        counts | answered.findings.counts,
        {"old": record.old, "new": record.new} | answered.findings.details,
    )
