"""Measure `kprobe compare` and `kprobe report` on synthetic runs of all 24 tasks at full size.

python benchmarks/results_scale.py [--runs 20]    # needs about 100 MB of temporary files per run
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from pydantic_core import to_json
from synthetic_suite import SUITE

from lm_eval_kprobe.common import digest
from lm_eval_kprobe.results.format import FORMAT_VERSION, ModelRecord, Signature, TaskRecord
from lm_eval_kprobe.stats.metrics import headline

TIME = "2026-01-01T00-00-00.000000"
# Stand-ins for the bulk of a real sample: the best answers, and what the harness adds.
DETAILS = {"top": [[f"Answer number {place}", -3.1416] for place in range(5)]}
HARNESS_FIELDS = dict.fromkeys(("doc_hash", "prompt_hash", "target_hash"), "0" * 64)


def write_task(folder, task, model, values):
    """Write a task's samples, and return its record."""
    lead = headline(task.metrics) or task.metrics[0]
    credits = values[lead.columns[0]]
    if lead.reducer == "auc":
        credits = values["predicted"] == values["label"]
    groups = [f"P{group}" if len(task.sizes) > 1 else "" for group in task.groups]
    ids = [f"{group}/Subject number {item}" for item, group in enumerate(groups)]
    # Nearly every model has a wrong answer of its own, the worst case for the page's size.
    wrong = np.random.default_rng(list(model.name.encode())).integers(150, size=len(ids)).tolist()
    rows = zip(*(column.tolist() for column in values.values()), strict=True)
    names = [f"{m.name}{ending}" for m in task.metrics for ending in ("", "_stderr")]
    extras = HARNESS_FIELDS | {"metrics": names} | dict.fromkeys(names)
    with (folder / f"samples_{task.name}_{TIME}.jsonl").open("wb") as file:
        for item, row in enumerate(rows):
            question = f"The simulated subject with the number {item} is related to ___ ."
            gold = f"Gold {item % 50}"
            doc = {"format_version": FORMAT_VERSION, "id": ids[item], "group": groups[item]}
            doc |= {"question": question, "gold": gold, "details": DETAILS, "counts": {}}
            doc["prediction"] = gold if credits[item] == 1 else f"Answer number {wrong[item]}"
            doc["values"] = dict(zip(values, row, strict=True))
            file.write(to_json({"doc": doc, "arguments": [question], **extras}) + b"\n")

    means = np.bincount(task.groups, credits) / task.sizes
    summaries = {
        f"P{group}": {"items": size, lead.name: means[group]}
        for group, size in enumerate(task.sizes)
        if len(task.sizes) > 1
    }
    prompts = [{"prompt": "[X] is related to [Y] .", "train_acc": 0.5, "weight": 0.1}] * 30
    is_ensemble = task.probe == "lama_ensemble"
    return TaskRecord(
        kprobe_version="0",
        signature=Signature(
            task_version=1,
            probe=task.probe,
            setup={},
            options={},
            inputs={},
            items=digest(sorted(ids)),
        ),
        model=model,
        metrics=task.metrics,
        tested=len(ids),
        partial=False,
        own_files={},
        counts={},
        groups=summaries,
        fits={group: {"prompts": prompts} for group in summaries if is_ensemble},
        seconds=0,
    )


def write_runs(root, count):
    """Write runs of models that get worse by 0.2 points each, and return their folders."""
    folders = [root / f"model-{number:02}" for number in range(count)]
    configs = {folder: {} for folder in folders}
    random = np.random.default_rng(0)
    for task in SUITE:
        columns = dict.fromkeys(column for metric in task.metrics for column in metric.columns)
        drawn = task.draw(columns, np.arange(count) * 0.002, random)
        for folder, values in zip(folders, drawn, strict=True):
            folder.mkdir(exist_ok=True)
            name = f"simulated/{folder.name}"
            model = ModelRecord(name=name, kind="causal", fingerprint="", settings={})
            record = write_task(folder, task, model, values).model_dump(mode="json")
            configs[folder][task.name] = {"output_type": "kprobe", "metadata": {"kprobe": record}}
    for folder in folders:
        (folder / f"results_{TIME}.json").write_text(json.dumps({"configs": configs[folder]}))
    return folders


def measure(label, *arguments, exit_code=0):
    started = time.perf_counter()
    process = subprocess.Popen(["kprobe", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if (found := os.waitstatus_to_exitcode(status)) != exit_code:
        sys.exit(f"{label}: exit code {found}, not {exit_code}")
    print(f"{label}: {time.perf_counter() - started:.1f} s, {usage.ru_maxrss * 1024 / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--page", type=Path, help="keep the report here")
    arguments = parser.parse_args()
    measure("start", "compare", "--help")
    with tempfile.TemporaryDirectory() as root:
        # In a process of its own, since a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1) as writer:
            folders = writer.submit(write_runs, Path(root), arguments.runs).result()
        size = sum(file.stat().st_size for file in folders[0].iterdir())
        print(f"one run: {sum(sum(task.sizes) for task in SUITE):,} items, {size / 1e6:.0f} MB")
        measure("compare", "compare", folders[0], folders[-1], exit_code=1)
        page = arguments.page or Path(root) / "report.html"
        measure(f"report of {len(folders)} runs", "report", *folders, "--output", page)
        print(f"the page: {page.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
