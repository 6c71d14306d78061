"""`KprobeCallback` beside the Trainer's early stopping, mixed precision and adapters."""

import pytest
from peft import LoraConfig, get_peft_model
from test_callback import trainer_for
from transformers import EarlyStoppingCallback

from lm_eval_kprobe import KprobeCallback
from lm_eval_kprobe.results.store import read_run

DUAL = "kprobex_mini_dual"


@pytest.mark.parametrize(("patience", "last_step"), [(1, 2), (2, 3)])
def test_early_stopping_follows_a_kprobe_metric(tmp_path, patience, last_step):
    best = {"metric_for_best_model": f"{DUAL}_logp", "save_strategy": "best"}
    trainer = trainer_for(tmp_path, learning_rate=0.0, eval_steps=1, **best)
    trainer.add_callback(EarlyStoppingCallback(patience))
    trainer.add_callback(KprobeCallback(trainer, DUAL, limit=1))
    trainer.train()
    assert trainer.state.global_step == last_step


def test_mixed_precision_keeps_the_prefix_tree_and_is_recorded(tmp_path):
    trainer = trainer_for(tmp_path, bf16=True, max_steps=2)
    trainer.add_callback(KprobeCallback(trainer, DUAL, limit=1, output=tmp_path))
    trainer.train()
    settings = read_run(tmp_path / "step-2").model.settings
    assert settings["dtype"] == "bfloat16"
    assert not [name for name in settings if name.endswith("_because")]


def test_an_adapter_in_training_generates_in_small_passes_and_has_no_command(tmp_path):
    def refuse_large_passes(_, inputs):  # before they take the memory
        assert inputs[0].numel() <= 1024

    trainer = trainer_for(tmp_path, max_steps=2, remove_unused_columns=False)
    trainer.model.get_input_embeddings().register_forward_pre_hook(refuse_large_passes)
    adapted = get_peft_model(trainer.model, LoraConfig(task_type="CAUSAL_LM", r=2))
    trainer.model = trainer.model_wrapped = adapted
    trainer.add_callback(KprobeCallback(trainer, "kprobex_mini_generate", limit=2, output=tmp_path))
    trainer.train()
    model = read_run(tmp_path / "step-2").model
    assert (model.name, model.source) == ("GPT2LMHeadModel + adapter", None)
    assert (model.kind, model.makeup["adapter"]["r"]) == ("generative", 2)
