"""IKE (Zheng et al. 2023), judged by what the model writes."""

from collections.abc import Sequence
from dataclasses import replace

from lm_eval_kprobe.common import log
from lm_eval_kprobe.data.edits import EditRecord
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.base import Edit, NewFact
from lm_eval_kprobe.editors.cases import CaseOptions, load_cases
from lm_eval_kprobe.editors.ike import Ike, IkeOptions
from lm_eval_kprobe.grading.metrics import EDITS
from lm_eval_kprobe.grading.outcomes import edit_outcome
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.models.generation import Decoding, Reply
from lm_eval_kprobe.models.queries import Gap
from lm_eval_kprobe.probes.base import Item, Setup
from lm_eval_kprobe.probes.generation.base import Prompts, ReplyOptions, ReplyProbe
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

    def prompts(self, model: Model, item: Item[EditRecord]) -> Prompts:
        gaps = [Gap(text, ()) for text in item.record.prompts()]
        edit = Edit(item.record, [NewFact.of(item.record)], gaps)
        with self._editor.applied(_WithRoomToReply(model, self._decoding(model)), edit) as edited:
            prompts = [edited.in_context(gap).before for gap in gaps]
        return Prompts(prompts, edited.counts, edited.details)

    def grade(self, item: Item[EditRecord], replies: Sequence[Reply]) -> Outcome:
        record = item.record
        counts = {
            "new_equals_old": int(record.new == record.old),
            "no_paraphrases": int(not record.paraphrases),
            "no_neighbours": int(not record.neighbours),
        }
        details = {"relation": record.relation, "old": record.old, "new": record.new}
        blank = item.outcome(counts=counts, details=details)
        prompts = [f"{prompt} ___" for prompt in record.prompts()]
        return edit_outcome(blank, prompts, replies, record.old, len(record.paraphrases))


class _WithRoomToReply(EditedModel):
    """Makes the editor leave room for the chat template and the reply."""

    def __init__(self, model: Model, decoding: Decoding) -> None:
        super().__init__(model)
        self._decoding = decoding

    def fits(self, gap: Gap) -> bool:
        return self.generator.fits(gap.before, self._decoding)
