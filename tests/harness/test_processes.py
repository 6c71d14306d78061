"""Several ranks, killed runs, and runs that share a cache."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import tiny
from harness_run import QUICK_OPTIONS, assert_same_numbers, docs, harness, numbers, record
from support import ON_THIS_CPU, become_rank, free_port, on_request

from lm_eval_kprobe import KprobeError, load_model
from lm_eval_kprobe.probes.registry import PROBES
from lm_eval_kprobe.running.task_run import TaskRun

LAMA = "kprobex_mini_lama"
ONE_OF_EACH_FAMILY = [
    *("kprobe_lama_manual", "kprobe_lama_mined", "kprobe_bear", "kprobe_templama"),
    *("kprobe_counterfact_base", "kprobe_counterfact_ike", "kprobex_counterfact_rome"),
    *("kprobe_commonsense", "kprobe_cats_ca", "kprobe_dual_add"),
    *("kprobex_counterfact_memit", "kprobex_counterfact_mend", "kprobex_squad1"),
]


def run_every_family(checkpoint):
    """Return the results, and the ids of the training items that this process measured."""
    measured = []
    with pytest.MonkeyPatch.context() as patch:
        for probe in (PROBES["lama_ensemble"], PROBES["commonsense_lm"]):

            def measure(self, scorer, training, original=probe.measure):
                measured.extend(item.id for item in training)
                return original(self, scorer, training)

            patch.setattr(probe, "measure", measure)
        options = QUICK_OPTIONS | {"layer": 0, "steps": 2, "corpus_tokens": 500}
        options["kprobex_counterfact_memit"] = {"edits_at_once": 2}
        options["kprobex_counterfact_mend"] = {
            "sequential": True,
            "test_cases": 12,
            "training_steps": 2,
        }
        options["kprobex_squad1"] = {"max_tokens": 2}
        lm = load_model(checkpoint, device="cpu")
        return harness(lm, ONE_OF_EACH_FAMILY, options, limit=5), measured


def store_this_rank(checkpoint, folder):
    results = json.dumps(run_every_family(checkpoint), default=str)
    Path(folder, f"{os.environ['RANK']}.json").write_text(results)


def run_as_rank(rank, port, *arguments):
    become_rank(rank, port)
    store_this_rank(*arguments)


def torchrun(checkpoint, folder):
    (script := folder / "ranks.py").write_text(
        f"import sys\nsys.path[:0] = {sys.path!r}\n"
        f"from {Path(__file__).stem} import store_this_rank\nstore_this_rank(*sys.argv[1:])\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [script, checkpoint, folder]
    subprocess.run(command, check=True, timeout=600, env=os.environ | ON_THIS_CPU)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["fork", on_request("torchrun")])
def test_two_ranks_share_the_fitting_and_give_the_result_of_one(
    launcher, published, in_processes, tiny_checkpoints, tmp_path
):
    checkpoint, port = tiny_checkpoints["causal"], free_port()
    if launcher == "torchrun":
        torchrun(checkpoint, tmp_path)
    else:
        ranks = [(run_as_rank, rank, port, checkpoint, tmp_path) for rank in (0, 1)]
        assert in_processes(*ranks) == [0, 0]
    (shared, by_first), (_, by_second) = (
        json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)
    )
    alone, by_one = run_every_family(checkpoint)

    assert_same_numbers(shared, alone)
    for task in alone["configs"]:
        assert record(shared, task)["tested"] == 5
        assert {d["id"] for d in docs(shared, task)} == {d["id"] for d in docs(alone, task)}
    assert Counter(by_first + by_second) == Counter(by_one)
    assert (len(by_first), len(by_second)) == (6, 4)


def test_fewer_items_than_ranks_is_a_clear_error():
    lm = tiny.lm("gpt2")
    lm._world_size = 2
    with pytest.raises(KprobeError, match="too few for 2 processes"):
        harness(lm, [LAMA], limit=1)


def test_a_backend_that_ignores_the_other_processes_is_warned_of(logged, monkeypatch):
    lm = tiny.lm("gpt2", device="cpu")
    monkeypatch.setenv("WORLD_SIZE", "2")
    harness(lm, [LAMA], limit=1)
    assert "repeats all the work" in logged.text


def counted_run(checkpoint, options, cache=None, kill_after=None):
    """Return the results, and the number of tokens that went through the model."""
    lm, tokens = load_model(checkpoint, device="cpu"), []

    def count(_, args):
        tokens.append(args[0].numel())
        if kill_after and sum(tokens) > kill_after:
            Path(f"{cache}.tokens").write_text(str(sum(tokens)))
            os.kill(os.getpid(), signal.SIGKILL)

    lm.model.get_input_embeddings().register_forward_pre_hook(count)
    return harness(lm, [LAMA], options, use_cache=cache and str(cache)), sum(tokens)


@pytest.mark.slow
@pytest.mark.parametrize(("share", "while_fitting"), [(0.25, True), (0.5, False)])
def test_a_killed_run_resumes_where_it_stopped(
    share, while_fitting, in_processes, tiny_checkpoints, tmp_path
):
    checkpoint, cache = tiny_checkpoints["causal"], tmp_path / "cache"
    whole, needed = counted_run(checkpoint, {}, tmp_path / "unbroken")
    killed = in_processes((counted_run, checkpoint, {}, cache, share * needed))
    assert killed == [-signal.SIGKILL]

    with pytest.MonkeyPatch.context() as patch:
        resumed_fits, measured = [], TaskRun._measured
        patch.setattr(TaskRun, "_measured", lambda *a: resumed_fits.append(a) or measured(*a))
        resumed, after = counted_run(checkpoint, {}, cache)
    assert bool(resumed_fits) == while_fitting
    assert int(Path(f"{cache}.tokens").read_text()) + after < 1.1 * needed
    assert numbers(resumed) == numbers(whole)
    assert record(resumed, LAMA)["fits"] == record(whole, LAMA)["fits"]


def test_a_fit_that_was_broken_off_keeps_its_measurements(tiny_checkpoints, tmp_path, monkeypatch):
    probe, measured = PROBES["lama_ensemble"], []

    def measure(self, scorer, training, original=probe.measure):
        measured.extend(item.id for item in training)
        if len(measured) == 5:
            raise KeyboardInterrupt
        return original(self, scorer, training)

    monkeypatch.setattr(probe, "measure", measure)
    monkeypatch.setattr(probe, "tokens_per_item", None)  # or all items would be one batch
    run = (tiny_checkpoints["causal"], {"relations": ["P30"]}, tmp_path / "cache")
    with pytest.raises(KeyboardInterrupt):
        counted_run(*run)
    counted_run(*run)
    assert sorted(Counter(measured).values()) == [1] * 7 + [2]


@pytest.mark.slow
def test_two_runs_can_fill_one_cache_at_once(in_processes, tiny_checkpoints, tmp_path):
    run = (tiny_checkpoints["causal"], {}, tmp_path / "cache")
    assert in_processes((counted_run, *run), (counted_run, *run)) == [0, 0]
    cached, tokens = counted_run(*run)
    fresh, needed = counted_run(tiny_checkpoints["causal"], {})
    assert tokens < 0.05 * needed
    assert_same_numbers(cached, fresh)
