import shutil

import pytest
from probing import ScriptedModel, load_task, noise

from lm_eval_kprobe import KprobeError
from lm_eval_kprobe.running import outcome_cache
from lm_eval_kprobe.running.outcome_cache import open_store
from lm_eval_kprobe.running.runner import Runner


def test_a_fix_in_shared_scoring_code_is_not_answered_from_an_old_cache(tmp_path, monkeypatch):
    copy = shutil.copytree(outcome_cache._PACKAGE / "models", tmp_path / "package" / "models")
    monkeypatch.setattr(outcome_cache, "_PACKAGE", copy.parent)
    monkeypatch.setattr(outcome_cache, "_package_hash", outcome_cache._package_hash.__wrapped__)
    plan = load_task("kprobex_mini_dual").plan(limit=2)

    def logp(answer):
        with open_store(tmp_path / "checks.db") as store:
            return Runner(ScriptedModel(answer), store).run([plan])[0].metrics["logp"].value

    def corrected(*texts):
        return noise(*texts) - 1

    before = logp(noise)
    assert logp(corrected) == before
    with (copy / "causal.py").open("a") as file:
        file.write("# corrected\n")
    assert logp(corrected) == pytest.approx(before - 1)


def test_a_damaged_store_gets_one_message(tmp_path):
    (path := tmp_path / "checks.db").write_bytes(b"not a database, " * 100)
    with pytest.raises(KprobeError, match=r"checks.db .* Delete it"), open_store(path):
        pass
