"""Load files at the size limits, and at a tenth of them, as `kprobe new` does.

python benchmarks/file_limits.py [CASE ...]
"""

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from lm_eval_kprobe.common import KprobeError
from lm_eval_kprobe.data.parsing import MAX_FILE_BYTES, MAX_HELD_BYTES, MAX_RECORDS
from lm_eval_kprobe.running.definition import define_task
from lm_eval_kprobe.running.plan import LoadedTask

RELATIONS = 10_000


def rows(count):
    yield "subject,object\n"
    yield from (f"s{n},o{n % 100}\n" for n in range(count))


def relations(count):
    yield "subject,object,relation\n"
    yield from (f"s{n},o{n % 3},r{n % count}\n" for n in range(5 * count))


def full(count):
    """Reach every limit at once. One emoji makes Python store four bytes for each character."""
    kept, size = MAX_HELD_BYTES // MAX_RECORDS, MAX_FILE_BYTES // MAX_RECORDS
    for n in range(count):
        fact = {"subject": f"\N{PILL}{n}".ljust(kept - 10, "x"), "object": f"o{n % 100}"}
        yield json.dumps(fact | {"notes": "x" * (size - kept - 50)}, ensure_ascii=False) + "\n"


def array(size):
    """The JSON that takes the most memory for its size."""
    yield "[" + "{}," * (size // 3 - 2) + "{}]"


CASES = {
    "rows": (rows, [MAX_RECORDS // 10, MAX_RECORDS, 10 * MAX_RECORDS]),
    "relations": (relations, [RELATIONS // 10, RELATIONS]),
    "full": (full, [MAX_RECORDS]),
    "array": (array, [MAX_HELD_BYTES]),
}


def load(options):
    config = {"task": "load", "probe": "lama", "metadata": {}}
    started = time.process_time()
    try:
        result = f"{len(LoadedTask(define_task(config, [], options)).probe.items):,} items"
    except KprobeError:
        result = "refused"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in kB on Linux
    return f"{result} in {time.process_time() - started:.2f} CPU s, {peak / 1e3:,.0f} MB at peak"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    for name in parser.parse_args().cases:
        write, counts = CASES[name]
        for count in counts:
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as process:
                facts, prompts = Path(folder) / "facts", Path(folder) / "prompts"
                with facts.open("w", encoding="utf-8") as out:
                    out.writelines(write(count))
                names = [f"r{n}" for n in range(count)] if write is relations else ["facts"]
                prompts.write_text("relation,prompt\n" + "".join(f"{n},[X] [Y]\n" for n in names))
                result = process.submit(load, {"facts": facts, "prompts": prompts}).result()
                print(f"{name} {count:,} ({facts.stat().st_size / 2**20:.0f} MB): {result}")


if __name__ == "__main__":
    main()
