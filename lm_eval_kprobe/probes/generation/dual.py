"""The dual tests (Zhou et al. 2020), asked as a choice between A and B in both orders."""

from collections.abc import Sequence
from typing import get_args

from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.grading.choices import in_both_orders, pair_outcome
from lm_eval_kprobe.grading.metrics import DUAL
from lm_eval_kprobe.models.base import Model
from lm_eval_kprobe.models.generation import Reply
from lm_eval_kprobe.probes.base import Item, Setup
from lm_eval_kprobe.probes.generation.base import Prompts, ReplyOptions, ReplyProbe, load_template
from lm_eval_kprobe.probes.sentences.dual import Dual, DualOptions, DualPair, DualSetup, DualTest
from lm_eval_kprobe.stats.metrics import Outcome


class GeneratedDualOptions(ReplyOptions, DualOptions):
    """The options of `kprobex_generate_dual`."""


class GeneratedDual(ReplyProbe[DualPair]):
    """Asks which of two sentences makes sense, in both orders, before and after a small change."""

    options_type = GeneratedDualOptions
    metrics = DUAL
    batch_size = 32

    def __init__(self, setup: Setup, options: GeneratedDualOptions, inputs: Inputs) -> None:
        self.options = options
        self._template = load_template(inputs, options.template, "dual.jinja", a="90001", b="90002")
        all_tests = DualSetup(data=setup.data, test=get_args(DualTest))
        self.items = Dual(all_tests, options, inputs).items
        self.counts = inputs.counts()

    def prompts(self, model: Model, item: Item[DualPair]) -> Prompts:
        orders = in_both_orders(item.record)
        return Prompts([self._template.render(a=a, b=b).strip() for a, b in orders])

    def grade(self, item: Item[DualPair], replies: Sequence[Reply]) -> Outcome:
        return pair_outcome(item.outcome(), replies, item.record)
