"""Helpers that several test modules share."""

import gc
import multiprocessing
import os
import socket
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

ROOT = Path(__file__).parent.parent
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ON_THIS_CPU = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": _LOOPBACK}
# These take seconds to import, so one process imports them and new ones are forked from it.
# spaCy is left out: it starts CUDA, which a forked process cannot use.
_SLOW_IMPORTS = [
    "lm_eval.evaluator",
    "lm_eval_kprobe.api.evaluation",
    "lm_eval_kprobe.harness.backend",
    "transformers.trainer",
    "inflect",
]


def on_request(*values, **arguments):
    """Mark a test's parameters to run only under `-m reference`."""
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.reference], **arguments)


def missing(reason):
    """Skip for want of data, a model or a program. In CI nothing may be wanting."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"Not allowed to skip in CI: {reason}")
    pytest.skip(reason)


def collect_garbage_rarely():
    """Run the garbage collector less often, since it slows the loading of large data sets."""
    gc.freeze()
    gc.set_threshold(200_000)


def no_survey_of_the_machine():
    """Spare each run of the harness the seconds that it takes to list the installed software."""
    return patch("torch.utils.collect_env.get_pretty_env_info", return_value="")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def become_rank(rank, port):
    """Set the variables that a launcher gives to one of two processes on the CPU."""
    import torch

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(ON_THIS_CPU)
    torch.set_num_threads(1)


def call_in_processes(*calls):
    """Start each (function, *arguments) in a process of its own, and return their exit codes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    start = context.Barrier(len(calls))
    processes = [
        context.Process(target=_call_together, args=(start, dict(os.environ), *call))
        for call in calls
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=300)
        process.kill()
    return [process.exitcode for process in processes]


def _call_together(start, environment, function, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    collect_garbage_rarely()
    with no_survey_of_the_machine():
        start.wait()
        function(*arguments)
