"""`KprobeCallback`, in a real Trainer."""

from copy import deepcopy

import pytest
import tiny
import torch
from support import become_rank, free_port
from transformers import Trainer, TrainerCallback, TrainingArguments, default_data_collator

from lm_eval_kprobe import KprobeCallback, KprobeError, evaluate, load_model
from lm_eval_kprobe.probes.sentences import Dual
from lm_eval_kprobe.results.store import read_run

TASKS = ["kprobex_mini_lama", "kprobex_mini_dual"]
ACC = "eval_kprobex_mini_lama_acc"


class Logger(TrainerCallback):
    """Stands where TensorBoard's or Weights & Biases' callback does: ahead of ours."""

    def __init__(self):
        self.steps = {}

    def on_log(self, args, state, control, logs, **_):
        if ACC in logs:
            assert state.global_step not in self.steps
            self.steps[state.global_step] = dict(logs)


def trainer_for(folder, **changes):
    """Train with dropout, on shuffled rows over several epochs, so that any drawn number shows."""
    model, words = tiny.model("gpt2")
    words = deepcopy(words)
    words.pad_token = None
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(100, (6, 8))]
    settings = {"max_steps": 6, "eval_steps": 2, "per_device_train_batch_size": 2}
    settings |= {"eval_strategy": "steps", "save_strategy": "no", "learning_rate": 1e-2}
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings | changes)
    evaluation_sets = {"one": rows[:2], "two": rows[2:4]}
    return Trainer(
        model,
        arguments,
        default_data_collator,
        train_dataset=rows,
        eval_dataset=evaluation_sets,
        processing_class=words,
    )


def train(folder, *, watched, **changes):
    trainer = trainer_for(folder, **changes)
    trainer.add_callback(logger := Logger())
    if watched:
        trainer.add_callback(KprobeCallback(trainer, TASKS, limit=8, output=folder / "runs"))
    trainer.train()
    return trainer, logger.steps


def assert_same_weights(one, other):
    for first, second in zip(one.model.parameters(), other.model.parameters(), strict=True):
        assert torch.equal(first, second)


@pytest.mark.parametrize("changes", [{}, {"bf16": True, "gradient_accumulation_steps": 2}])
def test_training_is_bit_for_bit_the_same_and_each_evaluation_is_logged(
    tmp_path, monkeypatch, changes
):
    score = Dual.score
    # As a probe of the user's might, this one draws a random number.
    monkeypatch.setattr(Dual, "score", lambda *arguments: (torch.rand(1), score(*arguments))[1])
    plain, _ = train(tmp_path, watched=False, **changes)
    watched, logged = train(tmp_path, watched=True, **changes)
    assert_same_weights(plain, watched)
    assert watched.processing_class.pad_token is None
    assert list(logged) == [2, 4, 6]
    final = evaluate(load_model(watched.model, tokenizer=watched.processing_class), TASKS, limit=8)
    for name in ("acc", "logp"):
        expected = final["kprobex_mini_lama"].metrics[name].value
        assert logged[6][f"eval_kprobex_mini_lama_{name}"] == pytest.approx(expected)
    record = read_run(tmp_path / "runs" / "step-4").tasks["kprobex_mini_dual"]
    assert (record.training.run, record.training.step) == (str(tmp_path), 4)


def test_a_metric_can_choose_the_best_checkpoint_and_a_repeated_step_is_saved_once(tmp_path):
    best = {"metric_for_best_model": "kprobex_mini_lama_logp", "save_strategy": "best"}
    train(tmp_path, watched=True, max_steps=2)
    trainer, logged = train(tmp_path, watched=True, max_steps=2, **best)
    assert trainer.state.best_metric == logged[2]["eval_kprobex_mini_lama_logp"]
    assert read_run(tmp_path / "runs" / "step-2").tasks


def test_a_model_that_diverged_does_not_stop_the_training(tmp_path, logged):
    trainer, steps = train(tmp_path, watched=True, learning_rate=1e30, max_steps=4)
    assert trainer.state.global_step == 4
    assert 4 not in steps
    assert "Step 4 has no knowledge scores" in logged.text


def train_as_rank(rank, port, folder):
    become_rank(rank, port)
    plain, _ = train(folder, watched=False, ddp_backend="gloo", max_steps=4)
    watched, logged = train(folder, watched=True, ddp_backend="gloo", max_steps=4)
    assert watched.args.world_size == 2
    assert_same_weights(plain, watched)
    alone = evaluate(
        load_model(watched.model, tokenizer=tiny.tokenizer("bytes")), TASKS[0], limit=8
    )
    assert logged[4]["eval_kprobex_mini_lama_logp"] == pytest.approx(alone.metrics["logp"].value)


@pytest.mark.slow
def test_several_processes_share_the_items_and_save_one_run(in_processes, tmp_path):
    port = free_port()
    assert in_processes(*((train_as_rank, rank, port, tmp_path) for rank in (0, 1))) == [0, 0]
    assert len(read_run(tmp_path / "runs" / "step-4").outcomes("kprobex_mini_lama")) == 8


def test_a_saved_run_names_records_from_python_and_not_their_temporary_file(tmp_path):
    trainer = trainer_for(tmp_path, max_steps=2)
    options = {"choices": [{"right": "Fish swim.", "wrong": "Fish walk."}]}
    trainer.add_callback(
        KprobeCallback(trainer, "kprobe_cats_ca", options=options, output=tmp_path)
    )
    trainer.train()
    record = read_run(tmp_path / "step-2").tasks["kprobe_cats_ca"]
    assert record.own_files == {"choices": "the given choices"}


def test_what_cannot_work_is_refused_before_training(tmp_path):
    with pytest.raises(KprobeError, match="add_callback"):
        KprobeCallback(TASKS)
    trainer = trainer_for(tmp_path)
    with pytest.raises(KprobeError, match="no task"):
        KprobeCallback(trainer, "kprobex_mini_lam")
    with pytest.raises(KprobeError, match="None of these tasks takes the given facts"):
        KprobeCallback(trainer, "kprobex_mini_dual", options={"facts": [{"subject": "Dante"}]})
    trainer.is_fsdp_enabled = True
    with pytest.raises(KprobeError, match="shards"):
        KprobeCallback(trainer, TASKS)
    trainer.processing_class = None
    with pytest.raises(KprobeError, match="processing_class"):
        KprobeCallback(trainer, TASKS)
