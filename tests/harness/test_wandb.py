import json
import sys
from unittest.mock import MagicMock

import tiny
from harness_run import docs, harness
from lm_eval.loggers import WandbLogger


def test_the_harness_logs_our_samples_to_weights_and_biases(monkeypatch):
    wandb = MagicMock(__version__="0.20")
    for name in ("wandb", "wandb.sdk.lib.printer"):
        monkeypatch.setitem(sys.modules, name, wandb)
    results = harness(tiny.lm("gpt2"), ["kprobex_mini_dual"], limit=3)
    logged = docs(results, "kprobex_mini_dual")

    logger = WandbLogger()
    logger.post_init(results)
    logger.log_eval_result()
    logger.log_eval_samples(results["samples"])

    table = wandb.run.log.call_args.args[0]["kprobex_mini_dual_eval_results"]
    assert list(table["labels"]) == [doc["gold"] for doc in logged]
    assert list(table["logp"]) == [doc["values"]["logp"] for doc in logged]
    written = wandb.Artifact().new_file().__enter__().write.call_args.args[0]
    assert [s["doc"]["prediction"] for s in json.loads(written)] == [
        d["prediction"] for d in logged
    ]
