import pytest
import tiny
import torch
from editing import FACT, OPTIONS, OTHER_FACT, build, edit, logprob, mini_cases
from probing import load_task, run_task

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.editors.base import NewFact
from lm_eval_kprobe.editors.cases import Cases, training_records
from lm_eval_kprobe.editors.mend import editor as mend
from lm_eval_kprobe.editors.mend.network import Training, gradient_factors

TASK = "kprobex_counterfact_mend"


def editor(**options):
    defaults = {"training_steps": 4, "rank": 8, "learning_rate": 1e-3, "corpus_tokens": 500}
    return build("mend", **defaults | options)


def after_edit(own, scorer, fact=FACT):
    own.check(scorer)
    with own.applied(scorer, edit(fact)) as edited:
        return logprob(edited, fact)


@pytest.mark.parametrize(("family", "count"), [("gpt2", 6), ("llama", 9)])
def test_the_factors_multiply_to_each_row_s_gradient(family, count):
    weights = tiny.scorer(family, config={"num_hidden_layers": 4}).weights
    projections = editor(layers=[1, 3]).projections(weights)
    assert (len(projections), {p.layer for p in projections}) == (count, {1, 2, 3})
    rows = [weights.answer_row(fact.prompt, fact.answer) for fact in (FACT, OTHER_FACT)]
    found = gradient_factors(weights.batch(rows), projections)
    for number, row in enumerate(rows):
        slopes = torch.autograd.grad(weights.losses([row]), [p.module.weight for p in projections])
        for factors, slope in zip(found, slopes, strict=True):
            own = factors.owners == number
            product = factors.values[own].T @ factors.keys[own]
            torch.testing.assert_close(
                product, slope.T if family == "gpt2" else slope, rtol=0, atol=1e-4
            )


def test_training_sees_each_edit_as_it_is_later_applied():
    scorer, own = tiny.scorer("llama"), editor()
    after_edit(own, scorer)
    weights = scorer.weights
    training = Training(weights, own.projections(weights), mini_cases().pool, [[5, 6]], 0)
    examples, records = training._examples(0)[:3], training._records[:3]
    expected = []
    for example, record in zip(examples, records, strict=True):
        with own.applied(scorer, edit(NewFact.of(record))):
            expected.append(weights.losses([example.reworded]).item())
    loss, divergence = training._losses(own._rewriter, examples)
    assert loss.item() == pytest.approx(sum(expected) / 3, abs=1e-3)
    assert divergence > 0


def test_training_beats_the_untrained_start_and_shows_its_progress(capsys):
    scorer = tiny.scorer("gpt2")
    untrained = after_edit(editor(training_steps=0), scorer)
    assert logprob(scorer, FACT) < untrained < after_edit(editor(training_steps=15), scorer) - 0.3
    assert "15/15" in capsys.readouterr().err


def test_a_killed_training_resumes_and_equals_an_unbroken_one(tmp_path, monkeypatch, logged):
    scorer, losses, steps = tiny.scorer("gpt2"), Training._losses, []
    unbroken = after_edit(editor(checkpoint=tmp_path / "unbroken.pt"), scorer)

    def die_in_the_third_step(*arguments):
        steps.append(None)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return losses(*arguments)

    monkeypatch.setattr(mend, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(Training, "_losses", die_in_the_third_step)
    with pytest.raises(KeyboardInterrupt):
        after_edit(editor(), scorer)
    assert after_edit(editor(), scorer) == after_edit(editor(), scorer) == unbroken
    assert len(steps) == 5
    assert "from step 2 of 4" in logged.text


def test_a_trained_editor_serves_only_its_own_model_and_recipe(tmp_path):
    scorer, other, file = tiny.scorer("gpt2"), tiny.scorer("gpt2", seed=1), tmp_path / "mend.pt"
    after_edit(editor(checkpoint=file), scorer)
    content = file.read_bytes()
    for model, options, message in [
        (other, {}, "trained for other weights"),
        (scorer, {"rank": 4, "seed": 1}, "trained with other .*rank"),
        (scorer, {"training_steps": 2}, "has had 4 steps"),
    ]:
        with pytest.raises(KprobeError, match=message):
            after_edit(editor(checkpoint=file, **options), model)
    assert file.read_bytes() == content
    for damaged in (content[:999], b"", b"text"):
        file.write_bytes(damaged)
        with pytest.raises(KprobeError, match="no whole MEND checkpoint"):
            editor(checkpoint=file).check(scorer)


def test_the_cache_holds_an_editor_for_each_model(tmp_path):
    for seed in (0, 1, 0):
        after_edit(editor(training_steps=0), tiny.scorer("gpt2", seed=seed))
    assert len(list(tmp_path.glob("cache/mend/*.pt"))) == 2


def test_no_tested_record_is_trained_on(no_download, tmp_path):
    probe = load_task(TASK, **OPTIONS).probe
    tested = {item.record.prompt for item in probe.items}
    assert len(probe.editor._records) == 36
    assert tested.isdisjoint(record.prompt for record in probe.editor._records)

    options = OPTIONS | {"training_edits": OPTIONS["edits"], "checkpoint": tmp_path / "mend.pt"}
    record = run_task(TASK, tiny.scorer("gpt2"), limit=1, **options).record
    assert record.counts["training_records_tested"] == 12
    assert "checkpoint" not in record.own_files | record.signature.options
    with pytest.raises(KprobeError, match="No record is left to train on"):
        load_task(TASK, **options | {"test_cases": None})


def test_a_file_without_a_pool_trains_on_counterfact_s(monkeypatch):
    asked = []
    monkeypatch.setattr(
        Inputs, "published", lambda self, path: asked.append(path) or self.mini("edits.jsonl")
    )
    tested = mini_cases().tested
    assert len(training_records(Cases(tested, tested, pool=tested), None, Inputs())) == 36
    assert asked == ["counterfact/counterfact.json"]
