"""A real model, against values that were counted from the first release's predictions."""

import pytest
from probing import pretrained, values

from lm_eval_kprobe import evaluate


@pytest.mark.slow
@pytest.mark.reference
def test_half_of_gpt2_s_accuracy_needs_no_subject(published):
    options = {"relations": ["P30", "P140", "P413"], "test_facts": 100}
    found = values(
        evaluate(pretrained("openai-community/gpt2"), "kprobe_lama_manual", options=options)
    )
    assert (found["acc"], found["acc_blind"]) == pytest.approx((0.16, 0.0865), abs=1e-4)
