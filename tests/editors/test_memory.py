import gc
import weakref

import pytest
import tiny
from editing import FACT, build, edit


@pytest.mark.parametrize(
    ("name", "options"),
    [("rome", {"steps": 1}), ("memit", {"steps": 1}), ("mend", {"training_steps": 0, "rank": 2})],
)
def test_an_editor_keeps_no_model_in_memory(name, options):
    editor, model = build(name, corpus_tokens=256, **options), tiny.scorer("gpt2")
    editor.check(model)
    with editor.applied(model, edit(FACT)) as edited:
        assert edited.details
    network = weakref.ref(model.weights.module)
    del model, edited
    gc.collect()
    assert network() is None
