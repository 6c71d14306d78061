"""Writes runs in the stored format, and runs the `kprobe` command on them."""

import io
import json
import logging
import re
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

from more_itertools import map_reduce

from lm_eval_kprobe.cli import main
from lm_eval_kprobe.common import digest
from lm_eval_kprobe.results.format import ModelRecord, Signature, TaskRecord, sample_doc
from lm_eval_kprobe.stats.metrics import Metric, Outcome, estimate, with_skill
from lm_eval_kprobe.stats.suite import shipped_suite_of

REAL_RUN = Path(__file__).parent / "run_v1"
TIME = "2026-01-01T00-00-00.000000"
ACC = Metric("acc", "group_mean", unit="fact", headline=True, range=(0, 1))
FORGOTTEN = Metric("forgotten", higher_is_better=False, range=(0, 1))
COIN = with_skill([replace(ACC, chance=0.5, description="How often it is right."), Metric("logp")])
HOSTILE = (
    "<script>window.hacked=1</script>",
    '</script><img src=x onerror="window.hacked=1">',
    "=cmd()|' /C calc'!A0",
    "[red]a[/red] | **b** [c](d) `e` @someone {{ 1 + 1 }}",
    "\x1b[2J\n::error::forged",
)


def facts(right, total, *, wrong=(), unscored=(), forgotten=0):
    """Facts of two relations, of which the first `right` are right, but for those in `wrong`."""
    outcomes = []
    for i in range(total):
        hit = i < right and i not in wrong
        values = {} if i in unscored else {"acc": float(hit), "forgotten": float(i < forgotten)}
        prediction = f"Gold{i}" if hit else f"Guess{i}"
        outcomes.append(
            Outcome(f"id{i}", f"P{i % 2}", f"Subject{i} is ___", f"Gold{i}", prediction, values)
        )
    return outcomes


def write_run(folder, tasks, *, model=None, kind="causal", metrics=(ACC, FORGOTTEN), **changes):
    """Write the outcomes of each task. `changes` replace fields of the record or its parts."""
    folder.mkdir(parents=True, exist_ok=True)
    named = {"name": model or folder.name, "kind": kind, "fingerprint": "", "settings": {}}
    who = ModelRecord(**named | changes)
    configs = {}
    for task, outcomes in tasks.items():
        lines = [json.dumps({"doc": sample_doc(outcome)}) + "\n" for outcome in outcomes]
        (folder / f"samples_{task}_{TIME}.jsonl").write_text("".join(lines))
        asked = {"task_version": 1, "probe": "lama", "setup": {}, "options": {}, "inputs": {}}
        signature = Signature(**asked | changes, items=digest(sorted(o.id for o in outcomes)))
        groups = {
            group: {"items": len(members)} | {m.name: estimate(m, members).value for m in metrics}
            for group, members in map_reduce(outcomes, lambda outcome: outcome.group).items()
        }
        fields = {"partial": False, "own_files": {}, "counts": {}, "fits": {}, "seconds": 0}
        record = TaskRecord(
            kprobe_version="0",
            signature=signature,
            model=who,
            metrics=metrics,
            tested=len(outcomes),
            groups=groups,
            **fields | {"suite": shipped_suite_of(task)} | changes,
        )
        configs[task] = {"output_type": "kprobe", "metadata": {"kprobe": record.model_dump()}}
    (folder / f"results_{TIME}.json").write_text(json.dumps({"configs": configs}))
    return folder


def suite_run(folder, right, *, without=(), **more_right):
    """Write a run of the index's tasks, each with 40 tosses. `more_right` is by part of a name."""
    tasks = {
        task: [
            replace(outcome, question=f"{task} {outcome.question}")
            for outcome in facts(next((n for k, n in more_right.items() if k in task), right), 40)
        ]
        for task in shipped_suite_of("kprobe_bear").index
        if task not in without
    }
    return write_run(folder, tasks, metrics=COIN, parameters=10**6 * right**2)


def unpadded(markdown):
    """Remove the spaces that line up the columns of Markdown tables."""
    return re.sub(r" +\|", " |", markdown)


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


def kprobe(*arguments):
    """Call the command's entry point, which is where errors become exit codes."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with (
        patch.object(sys, "argv", ["kprobe", *map(str, arguments)]),
        patch.multiple(logging.getLogger("lm_eval.kprobe"), handlers=[], propagate=False),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            return Finished(stop.code, out.buffer.getvalue().decode(), err.getvalue())
    raise AssertionError("The command did not exit.")
