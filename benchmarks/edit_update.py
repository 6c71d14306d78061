"""CPU time and memory of ROME's and MEMIT's update of one matrix, at the size of Llama 3 8B's.

The gradient steps, which find what to write, are not included. A solve takes the same time for any
triangular matrix, so a made-up one stands in for the Cholesky factor. The file takes 1.6 GB of
the temporary folder.

python benchmarks/edit_update.py [--width 14336 --hidden 4096 --facts 100]
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from measuring import timed

from lm_eval_kprobe.data.cache import cached
from lm_eval_kprobe.editors.moment import solve_moment
from lm_eval_kprobe.editors.rome_memit import least_change, rank_one_update


def stand_in_factor(width):
    """Return a well-conditioned lower triangle, column by column in memory, as torch gives it."""
    upper = torch.empty(width, width, dtype=torch.float64).fill_(1 / width).triu_()
    return upper.fill_diagonal_(1).numpy().T


def own_megabytes():
    """Return the process's memory without mapped files, which the system can drop."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def report(name, work):
    started = time.process_time()
    megabytes = timed(work).megabytes
    print(f"| {name} | {time.process_time() - started:.2f} | {megabytes:.0f} |")


def main(width, hidden, facts):
    weight, keys = torch.ones(hidden, width), torch.randn(facts, width)
    gains, column = torch.randn(facts, hidden), keys[:1].double().T
    before = own_megabytes()
    factor = torch.from_numpy(cached("factors", width, lambda: stand_in_factor(width), mapped=True))
    assert np.isfinite(solve_moment(factor, column).numpy()).all()  # and the file is read once
    held = own_megabytes() - before
    print(f"A layer's factor: {factor.nbytes / 1e6:.0f} MB on disk, {held:.0f} MB in the process\n")
    print("| Step | CPU seconds | Peak MB |\n|---|---|---|")
    report("One solve by torch.cholesky_solve", lambda: torch.cholesky_solve(column, factor))
    report("One solve, ours", lambda: solve_moment(factor, column))
    report("ROME, one edit", lambda: rank_one_update(weight, keys[0], gains[0], factor))
    report("MEMIT, one edit, a layer", lambda: least_change(keys[:1], gains[:1], factor, 2000))
    report(f"MEMIT, {facts} edits, a layer", lambda: least_change(keys, gains, factor, 2000))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=14_336, help="of the keys")
    parser.add_argument("--hidden", type=int, default=4096, help="the width of the values")
    parser.add_argument("--facts", type=int, default=100)
    with tempfile.TemporaryDirectory() as os.environ["KPROBE_CACHE"]:
        main(**vars(parser.parse_args()))
