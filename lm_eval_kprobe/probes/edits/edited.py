"""CounterFact under each editor, with the side effects of Zheng et al. 2023."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from lm_eval_kprobe.common import KprobeError, log
from lm_eval_kprobe.data.edits import (
    EditRecord,
    fill,
    read_authors_neighbours,
    read_wrong_relations,
)
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.base import Editor
from lm_eval_kprobe.editors.demonstrations import Demonstrator, eligible
from lm_eval_kprobe.models.base import Floats, Gap, Scorer
from lm_eval_kprobe.probes.base import Setup
from lm_eval_kprobe.probes.edits.cases import CaseOptions, Cases
from lm_eval_kprobe.probes.edits.counterfact import (
    BELIEFS,
    NEW,
    OLD,
    Unedited,
    question,
    with_headline,
)
from lm_eval_kprobe.probes.edits.options import (
    DemonstrationOptions,
    IkeOptions,
    PromptOptions,
    context_editor,
    ike_editor,
)
from lm_eval_kprobe.probes.edits.weight_options import (
    FtLOptions,
    FtOptions,
    RomeOptions,
    weight_editor,
)
from lm_eval_kprobe.stats.metrics import Metric

_SIDE_EFFECTS = (
    Metric("cka", "geometric", ("log_cka",), unit="case"),
    *(
        Metric(name, unit="case", higher_is_better=False)
        for name in ("cka_false", "prob_drop", "forgotten")
    ),
)


class EditOptions(CaseOptions):
    cka_threshold: Annotated[float, Field(gt=0)] = 1.0


class PromptEditOptions(EditOptions, PromptOptions):
    pass


class IkeEditOptions(EditOptions, IkeOptions):
    pass


class AuthorsEditOptions(EditOptions, DemonstrationOptions):
    pass


class FtEditOptions(EditOptions, FtOptions):
    pass


class FtLEditOptions(EditOptions, FtLOptions):
    pass


class RomeEditOptions(EditOptions, RomeOptions):
    pass


class Editing(Unedited):
    """Adds what an edit does besides: over-editing and forgetting."""

    metrics = with_headline("score", (*BELIEFS, *_SIDE_EFFECTS))

    def __init__(self, setup: Setup, options: EditOptions, inputs: Inputs) -> None:
        super().__init__(setup, options, inputs)
        self._threshold = options.cka_threshold
        self._wrong_relations = read_wrong_relations(
            inputs.mini("wrong_relations.jsonl")
            if setup.data == "mini"
            else inputs.published("ike/relations.jsonl")
        )
        if not any(item.record.relation in self._wrong_relations for item in self.items):
            self._leave_out("known wrong relations", "cka", "cka_false")
        if not any(metric.headline for metric in self.metrics):
            self.metrics = with_headline("es", self.metrics)

    def _gold(self, record: EditRecord) -> str:
        return record.new

    def _questions(self, record: EditRecord) -> list[Gap]:
        patterns = self._wrong_relations.get(record.relation, [])
        wrong = [question(fill(pattern, record.subject), record.new) for pattern in patterns]
        return super()._questions(record) + wrong

    def _beliefs_before(self, scorer: Scorer, records: Sequence[EditRecord]) -> list[float]:
        scored = scorer.score_answers([question(record.prompt, record.old) for record in records])
        return [math.exp(scores.means[0]) for scores in scored]

    def _side_effects(
        self, p_before: float, after: Floats, others: Sequence[Floats]
    ) -> dict[str, float]:
        p_after = math.exp(after[OLD])
        values = {"prob_drop": p_before - p_after, "forgotten": float(p_after < p_before / 2)}
        if others:
            mean_under_wrong = np.logaddexp.reduce(np.concatenate(others)) - math.log(len(others))
            values["log_cka"] = after[NEW] - mean_under_wrong
            values["cka_false"] = float(values["log_cka"] < math.log(self._threshold))
        return values


class PromptEditing(Editing):
    options_type = PromptEditOptions

    def _build_editor(self, options: PromptOptions, cases: Cases, inputs: Inputs) -> Editor:
        return context_editor(options, inputs)


class Ike(Editing):
    options_type = IkeEditOptions

    def _build_editor(self, options: IkeOptions, cases: Cases, inputs: Inputs) -> Editor:
        pool, ratio = cases.demonstrable(options.ratio)
        return ike_editor(options.model_copy(update={"ratio": ratio}), inputs, cases.records, pool)


class AuthorsIke(Editing):
    """IKE as in its authors' code: their neighbours, and a last copy of the tested fact itself."""

    options_type = AuthorsEditOptions

    def _build_editor(self, options: DemonstrationOptions, cases: Cases, inputs: Inputs) -> Editor:
        neighbours = read_authors_neighbours(inputs)
        usable, ratio = cases.demonstrable(options.ratio)
        pool = {record.id: record for record in usable}
        wanted = [i for record in cases.tested for i in neighbours.get(record.id, [""])]
        if not all(i in pool for i in wanted):
            log.warning(
                "The edits lack some of the authors' demonstrations, so this is not the paper's "
                "protocol. It needs the whole CounterFact file."
            )

        def retrieve(record: EditRecord) -> Sequence[EditRecord]:
            return eligible(record, (pool[i] for i in neighbours.get(record.id, ()) if i in pool))

        demonstrator = Demonstrator(retrieve, options.k, ratio, options.seed, copy_tested_fact=True)
        return context_editor(options, inputs, demonstrator)


class FtEditing(Editing):
    options_type = FtEditOptions

    def _build_editor(self, options: FtOptions, cases: Cases, inputs: Inputs) -> Editor:
        return weight_editor("ft", options, inputs)


class FtLEditing(Editing):
    options_type = FtLEditOptions

    def _build_editor(self, options: FtLOptions, cases: Cases, inputs: Inputs) -> Editor:
        return weight_editor("ft_l", options, inputs)


class RomeEditing(Editing):
    options_type = RomeEditOptions

    def _build_editor(self, options: RomeOptions, cases: Cases, inputs: Inputs) -> Editor:
        if nameless := [record.id for record in cases.tested if not record.subject_span]:
            raise KprobeError(
                f"ROME edits at the subject, and {len(nameless)} cases have none in their prompt, "
                f"such as case {nameless[0]}. Give each a 'subject', spelled as in the prompt."
            )
        return weight_editor("rome", options, inputs)
