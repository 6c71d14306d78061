from itertools import product

from lm_eval_kprobe import Gap, Item, Metric, Options, Probe


class SumOptions(Options):
    largest: int = 9


class Sums(Probe):
    """Does the model prefer the right sum to one that is too large by one?"""

    options_type = SumOptions
    metrics = (Metric("acc", headline=True, range=(0, 1), chance=0.5, description="Right sums"),)

    def __init__(self, setup, options, inputs):
        self.items = [
            Item(
                id=f"{a}+{b}", group="", question=f"{a} plus {b} is ", gold=str(a + b), record=a + b
            )
            for a, b in product(range(1, options.largest + 1), repeat=2)
        ]

    def score(self, model, items, fit):
        gaps = [Gap(item.question, (item.gold, str(item.record + 1)), ".") for item in items]
        outcomes = []
        for item, gap, scores in zip(items, gaps, model.score_answers(gaps), strict=True):
            right, wrong = scores.totals
            prediction = gap.answers[0 if right > wrong else 1]
            outcomes.append(item.outcome(prediction, values={"acc": right > wrong}))
        return outcomes
