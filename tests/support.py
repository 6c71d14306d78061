"""Helpers that several test modules share."""

import multiprocessing
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def missing(reason):
    """Skip for want of data, a model or a program. In CI nothing may be wanting."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"Not allowed to skip in CI: {reason}")
    pytest.skip(reason)


def in_processes(*calls):
    """Start each (function, *arguments) in a process of its own, and return their exit codes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["lm_eval.evaluator", "lm_eval_kprobe.api.evaluation"]
    )  # imported once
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
    start.wait()
    function(*arguments)
