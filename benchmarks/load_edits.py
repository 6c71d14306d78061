"""Time the loading of 22,000 edit records, made by repeating those of a CounterFact file.

python benchmarks/load_edits.py counterfact.json
"""

import argparse
import json
import resource
import tempfile
import time
from itertools import cycle
from pathlib import Path

from lm_eval_kprobe.running.definition import define_task
from lm_eval_kprobe.running.plan import LoadedTask

RECORDS = 22_000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("edits", type=Path)
    records = json.loads(parser.parse_args().edits.read_bytes())
    config = {"task": "load", "probe": "counterfact_base", "metadata": {}}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "edits.json"
        with path.open("w") as out:
            for number, record in zip(range(RECORDS), cycle(records)):
                out.write(
                    ("," if number else "[") + json.dumps(record | {"case_id": number}, indent=2)
                )
            out.write("]")
        started = time.perf_counter()
        LoadedTask(define_task(config, [], {"edits": path}))
        seconds, size = time.perf_counter() - started, path.stat().st_size
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in kB on Linux
    print(f"{RECORDS:,} records, {size / 1e6:.0f} MB: {seconds:.1f} s, {peak / 1e3:.0f} MB at peak")


if __name__ == "__main__":
    main()
