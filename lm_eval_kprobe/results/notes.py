"""What a reader must know before trusting the numbers."""

from collections.abc import Sequence
from pathlib import PurePath

from lm_eval_kprobe.results.runs import Run


def data_notes(run: Run, tasks: Sequence[str]) -> list[str]:
    """Say which tasks ran on something other than all of their own data."""
    records = {task: run.tasks[task] for task in tasks if task in run.tasks}
    notes = []
    if partial := [task for task, record in records.items() if record.partial]:
        notes.append(f"Only some items were tested (--limit or --samples): {', '.join(partial)}.")
    for task, record in records.items():
        if files := [PurePath(path).name for path in record.own_files.values()]:
            notes.append(f"{task} ran on {', '.join(files)}, in place of its own data.")
    return notes
