"""IKE (Zheng et al. 2023), judged by what the model writes."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.edits import EditRecord
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.base import Edit
from lm_eval_kprobe.editors.cases import CaseOptions, load_cases
from lm_eval_kprobe.editors.demonstrations import NewFact
from lm_eval_kprobe.editors.ike import Ike, IkeOptions
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.models.generation import Decoding
from lm_eval_kprobe.models.queries import Gap
from lm_eval_kprobe.probes.base import Item, Setup
from lm_eval_kprobe.probes.generation.base import EDITS, Questions, ReplyOptions, ReplyProbe
from lm_eval_kprobe.probes.generation.matching import Blank, Matcher, mentions
from lm_eval_kprobe.stats.metrics import Outcome


class GeneratedIkeOptions(ReplyOptions, CaseOptions, IkeOptions):
    pass


class GeneratedIke(ReplyProbe[EditRecord]):
    """Puts a new fact into the prompt, and checks for which subjects the model then writes it."""

    options_type = GeneratedIkeOptions
    fixed_editor = "ike"
    batch_size = 8

    def __init__(self, setup: Setup, options: GeneratedIkeOptions, inputs: Inputs) -> None:
        cases = load_cases(options, inputs, mini=setup.data == "mini")
        self.options, self._editor = options, Ike(options, cases, inputs)
        self.counts = cases.counts
        self.items = [Item(r.id, "", f"{r.prompt} ___", r.new, r) for r in cases.tested]
        left_out = set()
        for name, prompts in {"ps": "paraphrases", "ns": "neighbours"}.items():
            if not any(getattr(record, prompts) for record in cases.tested):
                log.warning("The edits have no %s, so %s and score are left out.", prompts, name)
                left_out |= {name, "score"}
        headline = "es" if left_out else "score"
        self.metrics = [
            replace(m, headline=m.name == headline) for m in EDITS if m.name not in left_out
        ]

    def questions(self, model: Model, item: Item[EditRecord]) -> Questions:
        gaps = [Gap(text, ()) for text in item.record.prompts()]
        edit = Edit(item.record, [NewFact.of(item.record)], gaps)
        with self._editor.applied(_WithRoomToReply(model, self._decoding(model)), edit) as edited:
            prompts = [edited.in_context(gap).before for gap in gaps]
        return Questions(prompts, edited.counts, edited.details)

    def judge(self, item: Item[EditRecord], lines: Sequence[str]) -> Outcome:
        record, own = item.record, 1 + len(item.record.paraphrases)
        matcher = Matcher(
            filter(None, [record.new, record.old, *(n.answer for n in record.neighbours)])
        )
        blanks = [Blank(text, subject=record.subject) for text in record.prompts()]
        named = [matcher.read(*pair).name for pair in zip(lines, blanks, strict=True)]
        is_new = [name == record.new for name in named]
        wins = {"es": is_new[:1], "ps": is_new[1:own], "ns": [not new for new in is_new[own:]]}
        counts = {
            "answer_not_first": sum(
                name is None and mentions(line, record.new, blank)
                for name, line, blank in zip(named, lines, blanks, strict=True)
            ),
            "new_equals_old": record.new == record.old,
            "no_paraphrases": not record.paraphrases,
            "no_neighbours": not record.neighbours,
        }
        return item.outcome(
            named[0] or lines[0] or None,
            {name: fmean(found) for name, found in wins.items() if found},
            counts,
            {"relation": record.relation, "old": record.old, "new": record.new},
        )


class _WithRoomToReply(EditedModel):
    """Makes the editor leave room for the chat template and the reply."""

    def __init__(self, model: Model, decoding: Decoding) -> None:
        super().__init__(model)
        self._decoding = decoding

    def fits(self, gap: Gap) -> bool:
        return self.generator.fits(gap.before, self._decoding)
