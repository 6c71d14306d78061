import json
from dataclasses import replace
from itertools import islice
from pathlib import Path

import naive
import pytest
import tiny
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from probing import run_task
from typer.testing import CliRunner

from lm_eval_kprobe import KprobeError, data, load_model
from lm_eval_kprobe.cli import app
from lm_eval_kprobe.data.inputs import Inputs
from lm_eval_kprobe.data.triples import Triple, read_labelled_triples
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.training.margin import margin_loss, true_triples, tunable, with_corruptions

TRIPLES = Path(data.__file__).parent / "mini" / "triples_test.tsv"


def tune(model, output, *more):
    arguments = ["tune", "--model", model, "-o", output, "--triples", TRIPLES, *more]
    arguments += ["--sentences", "template"]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("margin", [None, 0.0, 0.5])
def test_the_loss_is_the_paper_s(margin):
    lm = tiny.lm("gpt2")
    one, other = "An oven is used for baking.", "Peru is in Asia."
    batch, expected = [(one, other), (other, one), (one, one)], 0
    for pair in batch:
        true, false = (-naive.causal_sentence(lm, text).mean() for text in pair)
        expected += true + (0 if margin is None else max(0, true - false + margin))
    loss = margin_loss(open_model(lm).weights, batch, margin).item()
    assert loss == pytest.approx(expected / 3, abs=1e-4)


def test_a_corrupted_triple_differs_in_one_part_and_is_never_a_true_one():
    triples, _ = true_triples(TRIPLES, "template", Inputs())
    held_out = {replace(one, tail=other.tail) for one in triples for other in triples[:9]}
    pairs = list(islice(with_corruptions(triples, held_out, seed=0), 10 * len(triples)))
    assert sorted(map(str, (true for true, _ in pairs))) == sorted(map(str, triples * 10))
    changed = {
        tuple(part for part in vars(true) if getattr(true, part) != getattr(false, part))
        for true, false in pairs
    }
    assert changed == {("head",), ("relation",), ("tail",)}
    assert not {false for _, false in pairs} & {*triples, *held_out}
    with pytest.raises(KprobeError, match="No false triple"):
        next(with_corruptions(triples[:1], (), seed=0))


def test_only_true_training_triples_are_used(tmp_path, logged):
    rows = ["a,b,1,train", "c,d,0,train", "e,f,1,train", "e,f,1,test", "g,h,1,dev"]
    path = tmp_path / "own.csv"
    path.write_text("relation,head,tail,label,split\n" + "".join(f"IsA,{r}\n" for r in rows))
    assert true_triples(path, "template", Inputs())[0] == [Triple("IsA", "a", "b")]
    assert "1 false ones, and 3 that are dev or test" in logged.text


def test_no_published_test_triple_is_trained_on(published):
    trained = set(true_triples(None, "template", Inputs())[0])
    tested = read_labelled_triples(Inputs(), "test", mini=False)
    assert len(trained) > 90_000
    assert not trained & {Triple(t.relation, t.head, t.tail) for t in tested}


def test_tuning_saves_a_checkpoint_that_tells_the_triples_apart(tiny_checkpoints, tmp_path):
    source = tiny_checkpoints["causal"]
    untouched = contents(source)
    for name in ("tuned", "again"):
        tune(source, tmp_path / name, "--steps", 30, "--learning-rate", 0.01)
    assert contents(source) == untouched
    assert contents(tmp_path / "tuned") == contents(tmp_path / "again")
    record = json.loads(contents(tmp_path / "tuned")["kprobe_tuning.json"])
    assert (record["format_version"], record["margin"], len(record["losses"])) == (1, 0.5, 30)

    (own := tmp_path / "own.tsv").write_text(
        "relation\thead\ttail\tlabel\tsplit\n"
        + "".join(
            f"{line}\t{s}\n" for line in TRIPLES.read_text().splitlines() for s in ("dev", "test")
        )
    )
    before, after = (
        run_task(
            "kprobe_commonsense_lm",
            open_model(load_model(str(folder))),
            triples=own,
            sentences="template",
        )
        for folder in (source, tmp_path / "tuned")
    )
    assert after.metrics["auc"].value > before.metrics["auc"].value + 0.2


def test_an_existing_folder_is_never_written_to(tiny_checkpoints, tmp_path):
    for output in (tiny_checkpoints["causal"], tmp_path):
        with pytest.raises(KprobeError, match="exists already"):
            tune(tiny_checkpoints["causal"], output)


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("masked", [], "is masked"),
        ("causal", ["--learning-rate", "1e30"], "not finite"),
        ("causal", ["--learning-rate", "1e30", "--steps", 1], "not finite"),
        ("causal", ["--model-args", "dtype=bfloat16"], "needs float32"),
        ("causal", ["--margin", "nan"], "0 or more"),
    ],
)
def test_a_failed_run_leaves_nothing(kind, flags, message, tiny_checkpoints, tmp_path):
    with pytest.raises(KprobeError, match=message):
        tune(tiny_checkpoints[kind], tmp_path / "tuned", "--steps", 5, *flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]), "Merge the adapter"),
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "virtual tokens"),
    ],
)
def test_an_adapter_is_refused(adapter, message):
    network, words = tiny.model("llama")
    with pytest.raises(KprobeError, match=message):
        tunable(open_model(load_model(get_peft_model(network, adapter), tokenizer=words)))
