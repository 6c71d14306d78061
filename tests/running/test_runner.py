import copy

import naive
import numpy as np
import pytest
import tiny
import torch
from harness_run import harness, record
from lm_eval.api.model import LM
from probing import ScriptedModel, load_task, noise

from lm_eval_kprobe import KprobeError, evaluate, load_model
from lm_eval_kprobe.harness.adapters import open_model
from lm_eval_kprobe.models.edited import EditedModel
from lm_eval_kprobe.models.local.checksum import checksum
from lm_eval_kprobe.models.queries import Gap
from lm_eval_kprobe.probes.facts.ensemble import LamaEnsemble
from lm_eval_kprobe.running.identity import _GAPS, fingerprint
from lm_eval_kprobe.running.runner import Runner

DUAL, LAMA = "kprobex_mini_dual", "kprobex_mini_lama"


def test_items_scored_in_any_steps_give_the_result_of_one_run():
    plan, runner = load_task(LAMA).plan(), Runner(ScriptedModel(noise))
    (whole,), run = runner.run([plan]), runner.start(plan)
    assert run.score(plan.items[5:2:-1]) == whole.outcomes[5:2:-1]
    assert (run.result().record.tested, run.result().record.partial) == (3, True)
    run.score(plan.items[::-1])
    assert run.result().outcomes == whole.outcomes
    assert run.result().record.signature == whole.record.signature


def test_a_run_with_another_s_fits_measures_nothing_and_shares_no_outcomes_with_it(monkeypatch):
    plan, store = load_task(LAMA).plan(), {}
    (other,) = Runner(ScriptedModel(lambda *texts: noise(texts))).run([plan])
    (own,) = Runner(ScriptedModel(noise), store).run([plan])
    monkeypatch.setattr(LamaEnsemble, "measure", None)
    run = Runner(ScriptedModel(noise), store).start(plan, other.record.fits)
    assert run.score(plan.items) != own.outcomes
    assert run.result().record.fits == other.record.fits


def zero_rows(network):
    network.get_input_embeddings().weight.data[-30:] = 0


def swap_rows(network):
    rows = network.get_input_embeddings().weight.data
    rows[[-1, -2]] = rows[[-2, -1]]


def nudge_one_weight(network):
    weight = network.get_input_embeddings().weight.data
    weight[-1, 0] = weight[-1, 0].nextafter(weight.new_ones(()))


def negate_rows(network):
    network.get_input_embeddings().weight.data[-2:].neg_()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", [zero_rows, swap_rows, nudge_one_weight, negate_rows])
def test_any_change_of_the_weights_changes_their_checksum(change, dtype):
    network = tiny.model("llama")[0].to(dtype)
    before = checksum(network)
    assert checksum(copy.deepcopy(network)) == before
    change(network)
    assert checksum(network) != before


@pytest.mark.parametrize("scorer", ["auto", "harness"])
def test_a_checkpoint_that_differs_in_a_few_rows_gets_new_scores(scorer, tmp_path):
    network, words = tiny.model("gpt2", tie_word_embeddings=False)
    words.save_pretrained(folder := tmp_path / "model")

    def values(**cache):
        network.save_pretrained(folder)
        results = harness(load_model(str(folder)), [DUAL], {"scorer": scorer}, limit=2, **cache)
        return [sample["doc"]["details"] for sample in results["samples"][DUAL]]

    before = values(use_cache=str(tmp_path / "cache"))
    asked = set(words.encode(load_task(DUAL).probe.items[0].question))
    telling = {t for gap in _GAPS for a in gap.answers for t in words.encode(gap.before + a)}
    network.get_input_embeddings().weight.data[sorted(asked - telling)] = 0
    assert values(use_cache=str(tmp_path / "cache")) == values() != before


def test_a_served_model_is_known_again_through_its_noise_and_another_is_not():
    random, store = np.random.default_rng(0), {}

    def served(shift=lambda *_: 0):
        model = ScriptedModel(lambda *texts: noise(*texts) + shift(*texts) + random.normal(0, 0.01))
        return fingerprint(EditedModel(model), store)  # a model, and no transcript

    first = served()
    assert {served() for _ in range(20)} == {first}
    # It is the same on all but one of the texts.
    assert served(lambda before, _: "Neruda" in before) != first == served()


def test_a_damaged_cache_file_gets_one_message(tmp_path):
    (tmp_path / "cache_rank0.db").write_bytes(b"not a database, " * 100)
    with pytest.raises(KprobeError, match=r"cache_rank0.db cannot be used as a cache"):
        harness(tiny.lm("gpt2"), [DUAL], use_cache=str(tmp_path / "cache"))


def test_a_full_cache_file_gets_one_message(tmp_path):
    from sqlitedict import SqliteDict

    with SqliteDict(tmp_path / "cache.db", autocommit=True) as store:
        store.conn.execute("PRAGMA max_page_count = 4")
        with pytest.raises(KprobeError, match="disk is full"):
            Runner(ScriptedModel(noise), store).run([load_task(LAMA).plan()])


def test_a_task_that_counts_tokens_is_refused_before_another_is_scored():
    class WithoutTokenizer(LM):
        loglikelihood_rolling = generate_until = None

        def loglikelihood(self, requests):
            assert not requests
            return []

    with pytest.raises(
        KprobeError, match=f"{DUAL} counts tokens, but the backend has no tokenizer"
    ):
        evaluate(WithoutTokenizer(), [LAMA, DUAL])


def test_each_task_records_its_own_detours():
    lm = tiny.lm("mistral", config={"sliding_window": 64})
    results = harness(lm, ["kprobex_mini_ike", "kprobex_mini_pmi"], limit=2)
    long, short = (record(results, task)["model"]["settings"] for task in results["samples"])
    assert "attention window" in long["cached_prefixes_because"]
    assert "cached_prefixes_because" not in short


@pytest.mark.parametrize("batch_size", [1, 2, 4, 16])
def test_a_pass_holds_as_many_tokens_as_the_batch_size_allows(batch_size):
    lm, passes = tiny.lm("gpt2", batch_size=batch_size), []
    lm.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: passes.append(args[0].numel())
    )
    gaps = [Gap(f"{n} ", (f"{n} men of Peru are in South Africa",)) for n in range(2500)]
    scored = open_model(lm).score_answers(gaps)
    assert 0.7 * 1024 * batch_size < max(passes) <= 1024 * batch_size
    for gap, scores in list(zip(gaps, scored, strict=True))[::250]:
        naive.assert_matches(scores, [naive.causal_answer(lm, gap.before, *gap.answers)])
