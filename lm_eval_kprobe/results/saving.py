"""Writes a run in the layout that `lm_eval --output_path DIR --log_samples` gives it."""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from lm_eval_kprobe.data.cache import write_atomically
from lm_eval_kprobe.results.format import TaskRecord, sample_doc
from lm_eval_kprobe.stats.metrics import Estimate
from lm_eval_kprobe.stats.outcome import Outcome

Reported = dict[str, float | str]


def as_reported(metrics: Mapping[str, Estimate]) -> Reported:
    """NAME_stderr follows NAME, which is how the harness's table wants it."""
    reported: Reported = {}
    for name, found in metrics.items():
        reported[name] = found.value
        reported[f"{name}_stderr"] = "N/A" if math.isnan(found.stderr) else found.stderr
    return reported


def write_run(
    folder: Path,
    tasks: Mapping[str, tuple[TaskRecord, Sequence[Outcome]]],
    table: Mapping[str, Reported],
) -> Path:
    """The results file comes last, so that a run that can be found is whole."""
    now = datetime.now()
    time = now.isoformat(timespec="microseconds").replace(":", "-")
    for task, (_, outcomes) in tasks.items():
        samples = ({"doc_id": n, "doc": sample_doc(outcome)} for n, outcome in enumerate(outcomes))
        lines = "".join(f"{json.dumps(sample)}\n" for sample in samples)
        write_atomically(folder / f"samples_{task}_{time}.jsonl", lines.encode())
    results = {
        "results": {task: {f"{k},none": v for k, v in row.items()} for task, row in table.items()},
        "configs": {
            task: {
                "task": task,
                "output_type": "kprobe",
                "metadata": {"kprobe": record.model_dump(mode="json")},
            }
            for task, (record, _) in tasks.items()
        },
        "date": now.timestamp(),
    }
    write_atomically(
        file := folder / f"results_{time}.json", json.dumps(results, indent=2).encode()
    )
    return file
